from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..backend import needs_gradient, use_triton
from ..dtypes import product_dtype, without_autocast
from .reference import cross_entropy_reference

KERNEL_ROWS = 1024  # Enough for cuBLAS to reach its peak; 0.5 GB of logits with the largest vocabulary.
REFERENCE_ROWS = 256  # The reference also holds two float32 copies.


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == torch.float16:  # A sum over many tokens could overflow.
        left, right = left.float(), right.float()
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


class HeadLoss(torch.autograd.Function):
    """The forward pass takes the gradients too, while it has each chunk's logits: that saves a product."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, scale: float, wanted: tuple[bool, bool]
    ) -> Tensor:
        cross_entropy, rows = cross_entropy_reference, REFERENCE_ROWS
        if use_triton("loss", x, backward=True):
            from .kernel import cross_entropy_triton

            cross_entropy, rows = cross_entropy_triton, KERNEL_ROWS
        matrix = weight.to(x.dtype)
        sum_dtype = torch.float32 if weight.dtype == torch.float16 else weight.dtype
        x_gradient = torch.empty_like(x) if wanted[0] else None
        weight_gradient = torch.zeros_like(weight, dtype=sum_dtype) if wanted[1] else None
        loss = x.new_zeros((), dtype=torch.promote_types(x.dtype, torch.float32))
        buffer = x.new_empty(min(rows, len(x)), len(matrix))
        for start in range(0, len(x), rows):
            chunk = x[start : start + rows]
            logits = torch.mm(chunk, matrix.T, out=buffer[: len(chunk)])
            loss += cross_entropy(logits, targets[start : start + rows], scale).sum()
            if x_gradient is not None:
                torch.mm(logits, matrix, out=x_gradient[start : start + rows])
            if weight_gradient is not None:
                _add_product(weight_gradient, logits.T, chunk)
        ctx.save_for_backward(x_gradient, weight_gradient)
        ctx.scale = scale
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x_gradient, weight_gradient = ctx.saved_tensors
        factor = gradient * ctx.scale
        return (
            None if x_gradient is None else x_gradient.to(factor.dtype) * factor,
            None if weight_gradient is None else weight_gradient * factor,
            *(None,) * 3,
        )


@torch.compiler.disable
def head_loss(x: Tensor, weight: Tensor, targets: Tensor, scale: float = 1.0) -> Tensor:
    """The summed float32 cross-entropy of scale * x @ weight.T, for `x` [N, D], `weight` [V, D] and `targets` [N].

    Every target must be in the vocabulary. N may be 0. Only a chunk of the logits exists at a time.
    """
    x = x.to(product_dtype(x))
    with without_autocast(x):
        wanted = needs_gradient(x), needs_gradient(weight)
        return HeadLoss.apply(x.contiguous(), weight, targets.contiguous(), scale, wanted)
