"""Experts with gradients or adapters, made of grouped products that never wait for the host."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..operands import ExpertWeights, LowRank, Weight
from .grouped_kernel import grouped_product
from .grouping import Groups, group_pairs
from .inner_kernel import WeightedActivation
from .outer_kernel import outer_product
from .transposed_kernel import transposed_product

THIN = 128  # an adapter's rank, at most


def _sum_to(rows: int, by_pair: Tensor) -> Tensor:
    """Adds up each token's pairs, unless `rows` is their own number."""
    if len(by_pair) == rows:
        return by_pair
    return by_pair.view(rows, -1, by_pair.shape[1]).sum(1, dtype=by_pair.dtype)  # Autocast would choose float32.


def _in_dtype(weight: Weight, dtype: torch.dtype) -> Weight:
    """Under autocast a float32 matrix is cast first, unless it is so thin that the kernel may as well read it."""
    is_kept = weight.scales is not None or min(weight.rows, weight.columns) <= THIN
    return weight if is_kept else weight._replace(data=weight.data.to(dtype))


class GroupedLinear(torch.autograd.Function):
    """Each pair through its expert. The input and the output each have a row per token, or per pair.

    `data` and `bias` are the weight's own, which autograd sees only as arguments.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, data: Tensor, bias: Tensor | None, weight: Weight, groups: Groups, rows: int
    ) -> Tensor:
        ctx.weight, ctx.groups, ctx.input_rows = weight, groups, len(x)
        if ctx.needs_input_grad[1]:  # A frozen product saves nothing, so a checkpoint need not repeat the last one.
            ctx.save_for_backward(x, data)
        return _sum_to(rows, grouped_product(x, groups, _in_dtype(weight, x.dtype)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, groups, experts = ctx.weight, ctx.groups, len(ctx.weight.data)
        x_gradient = data_gradient = bias_gradient = None
        if ctx.needs_input_grad[1]:
            x, data = ctx.saved_tensors
            if data.stride(-1) == 1:
                data_gradient = outer_product(gradient, x, groups, experts, data.dtype)
            else:
                data_gradient = outer_product(x, gradient, groups, experts, data.dtype).mT
        if ctx.needs_input_grad[2]:
            ones = gradient.new_ones(len(gradient), 1)
            bias_gradient = outer_product(gradient, ones, groups, experts, weight.bias.dtype)[..., 0]
        if ctx.needs_input_grad[0]:
            by_pair = transposed_product(gradient, groups, _in_dtype(weight, gradient.dtype))
            x_gradient = _sum_to(ctx.input_rows, by_pair)
        return x_gradient, data_gradient, bias_gradient, None, None, None


def _linear(x: Tensor, weight: Weight, groups: Groups, rows: int) -> Tensor:
    return GroupedLinear.apply(x, weight.data, weight.bias, weight, groups, rows)


def _adapted_linear(x: Tensor, weight: Weight, updates: list[LowRank], groups: Groups, rows: int) -> Tensor:
    terms = []
    for a, b, scale in updates:
        terms.append(_linear(_linear(x, Weight(a), groups, groups.pair_count) * scale, Weight(b), groups, rows))
    return sum(terms, _linear(x, weight, groups, rows))


def differentiable_experts(x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    """The routing weights are applied before `down`, so that their gradient needs none of its results."""
    down, tokens = experts.down, len(x)
    groups = group_pairs(ids, len(down.data))
    first, second = [pair.gate_up for pair in experts.adapters], [pair.down for pair in experts.adapters]
    both = _adapted_linear(x, experts.gate_up, first, groups, groups.pair_count)
    inner = WeightedActivation.apply(both, weights.flatten().float(), experts.activation, experts.interleaved)
    bias = None
    if down.bias is not None:
        shares = weights.new_zeros(tokens, len(down.bias)).scatter_add(1, ids, weights)
        bias = shares.to(x.dtype) @ down.bias.to(x.dtype)
    out = _adapted_linear(inner, down._replace(bias=None), second, groups, tokens)
    return out if bias is None else out + bias
