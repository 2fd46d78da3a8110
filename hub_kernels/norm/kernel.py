import torch
from torch import Tensor

from ..launch import await_inputs, launch, power_of_two, tl, triton
from ..operands import Norm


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
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    scale = tl.load(weight + columns, inside, 0.0).to(tl.float32) + OFFSET
    await_inputs(PDL)
    values = tl.load(x + row * row_stride + columns, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + columns, values * scale, inside)


def as_rows(x: Tensor) -> Tensor:
    """[..., width] as [rows, width] with contiguous rows, copying only if it must."""
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def rms_norm_triton(x: Tensor, norm: Norm) -> Tensor:
    out, rows = torch.empty(x.shape, dtype=x.dtype, device=x.device), as_rows(x)
    width = x.shape[-1]
    block = power_of_two(width)
    arguments = (rows, norm.weight, out, rows.stride(0), norm.eps, norm.offset, width, block)
    launch(_rms_norm, (len(rows),), x.device, *arguments, num_warps=min(max(block // 512, 1), 16))
    return out
