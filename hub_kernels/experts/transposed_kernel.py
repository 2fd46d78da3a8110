"""The input gradient of a grouped product. The forward kernel cannot read a packed weight transposed."""

import torch
from torch import Tensor

from ..launch import await_inputs, ceil_div, dot, launch, tl, triton
from ..mxfp4 import unpack_mxfp4
from ..norm.kernel import as_rows
from ..operands import Weight
from ..products import format_of, load_scales
from .addressing import block_rows, expert_rows, stack_operands
from .grouped_kernel import grouped_product
from .grouping import Groups

# Where every expert has several tiles, unpacking once beats unpacking in each of them, if there is room.
UNPACK_FROM_PAIRS = 192  # for each expert
MAX_UNPACKED_VALUES = 1 << 29
UNPACK_TILE = 32, 256


@triton.jit
def _unpacked_tile(
    stack: tl.tuple,
    expert: int,
    rows: tl.tensor,
    start: int,
    STRIDES: tl.constexpr,
    COLUMNS: tl.constexpr,
    BN: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Float32 [rows, BN] from column `start`."""
    data, scale_rows = expert_rows(stack, expert, rows, STRIDES)
    scales = load_scales(scale_rows, start, COLUMNS, BN, FORMAT)
    per_byte: tl.constexpr = 1 if FORMAT[0] == "fp8" else 2
    stored = start // per_byte + tl.arange(0, BN // per_byte)
    packed = tl.load(data[:, None] + stored[None, :] * STRIDES[2], (stored < COLUMNS // per_byte)[None, :], 0)
    if FORMAT[0] == "fp8":
        values = packed.to(tl.float8e4nv, bitcast=True).to(tl.float32)
        blocks = tl.reshape(values, [rows.shape[0], BN // FORMAT[1], FORMAT[1]])
        return tl.reshape(blocks * scales.to(tl.float32)[:, :, None], [rows.shape[0], BN])
    else:
        return unpack_mxfp4(packed, scales)


@triton.jit
def _unpack(
    stack: tl.tuple,
    out: tl.tensor,
    STRIDES: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = STRIDES[6]
    start, rows, expert = tl.program_id(0) * BN, block_rows(tl.program_id(1), ROWS, BM), tl.program_id(2)
    await_inputs(PDL)
    values = _unpacked_tile(stack, expert, rows, start, STRIDES, COLUMNS, BN, FORMAT)
    columns = start + tl.arange(0, BN)[None, :]
    tl.store(out + (expert.to(tl.int64) * ROWS + rows)[:, None] * COLUMNS + columns, values, columns < COLUMNS)


@triton.jit
def _transposed_product(
    x: tl.tensor,
    places: tl.tensor,
    tile_experts: tl.tensor,
    used: tl.tensor,
    stack: tl.tuple,
    out: tl.tensor,
    x_stride: int,
    PAIRS_PER_ROW: tl.constexpr,
    STRIDES: tl.constexpr,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = STRIDES[6]
    blocks: tl.constexpr = (COLUMNS + BN - 1) // BN
    tile, start = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BN
    await_inputs(PDL)
    if tile >= tl.load(used):
        return
    expert, pairs = tl.load(tile_experts + tile), tl.load(places + tile * BM + tl.arange(0, BM))
    x_rows = x + (tl.maximum(pairs, 0) // PAIRS_PER_ROW).to(tl.int64) * x_stride
    total = tl.zeros([BM, BN], tl.float32)
    for block in range((ROWS + BK - 1) // BK):
        depth = block * BK + tl.arange(0, BK)
        inputs = tl.load(x_rows[:, None] + depth[None, :], (depth < ROWS)[None, :], 0.0)
        values = _unpacked_tile(stack, expert, block_rows(block, ROWS, BK), start, STRIDES, COLUMNS, BN, FORMAT)
        total = dot(inputs, values.to(inputs.dtype), total)
    columns = start + tl.arange(0, BN)[None, :]
    tl.store(out + pairs.to(tl.int64)[:, None] * COLUMNS + columns, total, (pairs >= 0)[:, None] & (columns < COLUMNS))


def unpacked(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The values [E, out, in] of a packed stack."""
    out = torch.empty(len(weight.data), weight.rows, weight.columns, dtype=dtype, device=weight.data.device)
    stack, strides = stack_operands(weight._replace(bias=None))
    grid = ceil_div(weight.columns, UNPACK_TILE[1]), ceil_div(weight.rows, UNPACK_TILE[0]), len(out)
    launch(_unpack, grid, out.device, stack, out, strides, weight.columns, format_of(weight), *UNPACK_TILE)
    return out


def transposed_product(x: Tensor, groups: Groups, weight: Weight) -> Tensor:
    """Each pair through the transpose of its expert, as [pairs, in]. `x` has a row for each token, or for each pair."""
    experts = len(weight.data)
    if weight.scales is None:
        return grouped_product(x, groups, Weight(weight.data.mT))
    if (
        groups.pair_count >= UNPACK_FROM_PAIRS * experts
        and experts * weight.rows * weight.columns <= MAX_UNPACKED_VALUES
    ):
        return grouped_product(x, groups, Weight(unpacked(weight, x.dtype).mT))
    x, (tiles, tokens) = as_rows(x), groups.pairs.shape
    out = torch.empty(groups.pair_count, weight.columns, dtype=x.dtype, device=x.device)
    stack, strides = stack_operands(weight._replace(bias=None))
    width, depth = 128, 128 // x.element_size()  # 128 columns hold whole FP8 blocks.
    launch(
        _transposed_product, (tiles * ceil_div(weight.columns, width),), x.device,
        x, groups.pairs, groups.experts, groups.used, stack, out, x.stride(0), groups.pair_count // max(len(x), 1),
        strides, weight.columns, format_of(weight), tokens, width, depth,
        num_warps=8 if tokens >= 128 else 4, num_stages=3,
    )  # fmt: skip
    return out
