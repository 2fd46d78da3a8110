"""Sorts the (token, expert) pairs by expert and multiplies each group by its matrix."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activation.reference import activate_joined
from ..backend import needs_gradient
from ..dequantize import dequantize
from ..dtypes import product_dtype
from ..operands import ExpertWeights, LowRank, Weight

MAX_GROUPS = 512  # `grouped_mm` refuses 1,024 groups or more on a GPU.
FEW_ROWS = 64  # On a CPU `grouped_mm` visits every expert, which costs more than a product for each of these.
UNPACKED_VALUES = 1 << 26  # Packed experts are expanded this many weights at a time.


def _grouped_product(x: Tensor, matrices: Tensor, counts: list[int]) -> Tensor:
    """Multiplies the next `counts[e]` rows of `x` by `matrices[e]` [in, out], for each e."""
    is_aligned = all(size * x.element_size() % 16 == 0 for size in matrices.shape[1:]) and matrices.data_ptr() % 16 == 0
    if not is_aligned or x.dtype == torch.float64 or (x.is_cpu and len(x) <= FEW_ROWS):
        used = [expert for expert, count in enumerate(counts) if count] or [0]
        # The backward pass of each view would fill a whole stack with zeros.
        stack = matrices.unbind() if needs_gradient(matrices) else matrices
        groups = x.split([counts[expert] for expert in used])
        return torch.cat([rows @ stack[expert] for rows, expert in zip(groups, used, strict=True)])
    products = []
    start = 0
    for index, part in enumerate(matrices.split(MAX_GROUPS) if len(matrices) > MAX_GROUPS else [matrices]):
        ends = torch.tensor(counts[index * MAX_GROUPS : (index + 1) * MAX_GROUPS]).cumsum(0, dtype=torch.int32)
        if size := int(ends[-1]):
            products.append(F.grouped_mm(x[start : start + size].contiguous(), part, offs=ends.to(x.device)))
            start += size
    return torch.cat(products)


def _unpacked_groups(x: Tensor, weight: Weight, counts: list[int]) -> Iterator[tuple[Tensor, Tensor, list[int]]]:
    """Yields (rows of x, matrices [experts, out, in], counts) for a few of the used experts at a time."""
    assert weight.scales is not None
    used = [expert for expert, count in enumerate(counts) if count]
    batch = max(1, UNPACKED_VALUES // (weight.rows * weight.columns))
    for start in range(0, len(used), batch):
        experts = used[start : start + batch]
        sizes = [counts[expert] for expert in experts]
        rows, x = x[: sum(sizes)], x[sum(sizes) :]
        part = weight._replace(data=weight.data[experts], scales=weight.scales[experts])
        yield rows, dequantize(part, x.dtype), sizes


class PackedGroupedProduct(torch.autograd.Function):
    """For frozen packed experts, which the backward pass unpacks again rather than keeps."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Weight, counts: list[int]) -> Tensor:
        ctx.weight, ctx.counts = weight, counts
        groups = _unpacked_groups(x, weight, counts)
        return torch.cat([_grouped_product(rows, matrices.mT, sizes) for rows, matrices, sizes in groups])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        groups = _unpacked_groups(gradient, ctx.weight, ctx.counts)
        return torch.cat([_grouped_product(*group) for group in groups]), None, None


def _low_rank_product(x: Tensor, update: LowRank, counts: list[int]) -> Tensor:
    spare = -update.a.shape[1] % 8  # A rank padded with zeros keeps the operands aligned.
    a, b = F.pad(update.a.to(x.dtype), (0, 0, 0, spare)), F.pad(update.b.to(x.dtype), (0, spare))
    return _grouped_product(_grouped_product(x, a.mT, counts) * update.scale, b.mT, counts)


def grouped_linear(x: Tensor, weight: Weight, updates: list[LowRank], experts: Tensor, counts: list[int]) -> Tensor:
    """Row n of `x` through expert `experts[n]`, which are sorted and occur `counts` times each."""
    if weight.scales is None:
        product = _grouped_product(x, weight.data.to(x.dtype).mT, counts)
    else:
        product = PackedGroupedProduct.apply(x, weight, counts)
    for update in updates:
        product = product + _low_rank_product(x, update, counts)
    return product if weight.bias is None else product + weight.bias[experts].to(x.dtype)


def routed_experts_reference(x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    x = x.to(product_dtype(x))
    sorted_ids, order = ids.flatten().sort(stable=True)
    counts = torch.bincount(sorted_ids, minlength=len(experts.down.data)).tolist()
    first, second = [pair.gate_up for pair in experts.adapters], [pair.down for pair in experts.adapters]
    both = grouped_linear(x[order // ids.shape[1]], experts.gate_up, first, sorted_ids, counts)
    inner = activate_joined(both, experts.activation, experts.interleaved)
    results = grouped_linear(inner, experts.down, second, sorted_ids, counts)
    by_token = results[order.argsort()].unflatten(0, ids.shape)  # [N, K, D]
    return (by_token * weights[..., None]).sum(1).to(x.dtype)
