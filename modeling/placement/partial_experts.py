"""Runs a stack of experts of which only some are on the device: it is offloaded, or split between processes."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from accelerate.utils import PrefixedDataset
from safetensors import safe_open
from torch import Tensor

from ...hub_kernels.operands import ExpertAdapters

Adapters = tuple[ExpertAdapters, ...]
Compute = Callable[[Tensor, Tensor, Tensor], Tensor]  # (x [N, D], ids [N, K], weights [N, K]) to [N, D]

MOVED_BYTES = 1 << 29  # The most offloaded experts on the device at once; a long prompt chooses nearly all.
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


def _stored(weights: Mapping[str, Tensor], name: str) -> Tensor:
    """An offloaded tensor in host memory or mapped from its file. accelerate would copy a file's to the device."""
    if isinstance(weights, PrefixedDataset):
        return _stored(weights.dataset, weights.prefix + name)  # type: ignore[attr-defined]
    entry = getattr(weights, "index", {}).get(name, {})
    if "safetensors_file" not in entry:
        return weights[name]
    with safe_open(entry["safetensors_file"], framework="pt") as file:
        return file.get_tensor(entry.get("weight_name", name))


def _fetch(experts: Any, adapters: Adapters, chosen: list[int], room: int, device: torch.device) -> Compute:
    """Moves the chosen experts into a copy of the module, where their ids count from zero.

    The copy has `room` experts, the last ones unused: the kernels compile anew for each number of experts.
    """
    part = copy.copy(experts)
    part._parameters = dict(experts._parameters)
    for name, parameter in experts.named_parameters(recurse=False):
        source = _stored(experts._hf_hook.weights_map, name).detach()
        target = torch.empty(room, *source.shape[1:], dtype=parameter.dtype, device=device)
        for row, expert in zip(target, chosen, strict=False):
            # From page-locked memory, one expert travels while the host prepares the next.
            row.copy_(source[expert].pin_memory() if target.is_cuda else source[expert], non_blocking=target.is_cuda)
        part._parameters[name] = target
    padded = chosen + chosen[:1] * (room - len(chosen))
    updates = ([update._replace(a=update.a[padded], b=update.b[padded]) for update in pair] for pair in adapters)
    return functools.partial(part.forward_at_hand, adapters=tuple(ExpertAdapters(*pair) for pair in updates))


@torch.compiler.disable
def run_offloaded_experts(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Adapters = ()
) -> Tensor:
    """What calling `experts` gives, where accelerate's hook would first move the whole stack."""
    at_once = max(1, MOVED_BYTES // sum(stack.nbytes // len(stack) for stack in experts.parameters()))
    x, weights = hidden_states, top_k_weights
    chosen, places = top_k_index.cpu().unique(return_inverse=True)
    places = places.to(top_k_index)
    if len(chosen) <= at_once:
        room = min(at_once, 1 << (len(chosen) - 1).bit_length())
        return _fetch(experts, adapters, chosen.tolist(), room, x.device)(x, places, weights)
    total = torch.zeros_like(x, dtype=torch.float32)
    for start in range(0, len(chosen), at_once):
        compute = _fetch(experts, adapters, chosen[start : start + at_once].tolist(), at_once, x.device)
        total = _add_pairs(total, compute, x, places - start, weights, (start <= places) & (places < start + at_once))
        del compute  # Frees these experts before the next arrive.
    return total.to(x.dtype)
