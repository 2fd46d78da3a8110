from typing import Any

import torch
from torch import Tensor

from ..backend import use_triton
from ..dtypes import is_autocast, is_inference, product_dtype
from ..norm.op import rms_norm
from ..operands import Activation, ExpertWeights, Norm, Routing, SharedExpert
from ..projection.op import project_gated, project_onto
from ..projection.reference import add_scaled
from ..routing.op import route
from ..unpack.op import format_obstacle
from .reference import routed_experts_reference

MAX_CHOICE_WORK = 512  # experts times top-k. Up to here every program may as well choose, which saves a launch.


def _obstacle(x: Tensor, experts: ExpertWeights) -> str | None:
    for weight in (experts.gate_up, experts.down):
        if weight.scales is None and weight.data.dtype != x.dtype and not is_autocast(x):
            return "the experts and their input differ in dtype"
        if weight.data.device != x.device:
            return "the experts and their input are on different devices"
    return format_obstacle(experts.gate_up) or format_obstacle(experts.down)


def _has_kernel(x: Tensor, experts: ExpertWeights) -> bool:
    return use_triton("experts", x, declined=_obstacle(x, experts), backward=True)


def _can_fuse(x: Tensor, experts: ExpertWeights, *operands: object) -> bool:
    return is_inference(x, experts, *operands) and not experts.adapters


def _shared_output(x: Tensor, shared: SharedExpert, activation: Activation, norm: Norm | None) -> Tensor:
    return project_onto(None, project_gated(x, shared.gate, shared.up, activation, norm), shared.down)


def _fused_experts(
    x: Tensor,
    choice: Any,
    experts: ExpertWeights,
    shared: SharedExpert | None,
    norm: Norm | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    from .grouped_kernel import grouped_experts_triton
    from .pair_kernel import absorbs_shared, pair_experts_triton, suits_pairs

    by_pairs = suits_pairs(choice, experts)
    extra = None
    if shared is not None and not (by_pairs and absorbs_shared(choice, experts, shared)):
        extra = _shared_output(x, shared, experts.activation, norm)
    if by_pairs:
        return pair_experts_triton(x, choice, experts, shared, extra, norm, residual, scale)
    logit = None if shared is None else shared.logit
    return grouped_experts_triton(x, choice, experts, extra, logit, norm, residual, scale)


@torch.compiler.disable
def routed_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    shared: SharedExpert | None = None,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """residual + scale * (sum over k of weights[n, k] * expert[ids[n, k]](u) + shared(u)), where u = norm(x).

    `x` and `residual` are [N, D]; `ids` and `weights` are [N, K]. The kernels never wait for the host.
    """
    has_kernel = _has_kernel(x, experts)
    if has_kernel and _can_fuse(x, experts, weights, shared, norm, residual):
        from .choice import Choice

        return _fused_experts(x, Choice.given(ids, weights), experts, shared, norm, residual, scale)

    x = rms_norm(x, norm)
    extra = None
    # The shared expert goes first: a checkpoint's second run can then stop before the routed experts' last product.
    if shared is not None:
        extra = _shared_output(x, shared, experts.activation, None)
        extra = extra if shared.logit is None else torch.sigmoid(shared.logit) * extra
    if has_kernel:
        from .differentiable import differentiable_experts

        out = differentiable_experts(x.to(product_dtype(x)), ids, weights, experts)
    else:
        out = routed_experts_reference(x, ids, weights, experts)
    return add_scaled(residual, out if extra is None else out + extra, scale)


@torch.compiler.disable
def route_to_experts(
    x: Tensor,
    scores: tuple[Tensor, Routing, Tensor | None],
    experts: ExpertWeights,
    shared: SharedExpert | None,
    norm: Norm | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    """`routed_experts` with the ids and weights that `route(*scores)` gives."""
    (logits, routing, _), rest = scores, (experts, shared, norm, residual, scale)
    is_light = len(x) == 1 and logits.shape[1] * routing.top_k <= MAX_CHOICE_WORK and experts.has_contiguous_rows
    if is_light and _has_kernel(x, experts) and _can_fuse(x, *rest, logits) and use_triton("routing", logits):
        from .choice import Choice

        return _fused_experts(x, Choice.pending(*scores), *rest)
    return routed_experts(x, *route(*scores), *rest)
