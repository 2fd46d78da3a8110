"""Full-size Mobius, with random weights, on a GPU capped at 24 GB: `python -m benchmarks.offload`.

Needs about 55 GB of host memory. `--smoke` runs a tiny model, also without a GPU.
"""

import argparse
import collections
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import accelerate
import torch

import fleetlm
from benchmarks.presets import PRESETS
from benchmarks.timing import StepClock
from fleetlm.modeling.placement import partial_experts
from fleetlm.modeling.placement.device_plan import plan_devices

GPU_BYTES = 24e9
WEIGHT_BYTES = 22.5e9  # about what "auto" takes of a 24 GB card
PROMPT_TOKENS = 16
MOST_THREADS = 16
TINY = {
    "text_config": {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 4, "num_experts": 16}
    | {"num_attention_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2, "mtp_num_hidden_layers": 0},
    "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "out_hidden_size": 64},
}


class Clock(StepClock):
    """Notes when the prompt and each new token arrive, and the host's time in some functions while decoding."""

    def __init__(self) -> None:
        super().__init__()
        self.spent: dict[str, float] = collections.defaultdict(float)

    def timing(self, name: str) -> Any:
        """A context in which the time in this function of `partial_experts` is added up."""
        function = getattr(partial_experts, name)

        def timed(*args: Any) -> Any:
            started, result = time.perf_counter(), function(*args)
            self.spent[name] += time.perf_counter() - started if len(self.times) > 1 else 0
            return result

        return mock.patch.object(partial_experts, name, timed)


def link_rate() -> float:
    """GB/s from page-locked memory to the GPU, with nothing else going on."""
    staged = torch.zeros(partial_experts.STAGED_BYTES, dtype=torch.uint8, pin_memory=True)
    target, repeats = staged.cuda(), 20
    started = time.perf_counter()
    for _ in range(repeats):
        target.copy_(staged, non_blocking=True)
    torch.cuda.synchronize()
    return repeats * staged.nbytes / (time.perf_counter() - started) / 1e9


def report(generate: Callable[..., Any]) -> None:
    """Decodes once, and prints the rate and where the host's time goes."""
    clock = Clock()
    with clock.timing("_fetch"), clock.timing("_choices"):
        generate(streamer=clock)
    prefill, *steps = (after - before for before, after in zip(clock.times, clock.times[1:], strict=False))
    rates = f"{1 / statistics.median(steps):.1f} tokens/s (median; {1 / max(steps):.1f} to {1 / min(steps):.1f})"
    print(f"{rates}; prompt of {PROMPT_TOKENS} tokens: {prefill:.2f} s")
    fetch, wait = (1e3 * clock.spent[name] / len(steps) for name in ("_fetch", "_choices"))
    whole = 1e3 * statistics.mean(steps)
    print(
        f"  of {whole:.0f} ms a token: {fetch:.0f} starting transfers, {wait:.0f} waiting for transfers and routing, "
        f"{whole - fetch - wait:.0f} the rest"
    )


def allocate(model: torch.nn.Module, plan: dict) -> list[torch.Tensor]:
    """Gives each weight memory on its device, and returns the host's matrices, which are still to be filled."""
    unfilled = []
    for path, device in plan.items():
        for module in model.get_submodule(path).modules():
            constants = module.initial_values() if hasattr(module, "initial_values") else {}
            for name, meta in list(module.named_parameters(recurse=False)):
                weight = torch.empty(meta.shape, dtype=torch.bfloat16, device="cpu" if device == "disk" else device)
                if weight.ndim == 1:
                    weight.fill_(constants.get(name, 0))
                elif device == "cpu" and path.endswith(".experts"):
                    unfilled.append(weight)
                else:
                    fill([weight])
                module.register_parameter(name, torch.nn.Parameter(weight, requires_grad=False))
    return unfilled


def fill(weights: list[torch.Tensor]) -> None:
    """Random values. On the host one block is repeated, since drawing billions would take minutes."""
    for weight in weights:
        if weight.is_cuda:
            weight.normal_(std=0.02)
            continue
        block = torch.randn(min(weight.numel(), 1 << 18)).mul_(0.02).to(weight.dtype)
        whole = weight.numel() - weight.numel() % len(block)
        weight.view(-1)[:whole].view(-1, len(block)).copy_(block)
        weight.view(-1)[whole:].copy_(block[: weight.numel() - whole])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smoke", action="store_true")
    smoke, started = parser.parse_args().smoke, time.perf_counter()
    has_gpu = torch.cuda.is_available()
    if not (has_gpu or smoke):
        parser.error("needs a CUDA GPU, or --smoke")
    threads = min(MOST_THREADS, len(os.sched_getaffinity(0)))
    torch.set_num_threads(threads)
    torch.manual_seed(0)

    with accelerate.init_empty_weights():
        model = fleetlm.InternS2MobiusForConditionalGeneration(PRESETS["mobius"](**TINY if smoke else {}))
    model = model.bfloat16().eval()
    plan = plan_devices(model, {0: int(WEIGHT_BYTES), "cpu": "100GB"})
    if smoke:
        near, far = (0, "cpu") if has_gpu else ("cpu", "disk")
        owners = (name for name, module in model.named_modules() if next(module.parameters(False), None) is not None)
        plan = {name: far if name.endswith(".experts") else near for name in owners if ".linear_attn." not in name}
    if has_gpu:
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(min(1, GPU_BYTES / torch.cuda.mem_get_info()[1]))
    unfilled = allocate(model, plan)

    prompt = torch.randint(256, (1, PROMPT_TOKENS), device="cuda" if has_gpu else "cpu")
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "eos_token_id": None}
    with tempfile.TemporaryDirectory() as folder:
        accelerate.dispatch_model(model, plan, offload_dir=folder, skip_keys=["cache"])
        fill(unfilled)
        built = time.perf_counter()
        model.generate(prompt, max_new_tokens=3, **options)

        where = torch.cuda.get_device_name() if has_gpu else "CPU"
        print(f"{where}; building: {built - started:.0f} s; first call: {time.perf_counter() - built:.0f} s")
        config = model.config.text_config
        banks = [bank.experts for bank in model.text_stack.meta_mlp if bank.experts.down_proj.is_meta]
        share = config.num_hidden_layers / config.num_blocks * config.num_experts_per_tok / config.num_experts
        moved = share * sum(weight.nbytes for experts in banks for weight in experts.parameters()) / 1e9
        print(f"{len(banks)} of {config.num_blocks} banks offloaded: {moved:.2f} GB moved a token")
        report(functools.partial(model.generate, prompt, max_new_tokens=4 if smoke else 40, **options))
    if has_gpu:
        rate = link_rate()
        print(f"transfers alone, which overlap the host's work: {1e3 * moved / rate:.0f} ms a token at {rate:.1f} GB/s")
        print(f"peak GPU memory: {torch.cuda.max_memory_reserved() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
