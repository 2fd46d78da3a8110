from typing import NamedTuple

import torch
from torch import Tensor

from ..launch import await_inputs, launch, ordered_bits, tl, triton
from ..norm.kernel import as_rows
from ..operands import Routing
from ..rounding import power_of_two


class Rule(NamedTuple):
    """A `Routing` among so many experts, as kernels are compiled for it."""

    experts: int
    top_k: int
    sigmoid: bool = False
    normalize: bool = True
    scale: float = 1.0


@triton.jit
def choose(logits: tl.tensor, choice_bias: tl.tensor, RULE: tl.constexpr) -> tl.tuple:
    """One token's (ids, weights), padded to a power of two."""
    experts, ranks = (
        tl.arange(0, triton.next_power_of_2(RULE.experts)),
        tl.arange(0, triton.next_power_of_2(RULE.top_k)),
    )
    scores = tl.load(logits + experts, experts < RULE.experts, 0.0).to(tl.float32)
    if RULE.sigmoid:
        scores = tl.sigmoid(scores)
    if choice_bias is not None:
        scores += tl.load(choice_bias + experts, experts < RULE.experts, 0.0).to(tl.float32)

    # Score and index in one integer: a single maximum finds both, and ties go to the lower index.
    order = ordered_bits(scores).to(tl.uint32, bitcast=True) ^ 0x80000000
    if logits.dtype.element_ty == tl.bfloat16 and not RULE.sigmoid:
        keys = order & 0xFFFF0000
    else:
        keys = order.to(tl.uint64) << 16
    keys = tl.where(experts < RULE.experts, keys | (65535 - experts).to(keys.dtype), 0)
    chosen, best = tl.zeros(ranks.shape, tl.int32), tl.zeros([], keys.dtype)
    for rank in range(RULE.top_k):
        best += tl.max(keys - best)  # Keys below the last choice wrap round, and so come out on top.
        chosen = tl.where(ranks == rank, 65535 - (best & 65535).to(tl.int32), chosen)

    values = tl.load(logits + chosen, ranks < RULE.top_k, float("-inf")).to(tl.float32)
    values = tl.sigmoid(values) if RULE.sigmoid else tl.exp(values - tl.max(values))
    if RULE.normalize or not RULE.sigmoid:
        values /= tl.sum(values) + 1e-20
    return chosen, values * RULE.scale


@triton.jit
def _route(
    logits: tl.tensor,
    choice_bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    stride: int,
    RULE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    await_inputs(PDL)
    chosen, values = choose(logits + token * stride, choice_bias, RULE)
    ranks = tl.arange(0, chosen.shape[0])
    tl.store(ids + token * RULE.top_k + ranks, chosen, ranks < RULE.top_k)
    tl.store(weights + token * RULE.top_k + ranks, values, ranks < RULE.top_k)


def route_triton(logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    logits = as_rows(logits)
    tokens, experts = logits.shape
    ids = torch.empty(tokens, routing.top_k, dtype=torch.int64, device=logits.device)
    weights = torch.empty(tokens, routing.top_k, dtype=torch.float32, device=logits.device)
    launch(
        _route, (tokens,), logits.device, logits, choice_bias, ids, weights, logits.stride(0), Rule(experts, *routing),
        num_warps=min(max(power_of_two(experts) // 1024, 1), 16),
    )  # fmt: skip
    return ids, weights
