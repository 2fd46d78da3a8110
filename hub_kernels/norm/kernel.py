import torch
from torch import Tensor

from ..launch import await_inputs, launch, tl, triton
from ..operands import Norm
from ..rounding import power_of_two


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    row_stride: int,
    eps: float,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEALS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    if weight is not None:
        scale = tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET
    await_inputs(PDL)
    values = tl.load(x + row * row_stride + columns, inside, 0.0).to(tl.float32)
    if weight is not None:
        values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * scale
    if DEALS:
        places = tl.arange(0, BLOCK // 4)[None, :]
        dealt = tl.trans(tl.reshape(values, [BLOCK // 4, 4]))
        tl.store(out + row * WIDTH + tl.arange(0, 4)[:, None] * (WIDTH // 4) + places, dealt, places < WIDTH // 4)
    else:
        tl.store(out + row * WIDTH + columns, values, inside)


def as_rows(x: Tensor) -> Tensor:
    """[..., width] as [rows, width] with contiguous rows, copying only if it must."""
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def norm_operands(norm: Norm | None) -> tuple | None:
    return None if norm is None else (norm.weight, float(norm.eps), float(norm.offset))


def rms_norm_triton(x: Tensor, norm: Norm | None, deals: bool = False) -> Tensor:
    out, rows = torch.empty(x.shape, dtype=x.dtype, device=x.device), as_rows(x)
    weight, eps, offset = (None, 0.0, 0.0) if norm is None else norm[:3]
    block = power_of_two(x.shape[-1])
    arguments = (rows, weight, out, rows.stride(0), eps, offset, x.shape[-1], block, deals)
    launch(_rms_norm, (len(rows),), x.device, *arguments, num_warps=min(max(block // 512, 1), 16))
    return out


def deal_columns(x: Tensor, norm: Norm | None) -> Tensor:
    """norm(x), in the column order that `mxfp4_product` reads."""
    return rms_norm_triton(x, norm, deals=True)
