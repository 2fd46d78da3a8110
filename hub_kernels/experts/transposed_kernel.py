"""The input gradient of a grouped product. The forward kernel cannot read a packed weight transposed."""

import torch
from torch import Tensor

from ..launch import await_inputs, dot, launch, tl, triton
from ..norm.kernel import as_rows
from ..operands import Weight
from ..products import format_of
from ..rounding import ceil_div
from ..unpack.kernel import unpack_triton, unpacked_tile
from .addressing import block_rows, stack_operands
from .grouped_kernel import grouped_product
from .grouping import Groups

# Where every expert has several tiles, unpacking once beats unpacking in each of them, if there is room.
UNPACK_FROM_PAIRS = 192  # for each expert
MAX_UNPACKED_VALUES = 1 << 29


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
        values = unpacked_tile(stack, expert, block_rows(block, ROWS, BK), start, STRIDES, COLUMNS, BN, FORMAT)
        total = dot(inputs, values.to(inputs.dtype), total)
    columns = start + tl.arange(0, BN)[None, :]
    tl.store(out + pairs.to(tl.int64)[:, None] * COLUMNS + columns, total, (pairs >= 0)[:, None] & (columns < COLUMNS))


def transposed_product(x: Tensor, groups: Groups, weight: Weight) -> Tensor:
    """Each pair through the transpose of its expert, as [pairs, in]. `x` has a row for each token, or for each pair."""
    experts = len(weight.data)
    if weight.scales is None:
        return grouped_product(x, groups, Weight(weight.data.mT))
    if (
        groups.pair_count >= UNPACK_FROM_PAIRS * experts
        and experts * weight.rows * weight.columns <= MAX_UNPACKED_VALUES
    ):
        return grouped_product(x, groups, Weight(unpack_triton(weight, x.dtype).mT))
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
