import torch
from torch import Tensor

from ..launch import await_inputs, launch, ordered_bits, power_of_two, tl, triton
from ..norm.kernel import as_rows
from ..operands import Routing


@triton.jit
def _route(
    logits: tl.tensor,
    choice_bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    stride: int,
    scale: float,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BE: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, experts, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BE), tl.arange(0, BK)
    await_inputs(PDL)
    logits += token * stride
    scores = tl.load(logits + experts, experts < EXPERTS, 0.0).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    if choice_bias is not None:
        scores += tl.load(choice_bias + experts, experts < EXPERTS, 0.0).to(tl.float32)

    # Score and index in one integer: a single maximum finds both, and ties go to the lower index.
    order = ordered_bits(scores).to(tl.uint32, bitcast=True) ^ 0x80000000
    if logits.dtype.element_ty == tl.bfloat16 and not SIGMOID:
        keys = order & 0xFFFF0000
    else:
        keys = order.to(tl.uint64) << 16
    keys = tl.where(experts < EXPERTS, keys | (65535 - experts).to(keys.dtype), 0)
    chosen, best = tl.zeros([BK], tl.int32), tl.zeros([], keys.dtype)
    for rank in range(TOP_K):
        best += tl.max(keys - best)  # Keys below the last choice wrap round, and so come out on top.
        chosen = tl.where(ranks == rank, 65535 - (best & 65535).to(tl.int32), chosen)

    values = tl.load(logits + chosen, ranks < TOP_K, float("-inf")).to(tl.float32)
    values = tl.sigmoid(values) if SIGMOID else tl.exp(values - tl.max(values))
    if NORMALIZE or not SIGMOID:
        values /= tl.sum(values) + 1e-20
    tl.store(ids + token * TOP_K + ranks, chosen, ranks < TOP_K)
    tl.store(weights + token * TOP_K + ranks, values * scale, ranks < TOP_K)


def route_triton(logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    logits, top_k = as_rows(logits), routing.top_k
    tokens, experts = logits.shape
    ids = torch.empty(tokens, top_k, dtype=torch.int64, device=logits.device)
    weights = torch.empty(tokens, top_k, dtype=torch.float32, device=logits.device)
    block = power_of_two(experts)
    launch(
        _route, (tokens,), logits.device,
        logits, choice_bias, ids, weights, logits.stride(0), float(routing.scale),
        experts, top_k, routing.sigmoid, routing.normalize, block, power_of_two(top_k),
        num_warps=min(max(block // 1024, 1), 16),
    )  # fmt: skip
    return ids, weights
