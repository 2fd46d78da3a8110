"""Experts for many tokens: each tile of pairs reads its expert once."""

import torch
from torch import Tensor

from ..activation.kernel import gated_pairs
from ..launch import await_inputs, ceil_div, hardware, launch, prefetch_rows, tl, triton
from ..mxfp4 import join_segments, mxfp4_product, repeat_rows
from ..norm.kernel import as_rows, deal_columns, rms_norm_triton
from ..operands import Activation, ExpertWeights, Norm, Weight
from ..products import format_of, tile_product
from .addressing import block_rows, expert_bias, expert_rows, gate_up_rows, stack_operands
from .combine_kernel import combine_triton
from .grouping import Groups, group_pairs
from .tiling import grouped_tiling, is_sparse

LONE_TILE = 8  # the fewest tokens that the tensor cores take


@triton.jit
def _grouped_product(
    x: tl.tensor,
    places: tl.tensor,
    tile_experts: tl.tensor,
    used: tl.tensor,
    stack: tl.tuple,
    out: tl.tensor,
    x_stride: int,
    PAIRS_PER_ROW: tl.constexpr,
    STRIDES: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DEALS: tl.constexpr,
    FORMAT: tl.constexpr,
    IS_COMPILED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SEGMENTS: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = STRIDES[6]
    blocks: tl.constexpr = (ROWS + BN - 1) // BN
    tile, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    if ACTIVATION is None:
        rows = block_rows(block, ROWS, BN)
    else:
        rows = gate_up_rows(block, ROWS // 2, INTERLEAVED, DEALS, BN)
    if STRIDES[1] == 1 and ROWS % 16 == 0 and (ACTIVATION is None or INTERLEAVED):
        # Matrices stored [in, out] are read along their rows: wrapping round keeps runs of 16 in one piece.
        rows = (block * BN + tl.arange(0, BN)) % ROWS
    if places is None:
        # Tile n is pair n, in MXFP4. The routing is two kernels old, so the weights can be asked for early.
        expert, pairs = tl.load(tile_experts + tile), tile + tl.arange(0, 1)
        prefetch_rows(expert_rows(stack, expert, rows, STRIDES)[0], PREFETCH, PDL)
        pointers, scale_pointers = expert_rows(stack, expert, repeat_rows(rows, SEGMENTS), STRIDES)
        x_rows = x + tl.full([BM], tile // PAIRS_PER_ROW, tl.int32) * x_stride
        await_inputs(PDL)
        result = mxfp4_product(x_rows, pointers, scale_pointers, K, BK, SEGMENTS, IS_COMPILED)
        result = join_segments(result, SEGMENTS)
    else:
        await_inputs(PDL)
        if tile >= tl.load(used):
            return
        expert, pairs = tl.load(tile_experts + tile), tl.load(places + tile * BM + tl.arange(0, BM))
        pointers, scale_pointers = expert_rows(stack, expert, rows, STRIDES)
        prefetch_rows(pointers, PREFETCH, PDL)
        x_rows = x + (tl.maximum(pairs, 0) // PAIRS_PER_ROW).to(tl.int64) * x_stride
        if FORMAT[0] == "mxfp4":
            result = mxfp4_product(x_rows, pointers, scale_pointers, K, BK, 1, IS_COMPILED)
        else:
            span: tl.constexpr = (K + BK - 1) // BK * BK
            result = tile_product(x_rows, pointers, scale_pointers, STRIDES[2], 0, span, K, BK, FORMAT)
    if stack[2] is not None:
        result += expert_bias(stack, expert, rows, STRIDES)[None, :]
    if ACTIVATION is not None:
        result = gated_pairs(result, ACTIVATION)
    width: tl.constexpr = ROWS if ACTIVATION is None else ROWS // 2
    columns = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + pairs.to(tl.int64)[:, None] * width + columns, result, (pairs >= 0)[:, None] & (columns < width))


def _multiply(
    x: Tensor,
    groups: Groups | Tensor,
    weight: Weight,
    activation: Activation | None = None,
    interleaved: bool = False,
    deals: bool = False,
) -> Tensor:
    """`groups` may be the ids themselves, to give each pair a tile. With `deals`, the result's columns are dealt."""
    tables: tuple[Tensor | None, ...]
    if isinstance(groups, Groups):
        tables, pairs = groups[:3], groups.pair_count
        tiles, tokens = groups.pairs.shape
    else:
        tables, pairs = (None, groups, None), groups.numel()
        tiles, tokens = pairs, LONE_TILE
    x, device = as_rows(x), hardware(x.device)
    out = torch.empty(pairs, weight.rows // (2 if activation else 1), dtype=x.dtype, device=x.device)
    value_bytes = max(x.element_size(), weight.data.element_size())  # Adapters may be wider than the tokens.
    tiling = grouped_tiling(weight.format, tokens, weight.rows, weight.columns, value_bytes, device)
    depth = tiling.depth if weight.block is None else min(tiling.depth, weight.block[1])
    stack, strides = stack_operands(weight)
    block = tiling.rows // tiling.splits
    launch(
        _grouped_product, (tiles * ceil_div(weight.rows, block),), x.device,
        x, *tables, stack, out, x.stride(0), pairs // max(len(x), 1), strides, weight.columns,
        activation and tuple(activation), interleaved, deals, format_of(weight), device.capability > 0,
        tokens, block, depth, tiling.splits, min(tiling.prefetch, weight.data.shape[-1] * weight.data.element_size()),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out


def grouped_product(
    x: Tensor, groups: Groups, weight: Weight, activation: Activation | None = None, interleaved: bool = False
) -> Tensor:
    """Each pair through its expert, as [pairs, out]. `x` has a row for each token, or for each pair.

    With an activation, the weight is a `gate_up` and the result its gated product.
    """
    return _multiply(deal_columns(x, None) if weight.format == "mxfp4" else x, groups, weight, activation, interleaved)


def grouped_experts_triton(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    extra: Tensor | None,
    logit: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    count, is_dealt = len(experts.down.data), experts.down.format == "mxfp4"
    groups = ids.contiguous() if is_dealt and is_sparse(ids, count) else group_pairs(ids, count)
    if is_dealt:
        x = deal_columns(x, norm)
    elif norm is not None:
        x = rms_norm_triton(x, norm)
    inner = _multiply(x, groups, experts.gate_up, experts.activation, experts.interleaved, deals=is_dealt)
    return combine_triton(_multiply(inner, groups, experts.down), weights, extra, logit, residual, scale)
