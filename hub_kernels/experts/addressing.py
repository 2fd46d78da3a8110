"""Finds an expert's rows in a stacked `Weight`. Offsets have 64 bits: a Mobius bank has 5.4e9 values."""

from ..launch import tl, triton
from ..operands import Weight
from ..products import rows_per_scale


def stack_operands(weight: Weight) -> tuple[tuple, tuple]:
    """The `stack` and `STRIDES` of `expert_rows`."""
    scales = None if weight.scales is None else weight.scales.contiguous()
    scale_strides = (0, 0) if scales is None else scales.stride()[:2]
    bias = None if weight.bias is None else weight.bias.contiguous()
    return (weight.data, scales, bias), (*weight.data.stride(), *scale_strides, rows_per_scale(weight), weight.rows)


@triton.jit
def expert_rows(stack: tl.tuple, expert: tl.tensor, rows: tl.tensor, STRIDES: tl.constexpr) -> tl.tuple:
    """Pointers to the rows' data and to their scales."""
    expert = expert.to(tl.int64)
    data = stack[0] + expert * STRIDES[0] + rows * STRIDES[1]
    if stack[1] is None:
        return data, data
    else:
        return data, stack[1] + expert * STRIDES[3] + rows // STRIDES[5] * STRIDES[4]


@triton.jit
def expert_bias(stack: tl.tuple, expert: tl.tensor, rows: tl.tensor, STRIDES: tl.constexpr) -> tl.tensor:
    if stack[2] is None:
        return tl.zeros(rows.shape, tl.float32)
    else:
        return tl.load(stack[2] + expert.to(tl.int64) * STRIDES[6] + rows).to(tl.float32)


@triton.jit
def block_rows(block: int, COUNT: tl.constexpr, BN: tl.constexpr) -> tl.tensor:
    """Block `block` of `COUNT` rows; the last one repeats its final row rather than run past the end."""
    rows = block * BN + tl.arange(0, BN)
    return rows if COUNT % BN == 0 else tl.minimum(rows, COUNT - 1)


@triton.jit
def gate_up_rows(
    block: int, INNER: tl.constexpr, INTERLEAVED: tl.constexpr, DEALS: tl.constexpr, BN: tl.constexpr
) -> tl.tensor:
    """BN rows of `gate_up` that alternate between gate and up. Taken in dealt order, their results are dealt."""
    rows = block_rows(block, 2 * INNER, BN)
    units = rows // 2
    if DEALS:
        units = units % (INNER // 4) * 4 + units // (INNER // 4)
    return 2 * units + rows % 2 if INTERLEAVED else units + rows % 2 * INNER
