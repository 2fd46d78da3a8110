"""Products through PyTorch: the CPU path, and cuBLAS for many tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import needs_gradient
from ..dtypes import product_dtype
from ..operands import Weight
from ..unpack.op import unpack


class PackedLinear(torch.autograd.Function):
    """x @ W.T for frozen packed weights, which the backward pass unpacks again rather than keeps."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        return F.linear(x, unpack(weight, x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ unpack(ctx.weight, gradient), None


def linear_reference(x: Tensor, weight: Weight, in_float32: bool = False) -> Tensor:
    if in_float32:
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.float(), weight.data.float(), None if weight.bias is None else weight.bias.float())
    if weight.scales is None:
        return F.linear(x, weight.data, weight.bias)
    x = x.to(product_dtype(x))
    if not needs_gradient(x):
        return F.linear(x, unpack(weight, x), weight.bias)
    product = PackedLinear.apply(x, weight)
    return product if weight.bias is None else product + weight.bias.to(product.dtype)


def add_scaled(residual: Tensor | None, branch: Tensor, scale: float) -> Tensor:
    """residual + scale * branch."""
    if residual is None:
        return branch if scale == 1 else branch * scale
    return torch.add(residual, branch, alpha=scale)
