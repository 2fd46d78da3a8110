"""The step between an expert's two products in training: the activation, times the pair's routing weight."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..activation.kernel import gated
from ..activation.slopes import gated_slopes
from ..launch import await_inputs, launch, tl, triton
from ..operands import Activation
from ..rounding import power_of_two

MAX_BLOCK = 1024


@triton.jit
def _weighted_activation(
    both: tl.tensor,
    weights: tl.tensor,
    inner: tl.tensor,
    both_gradient: tl.tensor,
    weight_gradient: tl.tensor,
    INNER: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Writes `inner`; or, given the two gradients to write, reads it as the result's gradient."""
    pair = tl.program_id(0).to(tl.int64)
    await_inputs(PDL)
    weight, total = tl.load(weights + pair), tl.zeros([BLOCK], tl.float32)
    for start in range(0, INNER, BLOCK):
        columns, doubled = start + tl.arange(0, BLOCK), 2 * start + tl.arange(0, 2 * BLOCK)
        inside, row = columns < INNER, pair * 2 * INNER
        if INTERLEAVED:
            gate, up = tl.split(tl.reshape(tl.load(both + row + doubled, doubled < 2 * INNER, 0.0), [BLOCK, 2]))
        else:
            gate, up = tl.load(both + row + columns, inside, 0.0), tl.load(both + row + INNER + columns, inside, 0.0)
        gate, up = gate.to(tl.float32), up.to(tl.float32)
        values = gated(gate, up, KIND, LIMIT, ALPHA)
        if both_gradient is None:
            tl.store(inner + pair * INNER + columns, weight * values, inside)
        else:
            gradient = tl.load(inner + pair * INNER + columns, inside, 0.0).to(tl.float32)
            total += gradient * values
            by_gate, by_up = gated_slopes(gate, up, KIND, LIMIT, ALPHA)
            by_gate, by_up = weight * gradient * by_gate, weight * gradient * by_up
            if INTERLEAVED:
                tl.store(both_gradient + row + doubled, tl.interleave(by_gate, by_up), doubled < 2 * INNER)
            else:
                tl.store(both_gradient + row + columns, by_gate, inside)
                tl.store(both_gradient + row + INNER + columns, by_up, inside)
    if both_gradient is not None:
        tl.store(weight_gradient + pair, tl.sum(total))


def _launch(both: Tensor, tensors: tuple[Tensor | None, ...], activation: Activation, interleaved: bool) -> None:
    width = both.shape[1] // 2
    block = min(power_of_two(width, 32), MAX_BLOCK)
    launch(_weighted_activation, (len(both),), both.device, both, *tensors, width, *activation, interleaved, block)


class WeightedActivation(torch.autograd.Function):
    """weights [P] * act(gate) * up, for contiguous `both` [P, 2I] and float32 weights."""

    @staticmethod
    def forward(ctx: Any, both: Tensor, weights: Tensor, activation: Activation, interleaved: bool) -> Tensor:
        inner = both.new_empty(len(both), both.shape[1] // 2)
        _launch(both, (weights, inner, None, None), activation, interleaved)
        ctx.save_for_backward(both, weights)
        ctx.options = activation, interleaved
        return inner

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        both, weights = ctx.saved_tensors
        gradients = torch.empty_like(both), torch.empty_like(weights)
        _launch(both, (weights, gradient.contiguous(), *gradients), *ctx.options)
        return *gradients, None, None
