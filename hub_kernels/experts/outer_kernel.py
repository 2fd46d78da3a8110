"""The weight gradient of a grouped product. One program sums all of an expert's pairs, so there are no atomics."""

import torch
from torch import Tensor

from ..launch import await_inputs, dot, launch, tl, triton
from ..norm.kernel import as_rows
from ..rounding import ceil_div, power_of_two
from .grouping import Groups


@triton.jit
def _outer_product(
    left: tl.tensor,
    right: tl.tensor,
    places: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    left_stride: int,
    right_stride: int,
    PAIRS_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns, rows = tl.program_id(0) * BN + tl.arange(0, BN), tl.program_id(1) * BM + tl.arange(0, BM)
    expert = tl.program_id(2)
    await_inputs(PDL)
    total = tl.zeros([BM, BN], tl.float32)
    for start in range(tl.load(bounds + expert) * TILE, tl.load(bounds + expert + 1) * TILE, BK):
        pairs = tl.load(places + start + tl.arange(0, BK))
        lefts = left + (pairs // PAIRS_PER_ROW[0]).to(tl.int64) * left_stride
        rights = right + (pairs // PAIRS_PER_ROW[1]).to(tl.int64) * right_stride
        a = tl.load(lefts[None, :] + rows[:, None], (pairs >= 0)[None, :] & (rows < ROWS)[:, None], 0.0)
        b = tl.load(rights[:, None] + columns[None, :], (pairs >= 0)[:, None] & (columns < COLUMNS)[None, :], 0.0)
        total = dot(a, b, total)
    pointers = out + (expert.to(tl.int64) * ROWS + rows)[:, None] * COLUMNS + columns[None, :]
    tl.store(pointers, total, (rows < ROWS)[:, None] & (columns < COLUMNS)[None, :])


def _tile_bounds(groups: Groups, experts: int) -> Tensor:
    """int32 [E + 1]: each expert's first tile, and the end of the last."""
    numbers = torch.arange(max(len(groups.experts), experts + 1), dtype=torch.int32, device=groups.used.device)
    owners = torch.where(numbers[: len(groups.experts)] < groups.used, groups.experts, experts)
    return torch.searchsorted(owners, numbers[: experts + 1], out_int32=True)


def outer_product(left: Tensor, right: Tensor, groups: Groups, experts: int, dtype: torch.dtype) -> Tensor:
    """[E, L, R]: for each expert, the sum of its pairs' outer products. Each side has a row per token or pair."""
    left, right, tile = as_rows(left), as_rows(right), groups.pairs.shape[1]
    rows, columns = left.shape[1], right.shape[1]
    out = torch.empty(experts, rows, columns, dtype=dtype, device=left.device)
    longest = 256 if min(rows, columns) <= 16 else 128
    height, width = (min(power_of_two(size, 16), longest) for size in (rows, columns))
    pairs_per_row = tuple(groups.pair_count // max(len(side), 1) for side in (left, right))
    launch(
        _outer_product, (ceil_div(columns, width), ceil_div(rows, height), experts), left.device,
        left, right, groups.pairs, _tile_bounds(groups, experts), out, left.stride(0), right.stride(0),
        pairs_per_row, rows, columns, tile, height, width, min(tile, 64 // left.element_size()),
        num_warps=8 if height * width >= 128 * 128 else 4, num_stages=3,
    )  # fmt: skip
    return out
