"""Experts for many tokens: each tile of pairs reads its expert once."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activation.kernel import gated_pairs
from ..descriptors import are_describable, describe
from ..launch import await_inputs, dot, hardware, launch, prefetch_rows, tl, triton
from ..mxfp4 import join_segments, mxfp4_product, repeat_rows
from ..norm.kernel import as_rows, deal_columns, rms_norm_triton
from ..operands import Activation, ExpertWeights, Norm, Weight
from ..products import TALL_TILE, format_of, tile_product
from ..rounding import ceil_div
from .addressing import block_rows, expert_bias, expert_rows, gate_up_rows, stack_operands
from .choice import Choice, expert_and_weight, find_choice
from .combine_kernel import combine_triton
from .grouping import Groups, group_pairs
from .tiling import grouped_tiling, is_sparse

BAND = tl.constexpr(8)  # tiles that run side by side, so that those of one expert find its weights in L2
SHORTEST_TILE = tl.constexpr(8)  # the fewest tokens that the tensor cores take


class Sizes(NamedTuple):
    """What the kernel is compiled for. It calls this `S`."""

    strides: tuple
    columns: int
    pairs_per_row: int
    activation: tuple | None
    interleaved: bool
    deals: bool
    format: tuple[str, int]
    is_compiled: bool
    rows: int
    depth: int
    prefetch: int  # bytes of each row's scales


@triton.jit
def _rows(block: int, S: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = S.strides[6]
    if S.strides[1] == 1 and ROWS % 16 == 0 and (S.activation is None or S.interleaved):
        # Matrices stored [in, out] are read along their rows: wrapping round keeps runs of 16 in one piece.
        return (block * S.rows + tl.arange(0, S.rows)) % ROWS
    elif S.activation is None:
        return block_rows(block, ROWS, S.rows)
    else:
        return gate_up_rows(block, ROWS // 2, S.interleaved, S.deals, S.rows)


@triton.jit
def _store(
    result: tl.tensor, out: tl.tensor, pairs: tl.tensor, stack: tl.tuple, expert: int, block: int, S: tl.constexpr
) -> None:
    if stack[2] is not None:
        result += expert_bias(stack, expert, _rows(block, S), tl.constexpr(S.strides))[None, :]
    if S.activation is not None:
        result = gated_pairs(result, tl.constexpr(S.activation))
    width: tl.constexpr = S.strides[6] // (1 if S.activation is None else 2)
    columns = block * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + pairs.to(tl.int64)[:, None] * width + columns, result, (pairs >= 0)[:, None] & (columns < width))


@triton.jit
def _lone_product(
    x: tl.tensor,
    choice: tl.tuple,
    stack: tl.tuple,
    out: tl.tensor,
    x_stride: int,
    RULE: tl.constexpr,
    S: tl.constexpr,
    SEGMENTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each pair is a tile of its own, in MXFP4. The routing is two kernels old, so it is read before waiting."""
    block, pair = tl.program_id(0), tl.program_id(1)
    expert, _ = expert_and_weight(find_choice(choice, pair // RULE.top_k, RULE), pair % RULE.top_k, RULE)
    rows = _rows(block, S)
    pointers, scale_pointers = expert_rows(stack, expert, repeat_rows(rows, SEGMENTS), tl.constexpr(S.strides))
    x_rows = x + tl.full([SHORTEST_TILE], pair // S.pairs_per_row, tl.int32) * x_stride
    await_inputs(PDL)
    result = mxfp4_product(x_rows, pointers, scale_pointers, S.columns, S.depth, SEGMENTS, S.is_compiled)
    _store(join_segments(result, SEGMENTS), out, pair + tl.arange(0, 1), stack, expert, block, S)


@triton.jit
def _described_product(
    x_rows: tl.tensor, described: tl.tensor_descriptor, expert: int, block: int, S: tl.constexpr
) -> tl.tensor:
    """`described` is [experts * parts, rows, columns]. Where gate and up are two parts, the result alternates."""
    PARTS: tl.constexpr = described.block_shape[0]
    BM: tl.constexpr = x_rows.shape[0]
    BN: tl.constexpr = S.rows
    total = tl.zeros([BM, BN], tl.float32)
    for start in range(0, S.columns, S.depth):
        x = tl.load(x_rows[:, None] + start + tl.arange(0, S.depth)[None, :])
        tile = described.load([expert * PARTS, block * (BN // PARTS), start])
        total = dot(x, tl.reshape(tile, [BN, S.depth]).T, total)
    return tl.reshape(tl.permute(tl.reshape(total, [BM, PARTS, BN // PARTS]), 0, 2, 1), [BM, BN])


@triton.jit
def _tile(
    x: tl.tensor,
    places: tl.tensor,
    stack: tl.tuple,
    described: tl.tensor_descriptor,
    out: tl.tensor,
    x_stride: int,
    expert: int,
    block: int,
    S: tl.constexpr,
    BM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pairs = tl.load(places + tl.arange(0, BM))
    pointers, scale_pointers = expert_rows(stack, expert, _rows(block, S), tl.constexpr(S.strides))
    prefetch_rows(scale_pointers, S.prefetch, PDL)  # Otherwise some row would wait for memory in each iteration.
    x_rows = x + (tl.maximum(pairs, 0) // S.pairs_per_row).to(tl.int64) * x_stride
    if described is not None:
        result = _described_product(x_rows, described, expert, block, S)
    elif S.format[0] == "mxfp4":
        result = mxfp4_product(x_rows, pointers, scale_pointers, S.columns, S.depth, 1, S.is_compiled)
    else:
        span: tl.constexpr = (S.columns + S.depth - 1) // S.depth * S.depth
        result = tile_product(
            x_rows, pointers, scale_pointers, S.strides[2], 0, span, S.columns, S.depth, tl.constexpr(S.format)
        )
    _store(result, out, pairs, stack, expert, block, S)


@triton.jit
def _grouped_product(
    x: tl.tensor,
    places: tl.tensor,
    tile_experts: tl.tensor,
    used: tl.tensor,
    stack: tl.tuple,
    described: tl.tensor_descriptor,
    out: tl.tensor,
    x_stride: int,
    S: tl.constexpr,
    BM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (S.strides[6] + S.rows - 1) // S.rows
    tile = tl.program_id(0) // (BAND * blocks) * BAND + tl.program_id(0) % BAND
    block = tl.program_id(0) // BAND % blocks
    await_inputs(PDL)
    if tile >= tl.load(used):
        return
    places, expert = places + tile * BM, tl.load(tile_experts + tile)
    # An expert's last tile is often far from full.
    if BM >= TALL_TILE and S.format[0] == "mxfp4" and tl.load(places + BM // 4) < 0:
        _tile(x, places, stack, described, out, x_stride, expert, block, S, BM // 4, PDL)
    elif BM >= TALL_TILE and tl.load(places + BM // 2) < 0:
        _tile(x, places, stack, described, out, x_stride, expert, block, S, BM // 2, PDL)
    else:
        _tile(x, places, stack, described, out, x_stride, expert, block, S, BM, PDL)


def _described(x: Tensor, weight: Weight, sizes: Sizes) -> Any:
    """The operand of `_described_product`, or None if it cannot take these weights."""
    if weight.columns % sizes.depth or not (weight.data.is_contiguous() and are_describable(x, weight.data)):
        return None
    parts = 2 if sizes.activation and not sizes.interleaved else 1
    return describe(weight.data.view(-1, weight.rows // parts, weight.columns), parts, sizes.rows // parts, sizes.depth)


def _multiply(
    x: Tensor,
    groups: Groups | Choice,
    weight: Weight,
    activation: Activation | None = None,
    interleaved: bool = False,
    deals: bool = False,
) -> Tensor:
    """`groups` may be the choice itself, to give each pair a tile. With `deals`, the result's columns are dealt."""
    is_lone = not isinstance(groups, Groups)
    if isinstance(groups, Groups):
        pairs, tokens = groups.pair_count, groups.pairs.shape[1]
    else:
        pairs, tokens = groups.pairs, SHORTEST_TILE.value
    x, device = as_rows(x), hardware(x.device)
    out = torch.empty(pairs, weight.rows // (2 if activation else 1), dtype=x.dtype, device=x.device)
    value_bytes = max(x.element_size(), weight.data.element_size())  # Adapters may be wider than the tokens.
    tiling = grouped_tiling(weight.format, tokens, weight.rows, weight.columns, value_bytes, is_lone, device)
    stack, strides = stack_operands(weight)
    sizes = Sizes(
        strides, weight.columns, pairs // max(len(x), 1), activation and tuple(activation), interleaved, deals,
        format_of(weight), device.capability > 0, tiling.rows // tiling.splits,
        tiling.depth if weight.block is None else min(tiling.depth, weight.block[1]), tiling.prefetch,
    )  # fmt: skip
    blocks, options = ceil_div(weight.rows, sizes.rows), {"num_warps": tiling.warps, "num_stages": tiling.stages}
    if isinstance(groups, Groups):
        grid = (ceil_div(len(groups.pairs), BAND.value) * BAND.value * blocks,)
        operands = *groups[:3], stack, _described(x, weight, sizes) if tokens >= TALL_TILE.value else None
        launch(_grouped_product, grid, x.device, x, *operands, out, x.stride(0), sizes, tokens, **options)
    else:
        arguments = x, groups.tensors, stack, out, x.stride(0), groups.rule, sizes, tiling.splits
        launch(_lone_product, (blocks, pairs), x.device, *arguments, **options)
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
    choice: Choice,
    experts: ExpertWeights,
    extra: Tensor | None,
    logit: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    count, is_dealt = len(experts.down.data), experts.down.format == "mxfp4"
    groups: Groups | Choice
    if is_dealt:
        groups = choice if is_sparse(choice, count) else group_pairs(choice.tensors[0], count, SHORTEST_TILE.value)
        x = deal_columns(x, norm)
    else:
        groups = group_pairs(choice.tensors[0], count)
        x = x if norm is None else rms_norm_triton(x, norm)
    inner = _multiply(x, groups, experts.gate_up, experts.activation, experts.interleaved, deals=is_dealt)
    return combine_triton(_multiply(inner, groups, experts.down), choice, extra, logit, residual, scale)
