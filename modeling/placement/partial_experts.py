"""Runs a stack of experts of which only some are on the device: it is offloaded, or split between processes."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import PrefixedDataset
from safetensors import safe_open
from torch import Tensor, nn

from ...hub_kernels.operands import ExpertAdapters
from ...hub_kernels.rounding import power_of_two
from .page_locking import page_locked

Adapters = tuple[ExpertAdapters, ...]
Compute = Callable[[Tensor, Tensor, Tensor], Tensor]  # (x [N, D], ids [N, K], weights [N, K]) to [N, D]

MOVED_BYTES = 1 << 29  # The most offloaded experts on the device at once; a long prompt chooses nearly all.
STAGED_BYTES = 1 << 25  # The most that one transfer takes through page-locked memory.
DIRECT_BYTES = 1 << 19  # A matrix of this size is worth a transfer of its own.
FEW_PAIRS = 64  # Up to here, computing the pairs of other processes costs less than waiting for the host.


def _add_pairs(total: Tensor, compute: Compute, x: Tensor, ids: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
    """Adds the results of the (token, expert) pairs that `wanted` [N, K] marks to the float32 `total`."""
    rows, places = wanted.nonzero(as_tuple=True)
    results = compute(x[rows], ids[rows, places, None], weights[rows, places, None])
    return total.index_add(0, rows, results.to(total.dtype))


def run_local_experts(compute: Compute, count: int, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Transformers gives a pair whose expert is in another process the id `count` and the weight zero."""
    is_local = ids < count
    ids = ids.clamp(max=count - 1)
    if ids.numel() <= FEW_PAIRS:
        return compute(x, ids, weights)
    is_local[0, 0] = True  # A process with nothing to do must still take part in the backward pass.
    return _add_pairs(torch.zeros_like(x, dtype=torch.float32), compute, x, ids, weights, is_local).to(x.dtype)


def _stored(weights: Mapping[str, Tensor], name: str) -> tuple[Tensor, bool]:
    """An offloaded tensor, and whether it is mapped from a file. accelerate would copy a file's to the device."""
    if isinstance(weights, PrefixedDataset):
        return _stored(weights.dataset, weights.prefix + name)  # type: ignore[attr-defined]
    entry = getattr(weights, "index", {}).get(name, {})
    if "safetensors_file" not in entry:
        return weights[name], bool(entry)
    with safe_open(entry["safetensors_file"], framework="pt") as file:
        return file.get_tensor(entry.get("weight_name", name)), True


def _gather(source: Tensor, chosen: Tensor, is_for_gpu: bool) -> Tensor:
    """source[chosen]. From page-locked memory it then travels to a GPU while the host goes on."""
    # By rows: for whole experts, PyTorch would start and join its threads once for each.
    rows = torch.arange(source.shape[1], device="cpu").add(chosen[:, None], alpha=source.shape[1]).view(-1)
    staged = torch.empty(len(rows), *source.shape[2:], dtype=source.dtype, device="cpu", pin_memory=is_for_gpu)
    return torch.index_select(source.flatten(0, 1), 0, rows, out=staged).view(-1, *source.shape[1:])


def _fetch(experts: Any, chosen: Tensor, room: int, device: torch.device) -> Any:
    """A plain copy of the module with only the chosen experts, whose ids there count from zero.

    It has `room` experts, the last ones unused: the kernels compile anew for each number of experts.
    """
    part = copy.copy(experts)
    del part.forward, part._hf_hook
    part._parameters = dict(experts._parameters)
    is_gpu = device.type == "cuda"
    for name, parameter in experts.named_parameters(recurse=False):
        source, is_mapped = _stored(experts._hf_hook.weights_map, name)
        source, size = source.detach(), source.nbytes // len(source)
        target = torch.empty(room, *source.shape[1:], dtype=parameter.dtype, device=device)
        may_lock = is_gpu and not is_mapped and size >= DIRECT_BYTES and source.is_contiguous()
        if may_lock and page_locked(source, experts._hf_hook, device):
            for place, expert in enumerate(chosen.tolist()):
                target[place].copy_(source[expert], non_blocking=True)
        else:
            step = max(1, STAGED_BYTES // size)
            for start in range(0, len(chosen), step):
                staged = _gather(source, chosen[start : start + step], is_gpu)
                target[start : start + len(staged)].copy_(staged, non_blocking=is_gpu)
        part._parameters[name] = nn.Parameter(target, requires_grad=False)
    return part


def _choices(ids: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct ids, on the host, and the place of each id among them. This waits for the device."""
    chosen, places = ids.cpu().unique(return_inverse=True)
    return chosen.long(), places.to(ids)


def experts_at_once(experts: nn.Module) -> int:
    return max(1, MOVED_BYTES // sum(stack.nbytes // len(stack) for stack in experts.parameters()))


@torch.compiler.disable
def fetch_chosen(experts: Any, ids: Tensor) -> tuple[Any, Tensor]:
    """The offloaded experts that a few tokens chose, as a plain module beside `ids`, and their ids in it."""
    chosen, places = _choices(ids)
    return _fetch(experts, chosen, _room_for(len(chosen), experts), ids.device), places


def _room_for(count: int, experts: nn.Module) -> int:
    return min(experts_at_once(experts), power_of_two(count))


def _updates_of(adapters: Adapters, chosen: Tensor, room: int) -> Adapters:
    padded = F.pad(chosen, (0, room - len(chosen)))
    pairs = ([update._replace(a=update.a[padded], b=update.b[padded]) for update in pair] for pair in adapters)
    return tuple(ExpertAdapters(*pair) for pair in pairs)


@torch.compiler.disable
def run_offloaded_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Adapters = ()
) -> Tensor:
    """What calling `experts` gives, where accelerate's hook would first move the whole stack."""
    x, weights = hidden_states, top_k_weights
    chosen, places = _choices(top_k_index)
    room = _room_for(len(chosen), experts)
    total = torch.zeros_like(x, dtype=torch.float32)
    for start in range(0, len(chosen), room):
        some = chosen[start : start + room]
        part = _fetch(experts, some, room, x.device)
        compute = functools.partial(part.forward_at_hand, adapters=_updates_of(adapters, some, room))
        if len(chosen) <= room:
            return compute(x, places, weights)
        total = _add_pairs(total, compute, x, places - start, weights, (start <= places) & (places < start + room))
        del part, compute  # Frees these experts before the next arrive.
    return total.to(x.dtype)
