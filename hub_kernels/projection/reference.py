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
MIN_WIDENED_ROWS, WIDENED_WEIGHTS = 16, 1 << 20  # from where widening pays, and how much fits a cache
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


@functools.cache
def _has_slow_halves() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def _widened_linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """With only AVX2, many 16-bit rows multiply up to seven times as fast in float32, which the sums use anyway."""
    if x.numel() < MIN_WIDENED_ROWS * matrix.shape[1] or not is_inference(x, matrix, bias):
        return F.linear(x, matrix, bias)
    wide, out, step = x.float(), x.new_empty(*x.shape[:-1], len(matrix)), max(1, WIDENED_WEIGHTS // matrix.shape[1])
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        out[..., rows] = F.linear(wide, matrix[rows].float(), None if bias is None else bias[rows].float())
    return out


def _dense_linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.compiler.is_compiling() and x.is_cpu and x.dtype == matrix.dtype:
        if x.dtype == torch.float32 and _has_slow_mkl():
            return _linear_by_strips(x, matrix, bias)
        if x.dtype in (torch.bfloat16, torch.float16) and _has_slow_halves():
            return _widened_linear(x, matrix, bias)
    return F.linear(x, matrix, bias)


def _linear_by_strips(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """On AMD CPUs, MKL multiplies a few float32 rows up to three times as fast by a batch of strips as by a matrix."""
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
        return _dense_linear(x, unpack(weight, x), weight.bias)
    product = PackedLinear.apply(x, weight)
    return product if weight.bias is None else product + weight.bias.to(product.dtype)


def add_scaled(residual: Tensor | None, branch: Tensor, scale: float) -> Tensor:
    """residual + scale * branch."""
    if residual is None:
        return branch if scale == 1 else branch * scale
    return torch.add(residual, branch, alpha=scale)
