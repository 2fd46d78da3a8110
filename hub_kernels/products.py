"""The two products that all weight-reading kernels are made of, for dense and FP8 weights.

Both take one pointer per weight row, so a caller can mix matrices or pick an expert. `FORMAT` is
(name, columns per scale); `scale_rows` is unused for dense weights.
"""

from typing import NamedTuple

from .launch import dot, tl, triton
from .operands import Weight

TALL_TILE = tl.constexpr(128)  # tokens; from here a product is bound by arithmetic


class Tiling(NamedTuple):
    """What one program covers, and how it is compiled."""

    rows: int  # of the weight
    depth: int  # columns of the weight per iteration
    warps: int = 4
    stages: int = 1
    prefetch: int = 0  # bytes of each row to ask L2 for while waiting
    splits: int = 1  # programs that share a row
    registers: int | None = None  # the most for each thread


def format_of(weight: Weight) -> tuple[str, int]:
    return weight.format, 32 if weight.block is None else weight.block[1]


def rows_per_scale(weight: Weight) -> int:
    return 1 if weight.block is None else weight.block[0]


@triton.jit
def load_strip(
    rows: tl.tensor, scale_rows: tl.tensor, start: int, K: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """Columns `start` to `start + BK` of the rows, still packed, and their scales. Zero past column K."""
    columns = start + tl.arange(0, BK)[None, :]
    strip = tl.load(rows[:, None] + columns, columns < K, 0, eviction_policy="evict_first")
    if FORMAT[0] == "dense":
        return strip, tl.zeros([1], tl.int8)
    else:
        groups = start + 16 * tl.arange(0, BK // 16)
        # Transposed, they arrive in the threads that hold their columns.
        scales = tl.load(scale_rows[None, :] + (groups // FORMAT[1])[:, None], (groups < K)[:, None], 0.0)
        return strip, tl.trans(scales)


@triton.jit
def load_vector(x: tl.tensor, start: int, K: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """The entries that go with a strip, each in the thread that holds its column: 16 in a row for FP8."""
    if FORMAT[0] == "dense":
        columns = start + tl.arange(0, BK)
        return tl.load(x + columns, columns < K, 0.0)
    else:
        columns = start + 16 * tl.arange(0, BK // 16)[:, None] + tl.arange(0, 8)[None, :]
        halves = tl.join(tl.load(x + columns, columns < K, 0.0), tl.load(x + columns + 8, columns + 8 < K, 0.0))
        return tl.reshape(tl.permute(halves, 0, 2, 1), [BK])


@triton.jit
def empty_sums(ROWS: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """One partial sum for each run of columns that a single thread holds."""
    return tl.zeros([ROWS, BK // (16 if FORMAT[0] == "fp8" else 8)], tl.float32)


@triton.jit
def add_strip(sums: tl.tensor, strip: tl.tensor, scales: tl.tensor, x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Adds a strip's products with the float32 vector `x` to the partial sums."""
    if FORMAT[0] == "dense":
        return sums + tl.sum(tl.reshape(strip.to(tl.float32) * x[None, :], [sums.shape[0], sums.shape[1], 8]), 2)
    else:
        products = strip.to(tl.float8e4nv, bitcast=True).to(tl.float32) * x[None, :]
        return sums + tl.sum(tl.reshape(products, [sums.shape[0], sums.shape[1], 16]), 2) * scales.to(tl.float32)


@triton.jit
def first_strip(
    rows: tl.tensor, scale_rows: tl.tensor, norm: tl.tuple, K: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """The constants that `vector_product` starts with, which a program may load before it awaits its inputs."""
    strip, scales = load_strip(rows, scale_rows, 0, K, BK, FORMAT)
    return strip, scales, tl.zeros([1], tl.int8) if norm is None else load_vector(norm[0], 0, K, BK, FORMAT)


@triton.jit
def vector_product(
    x: tl.tensor,
    first: tl.tuple,
    rows: tl.tensor,
    scale_rows: tl.tensor,
    norm: tl.tuple,
    K: tl.constexpr,
    BK: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Float32 [rows] for one token, RMS-normalised on the way if a `norm` (weight, eps, offset) is given."""
    strip, scales, gains = first
    sums = empty_sums(rows.shape[0], BK, FORMAT)
    squares = tl.zeros([sums.shape[1]], tl.float32)
    for start in tl.range(0, K, BK, num_stages=1):
        values = load_vector(x, start, K, BK, FORMAT).to(tl.float32)
        current, current_scales = strip, scales
        if K > BK:
            strip, scales = load_strip(rows, scale_rows, start + BK, K, BK, FORMAT)
        if norm is not None:
            squares += tl.sum(tl.reshape(values * values, [sums.shape[1], BK // sums.shape[1]]), 1)
            values *= gains.to(tl.float32) + norm[2]
            if K > BK:
                gains = load_vector(norm[0], start + BK, K, BK, FORMAT)
        sums = add_strip(sums, current, current_scales, values, FORMAT)
    result = tl.sum(sums, 1)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares) / K + norm[1])
    return result


@triton.jit
def load_scales(
    scale_rows: tl.tensor, start: int, K: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """[rows, scales in BK columns]. An FP8 tile must lie inside one block."""
    index = start // FORMAT[1] + tl.arange(0, (BK + FORMAT[1] - 1) // FORMAT[1])
    return tl.load(scale_rows[:, None] + index[None, :], (index * FORMAT[1] < K)[None, :], 0)


@triton.jit
def tile_product(
    x_rows: tl.tensor,
    rows: tl.tensor,
    scale_rows: tl.tensor,
    column_stride: int,
    first: int,
    SPAN: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
    FORMAT: tl.constexpr,
) -> tl.tensor:
    """Float32 [tokens, rows] over `SPAN` columns from `first`.

    The tensor cores take 64 rows of one operand at a time, and up to 256 of the other. The weights are the first,
    unless there are tokens enough for that place.
    """
    tokens_lead: tl.constexpr = x_rows.shape[0] >= TALL_TILE and FORMAT[0] == "dense"
    total = tl.zeros([rows.shape[0], x_rows.shape[0]], tl.float32)
    if tokens_lead:
        total = tl.trans(total)
    is_ragged: tl.constexpr = K % SPAN != 0 or SPAN % BK != 0
    if FORMAT[0] == "fp8":
        following = load_scales(scale_rows, first, K, BK, FORMAT)
    for offset in range(0, SPAN, BK):
        start = tl.multiple_of(first + offset, BK)
        columns = start + tl.arange(0, BK)
        x_pointers, pointers = x_rows[None, :] + columns[:, None], rows[:, None] + columns[None, :] * column_stride
        if is_ragged:
            x, tile = tl.load(x_pointers, (columns < K)[:, None], 0.0), tl.load(pointers, (columns < K)[None, :], 0)
        else:
            x, tile = tl.load(x_pointers), tl.load(pointers)
        if tokens_lead:
            total = dot(tl.trans(x), tl.trans(tile.to(x.dtype)), total)
        elif FORMAT[0] == "dense":
            total = dot(tile.to(x.dtype), x, total)
        else:
            # Scales are too narrow for Triton's own pipelining, so they are loaded one iteration ahead.
            scales, following = following, load_scales(scale_rows, start + BK, K, BK, FORMAT)
            values = tile.to(tl.float8e4nv, bitcast=True)
            if x.dtype == tl.bfloat16:
                values = values.to(tl.float32)  # The direct conversion takes a far slower instruction.
            total += dot(values.to(x.dtype), x, tl.zeros_like(total)) * scales.to(tl.float32)
    return total if tokens_lead else tl.trans(total)


@triton.jit
def load_residual(residual: tl.tensor, places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Call this before a product: after it, the program would sit out one more trip to memory."""
    if residual is None:
        return tl.zeros(places.shape, tl.float32)
    else:
        return tl.load(residual + places, inside).to(tl.float32)
