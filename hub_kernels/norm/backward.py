from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..launch import await_inputs, hardware, launch, tl, triton
from ..operands import Norm
from ..rounding import ceil_div, power_of_two
from .kernel import as_rows, rms_norm_triton

TILE = 2048  # Narrow rows are taken several at a time, up to this many values.


@triton.jit(do_not_specialize=["count"])
def _rms_norm_backward(
    x: tl.tensor,
    weight: tl.tensor,
    out_grad: tl.tensor,
    x_grad: tl.tensor,
    weight_grads: tl.tensor,
    row_stride: int,
    count: int,
    eps: float,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    await_inputs(PDL)
    scale = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)[None, :] + OFFSET
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        inside = (rows < count) & (columns < WIDTH)[None, :]
        values = tl.load(x + rows * row_stride + columns[None, :], inside, 0.0).to(tl.float32)
        grad = tl.load(out_grad + rows * WIDTH + columns[None, :], inside, 0.0).to(tl.float32)
        factor = tl.where(rows < count, tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None], 0.0)
        unit = values * factor
        total += grad * unit
        tl.store(x_grad + rows * WIDTH + columns[None, :], through_norm(grad * scale, unit, factor, WIDTH), inside)
    if weight_grads is not None:
        tl.store(weight_grads + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)


@triton.jit
def through_norm(unit_grad: tl.tensor, unit: tl.tensor, factor: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    """The gradient of the rows x, where unit = x * factor and factor = rsqrt(sum(x * x) / DIVISOR + eps)."""
    return (unit_grad - unit * (tl.sum(unit_grad * unit, 1) / DIVISOR)[:, None]) * factor


def rms_norm_gradients(x: Tensor, norm: Norm, out_grad: Tensor, trains_weight: bool) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and, if it trains, of the weight."""
    x_grad, rows, width = x.new_empty(x.shape), as_rows(x), x.shape[-1]
    block = power_of_two(width)
    height = max(1, TILE // block)
    programs, partial = ceil_div(len(rows), height), None
    if trains_weight:
        programs = min(programs, 4 * hardware(x.device).processors)  # Each leaves a row to be summed.
        partial = x.new_empty(programs, width, dtype=torch.float32)
    launch(
        _rms_norm_backward, (programs,), x.device,
        rows, norm.weight, out_grad.contiguous(), x_grad, partial, rows.stride(0), len(rows), float(norm.eps),
        norm.offset, width, height, block, num_warps=min(height * block // 512, 16),
    )  # fmt: skip
    return x_grad, None if partial is None else partial.sum(0).to(norm.weight.dtype)


class DifferentiableNorm(torch.autograd.Function):
    """Takes `x` and the fields of a `Norm`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = settings
        return rms_norm_triton(x, Norm(weight, *settings))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grads = rms_norm_gradients(x, Norm(weight, *ctx.settings), out_grad, ctx.needs_input_grad[1])
        return *grads, *(None for _ in ctx.settings)
