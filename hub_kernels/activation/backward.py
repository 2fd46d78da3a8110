from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..launch import await_inputs, launch, tl, triton
from ..norm.kernel import as_rows
from ..operands import Activation
from ..rounding import ceil_div
from .kernel import activate_triton
from .slopes import gated_slopes

BLOCK = 1024


@triton.jit
def _activate_backward(
    gate: tl.tensor,
    up: tl.tensor,
    out_grad: tl.tensor,
    gate_grad: tl.tensor,
    up_grad: tl.tensor,
    gate_stride: int,
    up_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(PDL)
    gates = tl.load(gate + row * gate_stride + columns, inside).to(tl.float32)
    ups = tl.load(up + row * up_stride + columns, inside).to(tl.float32)
    grad = tl.load(out_grad + row * WIDTH + columns, inside).to(tl.float32)
    by_gate, by_up = gated_slopes(gates, ups, KIND, LIMIT, ALPHA)
    tl.store(gate_grad + row * WIDTH + columns, grad * by_gate, inside)
    tl.store(up_grad + row * WIDTH + columns, grad * by_up, inside)


class DifferentiableActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return activate_triton(gate, up, activation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        gate_grad, up_grad, width = gate.new_empty(gate.shape), up.new_empty(up.shape), gate.shape[-1]
        gate, up = as_rows(gate), as_rows(up)
        launch(
            _activate_backward, (len(gate), ceil_div(width, BLOCK)), gate.device,
            gate, up, out_grad.contiguous(), gate_grad, up_grad, gate.stride(0), up.stride(0), width, BLOCK,
            *ctx.activation,
        )  # fmt: skip
        return gate_grad, up_grad, None
