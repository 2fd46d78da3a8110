"""The two products that all weight-reading kernels are made of, for each format of `Weight`.

Both take one pointer per weight row, so a caller can mix matrices or pick an expert. `FORMAT` is
(name, columns per scale); `scale_rows` is unused for dense weights.
"""

from typing import NamedTuple

import torch

from .backend import is_interpreted
from .launch import await_inputs, dot, prefetch_rows, tl, triton
from .operands import Weight


class Tiling(NamedTuple):
    """What one program covers, and how it is compiled."""

    rows: int  # of the weight
    depth: int  # columns of the weight per iteration
    warps: int = 4
    stages: int = 1
    prefetch: int = 0  # bytes of each row to ask L2 for while waiting
    splits: int = 1  # programs that share a row


def format_of(weight: Weight, dtype: torch.dtype) -> tuple[str, int]:
    if weight.format == "mxfp4":
        # Triton's own scaled product is faster, but is bfloat16 only and not in the interpreter.
        return "mxfp4_native" if dtype == torch.bfloat16 and not is_interpreted() else "mxfp4", 32
    return weight.format, 1 if weight.block is None else weight.block[1]


def rows_per_scale(weight: Weight) -> int:
    return 1 if weight.block is None else weight.block[0]


def bytes_per_row(weight: Weight, columns: int) -> int:
    return columns * weight.data.element_size() // (2 if weight.format == "mxfp4" else 1)


@triton.jit
def _nibble_pair(words: tl.tensor, INDEX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Codes `INDEX` and `INDEX + 4` of each word as float32, times 2^-126.

    One multiplication puts a code's sign on bit 31 and its other bits on 24 to 22, the end of the exponent.
    """
    codes = (words >> (8 * (INDEX // 2))) & (0x000F000F << (4 * (INDEX % 2)))
    low = (codes * (0x10400000 >> (4 * (INDEX % 2)))) & 0x81C00000
    high = (codes * (0x1040 >> (4 * (INDEX % 2)))) & 0x81C00000
    return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)


@triton.jit
def _power_of_two(exponents: tl.tensor) -> tl.tensor:
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def load_strip(
    rows: tl.tensor, scale_rows: tl.tensor, start: int, K: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Columns `start` to `start + BK` of the rows, still packed, and their scales. Zero past column K."""
    if FORMAT[0] == "dense":
        columns = start + tl.arange(0, BK)
        strip = tl.load(rows[:, None] + columns[None, :], (columns < K)[None, :], 0.0, eviction_policy="evict_first")
        return strip, tl.zeros([1], tl.int8)
    elif FORMAT[0] == "fp8":
        columns, groups = start + tl.arange(0, BK), start + 16 * tl.arange(0, BK // 16)
        strip = tl.load(rows[:, None] + columns[None, :], (columns < K)[None, :], 0, eviction_policy="evict_first")
        return strip, tl.load(scale_rows[:, None] + (groups // FORMAT[1])[None, :], (groups < K)[None, :], 0.0)
    else:
        # One word per thread, so that a thread's eight codes meet the eight inputs of one vector load.
        words = tl.max_contiguous(start // 8 + tl.arange(0, BK // 8), 1)
        inside = (words < K // 8)[None, :]
        pointers = rows.to(tl.pointer_type(tl.uint32))[:, None] + words[None, :]
        strip = tl.load(pointers, inside, 0, eviction_policy="evict_first")
        return strip, tl.load(scale_rows[:, None] + (words // 4)[None, :], inside, 0)


@triton.jit
def empty_sums(ROWS: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """One partial sum for each run of columns that a single thread holds."""
    return tl.zeros([ROWS, BK // (16 if FORMAT[0] == "fp8" else 8)], tl.float32)


@triton.jit
def add_strip(sums: tl.tensor, strip: tl.tensor, scales: tl.tensor, x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Adds a strip's products with the float32 vector `x` to the partial sums."""
    if FORMAT[0] == "dense":
        return sums + tl.sum(tl.reshape(strip.to(tl.float32) * x[None, :], [sums.shape[0], sums.shape[1], 8]), 2)
    elif FORMAT[0] == "fp8":
        products = strip.to(tl.float8e4nv, bitcast=True).to(tl.float32) * x[None, :]
        return sums + tl.sum(tl.reshape(products, [sums.shape[0], sums.shape[1], 16]), 2) * scales.to(tl.float32)
    else:
        # The codes come out 2^126 too small. `x` makes up 2^80 of that, and `finish_sums` the rest.
        even, odd = tl.split(tl.reshape(x * 2.0**80, [1, sums.shape[1], 2, 2, 2]))
        (x04, x26), (x15, x37) = tl.split(even), tl.split(odd)
        pairs = (x04, x15, x26, x37)
        products = tl.zeros_like(sums)
        for index in tl.static_range(4):
            low, high = _nibble_pair(strip, index)
            x_low, x_high = tl.split(pairs[index])
            products = products + low * x_low + high * x_high
        return sums + products * _power_of_two(scales)


@triton.jit
def finish_sums(sums: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return tl.sum(sums, 1) * (1.0 if FORMAT[0] == "dense" or FORMAT[0] == "fp8" else 2.0**46)


@triton.jit
def vector_product(
    x: tl.tensor,
    rows: tl.tensor,
    scale_rows: tl.tensor,
    norm: tl.tensor,
    eps: float,
    OFFSET: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
    FORMAT: tl.constexpr,
    PREFETCH: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tensor:
    """Float32 [rows] for one token, RMS-normalised on the way if `norm` is given.

    With `WAIT` it awaits the inputs itself, after asking for the first weights.
    """
    strip, scales = load_strip(rows, scale_rows, 0, K, BK, FORMAT)
    prefetch_rows(rows, PREFETCH, WAIT)
    columns = tl.arange(0, BK)
    if norm is not None:
        gains = tl.load(norm + columns, columns < K, 0.0)
    await_inputs(WAIT)
    sums, squares = empty_sums(rows.shape[0], BK, FORMAT), tl.zeros([BK // 8], tl.float32)
    for start in tl.range(0, K, BK, num_stages=1):
        values = tl.load(x + start + columns, start + columns < K, 0.0).to(tl.float32)
        current, current_scales = strip, scales
        if K > BK:
            strip, scales = load_strip(rows, scale_rows, start + BK, K, BK, FORMAT)
        if norm is not None:
            squares += tl.sum(tl.reshape(values * values, [BK // 8, 8]), 1)
            values *= gains.to(tl.float32) + OFFSET
            if K > BK:
                gains = tl.load(norm + start + BK + columns, start + BK + columns < K, 0.0)
        sums = add_strip(sums, current, current_scales, values, FORMAT)
    result = finish_sums(sums, FORMAT)
    if norm is not None:
        result *= tl.rsqrt(tl.sum(squares) / K + eps)
    return result


@triton.jit
def load_scales(
    scale_rows: tl.tensor, start: int, K: tl.constexpr, BK: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """[rows, scales in BK columns]. An FP8 tile must lie inside one block."""
    index = start // FORMAT[1] + tl.arange(0, (BK + FORMAT[1] - 1) // FORMAT[1])
    return tl.load(scale_rows[:, None] + index[None, :], (index * FORMAT[1] < K)[None, :], 0)


@triton.jit
def unpack_mxfp4(packed: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Bytes [rows, n] and their scales [rows, n / 16] as float32 [rows, 2n]."""
    low, _ = _nibble_pair(packed.to(tl.uint32), 0)
    high, _ = _nibble_pair(packed.to(tl.uint32), 1)
    blocks = tl.reshape(tl.join(low, high), [scales.shape[0], scales.shape[1], 32]) * 2.0**126
    return tl.reshape(blocks * _power_of_two(scales)[:, :, None], [packed.shape[0], 2 * packed.shape[1]])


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
    """Float32 [tokens, rows] over `SPAN` columns from `first`. The weights are the tall operand of the tensor cores."""
    total = tl.zeros([rows.shape[0], x_rows.shape[0]], tl.float32)
    is_ragged: tl.constexpr = K % SPAN != 0 or SPAN % BK != 0
    per_byte: tl.constexpr = 1 if FORMAT[0] == "dense" or FORMAT[0] == "fp8" else 2
    if FORMAT[0] != "dense":
        following = load_scales(scale_rows, first, K, BK, FORMAT)
    for offset in range(0, SPAN, BK):
        start = tl.multiple_of(first + offset, BK)
        columns, stored = start + tl.arange(0, BK), start // per_byte + tl.arange(0, BK // per_byte)
        x_pointers = x_rows[None, :] + columns[:, None]
        pointers = rows[:, None] + stored[None, :] * column_stride
        if is_ragged:
            x = tl.load(x_pointers, (columns < K)[:, None], 0.0)
            tile = tl.load(pointers, (stored < K // per_byte)[None, :], 0)
        else:
            x, tile = tl.load(x_pointers), tl.load(pointers)
        if FORMAT[0] == "dense":
            total = dot(tile, x, total)
        else:
            # Scales are too narrow for Triton's own pipelining, so they are loaded one iteration ahead.
            scales, following = following, load_scales(scale_rows, start + BK, K, BK, FORMAT)
            if FORMAT[0] == "fp8":
                values = tile.to(tl.float8e4nv, bitcast=True).to(x.dtype)
                total += dot(values, x, tl.zeros_like(total)) * scales.to(tl.float32)
            elif FORMAT[0] == "mxfp4_native":
                total = tl.dot_scaled(tile, scales, "e2m1", x, None, "bf16", total, fast_math=True)
            else:
                total = dot(unpack_mxfp4(tile, scales).to(x.dtype), x, total)
    return tl.trans(total)
