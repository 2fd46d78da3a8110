"""Experts for many tokens: each tile of pairs reads its expert once."""

import torch
from torch import Tensor

from ..activation.kernel import gated_pairs
from ..launch import await_inputs, ceil_div, hardware, launch, tl, triton
from ..norm.kernel import as_rows
from ..operands import Activation, ExpertWeights, Weight
from ..products import format_of, tile_product
from .addressing import block_rows, expert_bias, expert_rows, gate_up_rows, stack_operands
from .combine_kernel import combine_triton
from .grouping import Groups, group_pairs
from .tiling import grouped_tiling


@triton.jit
def _grouped_product(
    x: tl.tensor,
    places: tl.tensor,
    tile_experts: tl.tensor,
    used: tl.tensor,
    stack: tuple,
    out: tl.tensor,
    x_stride: int,
    PAIRS_PER_ROW: tl.constexpr,
    STRIDES: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FORMAT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = STRIDES[6]
    blocks: tl.constexpr = (ROWS + BN - 1) // BN
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    await_inputs(PDL)
    if tile >= tl.load(used):
        return
    expert, pairs = tl.load(tile_experts + tile), tl.load(places + tile * BM + tl.arange(0, BM))
    if ACTIVATION is None:
        rows = block_rows(block, ROWS, BN)
    else:
        rows = gate_up_rows(block, ROWS // 2, INTERLEAVED, BN)
    if STRIDES[1] == 1 and ROWS % 16 == 0 and (ACTIVATION is None or INTERLEAVED):
        # Matrices stored [in, out] are read along their rows: wrapping round keeps runs of 16 in one piece.
        rows = (block * BN + tl.arange(0, BN)) % ROWS
    pointers, scale_pointers = expert_rows(stack, expert, rows, STRIDES)
    x_rows = x + (tl.maximum(pairs, 0) // PAIRS_PER_ROW).to(tl.int64) * x_stride
    result = tile_product(x_rows, pointers, scale_pointers, STRIDES[2], 0, (K + BK - 1) // BK * BK, K, BK, FORMAT)
    if stack[2] is not None:
        result += expert_bias(stack, expert, rows, STRIDES)[None, :]
    if ACTIVATION is not None:
        result = gated_pairs(result, ACTIVATION[0], ACTIVATION[1], ACTIVATION[2])
    width: tl.constexpr = ROWS if ACTIVATION is None else ROWS // 2
    columns = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + pairs.to(tl.int64)[:, None] * width + columns, result, (pairs >= 0)[:, None] & (columns < width))


def grouped_product(
    x: Tensor, groups: Groups, weight: Weight, activation: Activation | None = None, interleaved: bool = False
) -> Tensor:
    """Each pair through its expert, as [pairs, out]. `x` has a row for each token, or for each pair.

    With an activation, the weight is a `gate_up` and the result its gated product.
    """
    x, (tiles, tokens) = as_rows(x), groups.pairs.shape
    out = torch.empty(groups.pair_count, weight.rows // (2 if activation else 1), dtype=x.dtype, device=x.device)
    tiling = grouped_tiling(weight.format, tokens, weight.columns, x.element_size(), hardware(x.device))
    depth = tiling.depth if weight.block is None else min(tiling.depth, weight.block[1])
    stack, strides = stack_operands(weight)
    launch(
        _grouped_product, (tiles * ceil_div(weight.rows, tiling.rows),), x.device,
        x, groups.pairs, groups.experts, groups.used, stack, out, x.stride(0), groups.pair_count // max(len(x), 1),
        strides, weight.columns, activation and tuple(activation), interleaved, format_of(weight, x.dtype),
        tokens, tiling.rows, depth,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


def grouped_experts_triton(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    extra: Tensor | None,
    logit: Tensor | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    groups = group_pairs(ids, len(experts.down.data))
    inner = grouped_product(x, groups, experts.gate_up, experts.activation, experts.interleaved)
    return combine_triton(grouped_product(inner, groups, experts.down), weights, extra, logit, residual, scale)
