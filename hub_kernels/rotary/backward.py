from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..norm.backward import rms_norm_gradients
from ..operands import Norm, Rotation
from .kernel import rotate_triton


class DifferentiableRotation(torch.autograd.Function):
    """Takes the heads, the rotation and, if there is a `Norm`, its fields."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, rotation: Rotation, *norm: Any) -> Tensor:
        if norm:
            ctx.save_for_backward(heads, norm[0])
        ctx.rotation, ctx.settings = rotation, norm[1:]
        return rotate_triton(heads, rotation, Norm(*norm) if norm else None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        # A rotation's transpose turns the other way.
        grad = rotate_triton(out_grad.contiguous(), ctx.rotation._replace(sin=-ctx.rotation.sin), None)
        if not ctx.settings:
            return grad, None
        heads, weight = ctx.saved_tensors
        grad, weight_grad = rms_norm_gradients(heads, Norm(weight, *ctx.settings), grad, ctx.needs_input_grad[2])
        return grad, None, weight_grad, *(None for _ in ctx.settings)
