"""Routers, stacked experts, and the mixture that joins them with an optional shared expert."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from ...hub_kernels.experts.op import route_to_experts, routed_experts
from ...hub_kernels.hub.experts import hub_experts
from ...hub_kernels.norm.op import rms_norm
from ...hub_kernels.operands import Activation, ExpertWeights, Routing, SharedExpert, Weight
from ...hub_kernels.projection.reference import add_scaled
from ...hub_kernels.routing.op import route
from ..placement.partial_experts import (
    Adapters,
    experts_at_once,
    fetch_chosen,
    run_local_experts,
    run_offloaded_experts,
)
from .fp8 import Fp8Holder, scale_grid
from .linear import UNFUSED, Branch, Fused, Projection, apply_linears, weights_of
from .mlp import GatedMLP
from .plain import is_only_offloaded, is_plain
from .tokens import Tokens


class Router(Projection):
    """Gives the logits of the experts. Sigmoid routers compute them in float32."""

    def __init__(self, hidden_size: int, experts: int, routing: Routing, bias: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, hidden_size))
        self.bias = nn.Parameter(torch.empty(experts)) if bias else None
        self.routing = routing
        self.in_float32 = routing.sigmoid


class StackedExperts(Fp8Holder):
    """All experts of a layer as stacked parameters. Subclasses say how they are stored."""

    matrices = ("gate_up_proj", "down_proj")
    has_split_scales = False  # In FP8, whether the up rows start a block of their own, as when stored one by one.
    kernel_layer_name = "Experts"  # in a `kernel_config`
    implementation = "auto"  # the model's `experts_implementation`
    _is_expert_parallel = False  # Transformers sets this, and `num_experts` to this process's share.

    @functools.cached_property
    def num_experts(self) -> int:
        return len(next(self.parameters()))

    def operand(self) -> ExpertWeights:
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if is_only_offloaded(self):
            return run_offloaded_experts(self, *args, **kwargs)
        return super().__call__(*args, **kwargs)

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Adapters = ()
    ) -> Tensor:
        """The weighted sum of the chosen experts [N, K] on tokens [N, D], under Transformers' argument names."""
        if self._is_expert_parallel:
            return run_local_experts(self.forward_at_hand, self.num_experts, hidden_states, top_k_index, top_k_weights)
        return self.forward_at_hand(hidden_states, top_k_index, top_k_weights, adapters)

    def forward_at_hand(self, x: Tensor, ids: Tensor, weights: Tensor, adapters: Adapters = ()) -> Tensor:
        if self.implementation == "auto" or adapters:
            return routed_experts(x, ids, weights, self.operand()._replace(adapters=adapters))
        return hub_experts(self.implementation, x, ids, weights, self.operand())


class Experts(StackedExperts):
    def __init__(self, experts: int, hidden_size: int, inner_size: int, activation: Activation) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * inner_size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden_size, inner_size))
        self.activation = activation

    def operand(self) -> ExpertWeights:
        return ExpertWeights(self.stored_weight("gate_up_proj"), self.stored_weight("down_proj"), self.activation)

    @property
    def has_partial_halves(self) -> bool:
        """Whether the gate rows end inside an FP8 block."""
        return self.fp8_block is not None and self.gate_up_proj.shape[1] // 2 % self.fp8_block[0] != 0

    def scale_shape(self, name: str, block: tuple[int, int]) -> tuple[int, ...]:
        if name == "down_proj" or not self.has_split_scales:
            return super().scale_shape(name, block)
        count, rows, columns = self.gate_up_proj.shape
        down, across = scale_grid((rows // 2, columns), block)
        return count, 2 * down, across

    def stored_weight(self, name: str, bias: Tensor | None = None) -> Weight:
        weight = super().stored_weight(name, bias)
        if not self.has_split_scales or name == "down_proj" or not self.has_partial_halves:
            return weight
        # The ops take one even grid, so the scales are repeated over lower blocks that fit both halves.
        assert weight.scales is not None and weight.block is not None
        inner, (rows, columns) = weight.rows // 2, weight.block
        lower = math.gcd(inner, rows)
        halves = weight.scales.unflatten(1, (2, -1)).repeat_interleave(rows // lower, dim=2)[:, :, : inner // lower]
        return weight._replace(scales=halves.flatten(1, 2), block=(lower, columns))


def fusable_operand(experts: StackedExperts, x: Tensor) -> ExpertWeights | None:
    """The weights, if the op may read them instead of calling the module."""
    if not is_plain(experts, StackedExperts) or experts.implementation != "auto":
        return None
    operand = experts.operand()
    return operand if operand.down.data.device == x.device else None


class Mixture(Branch):
    """A feed-forward branch made of experts. Families name its parts and pass them to `mix`."""

    def mix(
        self,
        x: Tensor,
        tokens: Tokens,
        fused: Fused,
        router: Router,
        experts: StackedExperts,
        shared: GatedMLP | None = None,
        shared_gate: nn.Module | None = None,
        choice_bias: Tensor | None = None,
    ) -> Tensor:
        """Sum of the chosen experts by their routing weights + sigmoid(shared_gate x) * shared(x)."""
        shape = x.shape
        x, fused = fused.for_several_readers(x.flatten(0, -2))
        residual = None if fused.residual is None else fused.residual.flatten(0, -2)
        logits, *gate = apply_linears(x, [router] if shared_gate is None else [router, shared_gate], fused.norm)
        if tokens.router_logits is not None:
            tokens.router_logits.append(logits)
        scores = logits, getattr(router, "base_layer", router).routing, choice_bias

        operand = in_place = fusable_operand(experts, x)
        if in_place is None:
            ids, weights = route(*scores)
            if is_only_offloaded(experts) and ids.numel() <= experts_at_once(experts):
                experts, ids = fetch_chosen(experts, ids)
                operand = fusable_operand(experts, x)
        shared_operand = None
        if operand is not None and shared is not None and is_plain(shared, GatedMLP):
            if matrices := weights_of([shared.gate_proj, shared.up_proj, shared.down_proj], x):
                shared_operand = SharedExpert(matrices[0], matrices[1], matrices[2], gate[0] if gate else None)
        if shared is not None and shared_operand is None:
            extra = shared(rms_norm(x, fused.norm))
            residual = add_scaled(residual, torch.sigmoid(gate[0]) * extra if gate else extra, fused.scale)

        if in_place is not None:
            out = route_to_experts(x, scores, in_place, shared_operand, fused.norm, residual, fused.scale)
        elif operand is not None:
            out = routed_experts(x, ids, weights, operand, shared_operand, fused.norm, residual, fused.scale)
        else:
            out = add_scaled(residual, experts(rms_norm(x, fused.norm), ids, weights).to(x.device), fused.scale)
        return out.view(shape)


class RoutedMLP(Mixture):
    """The usual naming: a router called `gate`, and `experts`."""

    def __init__(self, hidden_size: int, inner_size: int, experts: int, routing: Routing, activation: Activation):
        super().__init__()
        self.gate = Router(hidden_size, experts, routing)
        self.experts = Experts(experts, hidden_size, inner_size, activation)

    def forward(self, x: Tensor, tokens: Tokens, fused: Fused = UNFUSED) -> Tensor:
        return self.mix(x, tokens, fused, self.gate, self.experts)
