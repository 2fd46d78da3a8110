"""The end of an expert layer: the weighted sum, the shared expert and the residual."""

import torch
from torch import Tensor

from ..launch import await_inputs, launch, tl, triton
from ..products import load_residual
from ..rounding import ceil_div
from .choice import Choice, expert_and_weight, find_choice

BLOCK = 1024


@triton.jit
def shared_share(logit: tl.tuple, token: int) -> tl.tensor:
    """`logit` is (pointer, stride), or None for a shared expert without a gate."""
    if logit is None:
        return tl.full([], 1.0, tl.float32)
    else:
        return tl.sigmoid(tl.load(logit[0] + token * logit[1]).to(tl.float32))


@triton.jit
def load_unrouted(
    token: int,
    places: tl.tensor,
    inside: tl.tensor,
    extra: tl.tensor,
    logit: tl.tuple,
    residual: tl.tensor,
    scale: float,
) -> tl.tensor:
    """All of the result but the routed experts' part."""
    total = load_residual(residual, places, inside)
    if extra is not None:
        total += scale * shared_share(logit, token) * tl.load(extra + places, inside).to(tl.float32)
    return total


@triton.jit
def _combine(
    results: tl.tensor,
    choice: tl.tuple,
    extra: tl.tensor,
    logit: tl.tuple,
    residual: tl.tensor,
    out: tl.tensor,
    scale: float,
    RULE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    found = find_choice(choice, token, RULE)  # The routing is several kernels old.
    shares: tl.tuple = ()
    for slot in tl.static_range(tl.constexpr(RULE.top_k)):
        shares += (expert_and_weight(found, slot, RULE)[1],)
    await_inputs(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(len(shares)):
        pair = token * RULE.top_k + slot
        total += shares[slot] * tl.load(results + pair * WIDTH + columns, columns < WIDTH).to(tl.float32)
    places, inside = token * WIDTH + columns, columns < WIDTH
    tl.store(out + places, load_unrouted(token, places, inside, extra, logit, residual, scale) + total * scale, inside)


def combine_triton(
    results: Tensor,
    choice: Choice,
    extra: Tensor | None = None,
    logit: Tensor | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """residual + scale * (sum over k of weights[n, k] * results[n * K + k] + sigmoid(logit) * extra)."""
    tokens, width, device = choice.tokens, results.shape[1], results.device
    out = torch.empty(tokens, width, dtype=results.dtype if residual is None else residual.dtype, device=device)
    launch(
        _combine, (tokens, ceil_div(width, BLOCK)), device,
        results, choice.tensors, extra, None if logit is None else (logit, logit.stride(0)),
        None if residual is None else residual.contiguous(), out, float(scale), choice.rule, width, BLOCK,
    )  # fmt: skip
    return out
