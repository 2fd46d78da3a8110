"""Which device holds which module: the plan for models with expert banks, and a readable account of any plan."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from accelerate.utils import convert_file_size_to_int
from torch import nn
from transformers.integrations.accelerate import (
    compute_module_sizes,
    get_balanced_memory,
    get_max_memory,
    infer_auto_device_map,
)

from .partial_experts import MOVED_BYTES

Device = int | str
BANKS = "meta_mlp"
FREE_MEMORY_SHARE = 0.9  # of a GPU that the user set no limit for; the rest is for the cache and activations


def banked_stack(model: nn.Module) -> tuple[str, Any] | None:
    """The name prefix and module of the text stack, if its layers share banks of experts."""
    stacks = ((name, module) for name, module in model.named_modules() if BANKS in module._modules)
    return next(((f"{name}." if name else "", module) for name, module in stacks), None)


def plan_devices(model: Any, max_memory: Mapping[Device, int | str] | None = None) -> dict[str, Device]:
    """The map that `device_map="auto"` gives. The model may be on the meta device, and the devices elsewhere."""
    limits = None if max_memory is None else dict(max_memory)
    if banked_stack(model) is None:
        whole = model._no_split_modules
        return dict(infer_auto_device_map(model, get_balanced_memory(model, limits, whole), whole))
    room = get_max_memory(limits)
    if max_memory is None:
        room = {device: size * (FREE_MEMORY_SHARE if isinstance(device, int) else 1) for device, size in room.items()}
    room = {device: size for device, size in room.items() if size > 0 and device != "disk"}
    sizes = compute_module_sizes(model)[0]
    plan = _plan_around_banks(model, sizes, dict(room))
    main = next(iter(room), "cpu")
    if isinstance(main, int) and {"cpu", "disk"} & set(plan.values()):
        # Offloaded weights pass through this device: some experts, or at worst a matrix as large as the vocabulary.
        plan = _plan_around_banks(model, sizes, room | {main: room[main] - MOVED_BYTES})
        if any(plan[name] in ("cpu", "disk") for name in plan if name.endswith(("embed_tokens", "lm_head"))):
            passing = max(MOVED_BYTES, model.get_input_embeddings().weight.nbytes)
            plan = _plan_around_banks(model, sizes, room | {main: room[main] - passing})
    return {"": main} if set(plan.values()) == {main} else plan


def _plan_around_banks(model: Any, sizes: Mapping[str, int], room: dict[Device, float]) -> dict[str, Device]:
    """Banks choose first, then what every token needs, and last the draft head and the vision tower.

    A prompt would move nearly all of an offloaded bank for each of its layers, but an offloaded layer only once.
    """
    prefix, stack = banked_stack(model)  # type: ignore[misc]
    gpus = [device for device in room if isinstance(device, int)]
    plan: dict[str, Device] = {}

    def place(name: str, *preferred: Device) -> Device:
        nearest = [device for device in preferred if device in gpus]
        plan[name] = next((device for device in [*nearest, *room] if sizes[name] <= room[device]), "disk")
        if plan[name] != "disk":
            room[plan[name]] -= sizes[name]
        return plan[name]

    # Neighbouring banks share a GPU, since neighbouring layers use them.
    banks = [f"{prefix}{BANKS}.{index}" for index in range(len(stack.meta_mlp))]
    homes = [place(bank, *gpus[index * len(gpus) // len(banks) :][:1]) for index, bank in enumerate(banks)]
    for bank, home in zip(banks, homes, strict=True):
        if gpus and home not in gpus:  # Only the chosen experts would move, but the whole router.
            del plan[bank]
            plan[f"{bank}.experts"] = home
            place(f"{bank}.gate")

    previous = embeddings = place(f"{prefix}embed_tokens")
    for index in range(len(stack.layers)):
        previous = place(f"{prefix}layers.{index}", homes[index % len(homes)], previous)
    place(f"{prefix}norm", previous)
    if "lm_head.weight" in model.all_tied_weights_keys:
        plan["lm_head"] = embeddings
    for name in sorted(_unplaced(model, "", plan), key=lambda name: name.count(".")):
        place(name, previous)
    return plan


def _unplaced(module: nn.Module, prefix: str, plan: Mapping[str, Device]) -> list[str]:
    """The largest modules of which no part is in the plan."""
    names = []
    for name, child in module.named_children():
        if any(placed.startswith(f"{prefix}{name}.") for placed in plan):
            names += _unplaced(child, f"{prefix}{name}.", plan)
        elif prefix + name not in plan:
            names.append(prefix + name)
    return names


def parse_devices(text: str) -> dict[Device, int]:
    """Turns "0=24GB,cpu=100GiB" into a `max_memory`."""
    devices: dict[Device, int] = {}
    for entry in text.split(","):
        match = re.fullmatch(r"(\d+|cpu)=(\d+(?:\.\d+)?[KMG]i?B)", entry.strip())
        if match is None:
            raise ValueError(f"{entry!r} is not a device and its memory, such as 0=24GB or cpu=100GiB.")
        device = match[1] if match[1] == "cpu" else int(match[1])
        if device in devices:
            raise ValueError(f"Device {device} is given twice in {text!r}.")
        devices[device] = convert_file_size_to_int(match[2])
    return devices


def describe_placement(model: Any, max_memory: Mapping[Device, int | str]) -> list[str]:
    """For each device of the automatic plan, a line with its load, and then the modules that it holds."""
    sizes = compute_module_sizes(model, only_modules=False)[0]
    held = defaultdict(list)
    logger = logging.getLogger("accelerate.utils.modeling")  # It warns of each device that this machine lacks.
    was_disabled, logger.disabled = logger.disabled, True
    try:
        for name, device in plan_devices(model, max_memory).items():
            held[device].append(name)
    finally:
        logger.disabled = was_disabled
    lines = []
    for device in sorted(held, key=lambda device: (isinstance(device, str), device)):
        label = f"GPU {device}" if isinstance(device, int) else device
        lines.append(f"{label}: {sum(sizes[name] for name in held[device]) / 1e9:.2f} GB")
        numbered: dict[str, list[int]] = defaultdict(list)
        for name in held[device]:
            number = re.search(r"(?<=\.)\d+(?=\.|$)", name)
            pattern = name if number is None else f"{name[: number.start()]}{{}}{name[number.end() :]}"
            numbered[pattern or "the whole model"] += [] if number is None else [int(number[0])]
        lines += (f"  {pattern.format(_as_ranges(numbers))}" for pattern, numbers in numbered.items())
    return lines


def _as_ranges(numbers: list[int]) -> str:
    """[0, 1, 2, 5] as "0-2,5"."""
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))
