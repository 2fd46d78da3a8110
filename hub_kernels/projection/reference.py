"""Products through PyTorch: the CPU path, and cuBLAS for many tokens."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import needs_gradient
from ..dtypes import is_inference, product_dtype, without_autocast
from ..operands import Weight
from ..unpack.op import unpack

FEW_ROWS = 32
MIN_SHARED_WEIGHTS = 1 << 17  # A smaller product is over before threads could start.


class PackedLinear(torch.autograd.Function):
    """x @ W.T for frozen packed weights, which the backward pass unpacks again rather than keeps."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight) -> Tensor:
        ctx.weight = weight
        return F.linear(x, unpack(weight, x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ unpack(ctx.weight, gradient), None


@functools.cache
def _has_slow_mkl() -> bool:
    return torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _dense_linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """On AMD CPUs, MKL multiplies a few float32 rows up to three times as fast by a batch of strips as by a matrix."""
    if torch.compiler.is_compiling() or not (x.is_cpu and x.dtype == matrix.dtype == torch.float32 and _has_slow_mkl()):
        return F.linear(x, matrix, bias)
    (rows, columns), strips = matrix.shape, math.gcd(len(matrix), 64)
    is_suited = (
        strips >= torch.get_num_threads() > 1 and matrix.numel() >= MIN_SHARED_WEIGHTS and matrix.is_contiguous()
    )
    is_few = x.shape[-1] == columns and 0 < x.numel() <= FEW_ROWS * columns
    if not (is_suited and is_few and is_inference(x, matrix, bias)):
        return F.linear(x, matrix, bias)
    product = torch.bmm(matrix.view(strips, -1, columns), x.reshape(-1, columns).T.expand(strips, -1, -1))
    product = product.view(rows, -1).T.contiguous().view(*x.shape[:-1], rows)
    return product if bias is None else product.add_(bias)


def linear_reference(x: Tensor, weight: Weight, in_float32: bool = False) -> Tensor:
    if in_float32:
        with without_autocast(x):
            return F.linear(x.float(), weight.data.float(), None if weight.bias is None else weight.bias.float())
    if weight.scales is None:
        return _dense_linear(x, weight.data, weight.bias)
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
