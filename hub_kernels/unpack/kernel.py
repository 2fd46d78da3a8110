import torch
from torch import Tensor

from ..experts.addressing import block_rows, expert_rows, stack_operands
from ..launch import await_inputs, launch, tl, triton
from ..mxfp4 import unpack_mxfp4
from ..operands import Weight
from ..products import format_of, load_scales
from ..rounding import ceil_div

UNPACK_TILE = 32, 256


@triton.jit
def unpacked_tile(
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
    values = unpacked_tile(stack, expert, rows, start, STRIDES, COLUMNS, BN, FORMAT)
    columns = start + tl.arange(0, BN)[None, :]
    tl.store(out + (expert.to(tl.int64) * ROWS + rows)[:, None] * COLUMNS + columns, values, columns < COLUMNS)


def unpack_triton(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The values [E, out, in] of a packed stack."""
    out = torch.empty(len(weight.data), weight.rows, weight.columns, dtype=dtype, device=weight.data.device)
    stack, strides = stack_operands(weight._replace(bias=None))
    grid = ceil_div(weight.columns, UNPACK_TILE[1]), ceil_div(weight.rows, UNPACK_TILE[0]), len(out)
    launch(_unpack, grid, out.device, stack, out, strides, weight.columns, format_of(weight), *UNPACK_TILE)
    return out
