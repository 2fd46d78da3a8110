from torch import Tensor

from ..backend import needs_gradient, use_triton
from ..operands import Routing
from .reference import route_reference


def route(logits: Tensor, routing: Routing, choice_bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The chosen experts' ids (int64 [N, K]) and float32 weights [N, K], for `logits` [N, E].

    `choice_bias` [E] moves the choice of a sigmoid router, but not the weights.
    """
    if not needs_gradient(logits) and use_triton("routing", logits):
        from .kernel import route_triton

        return route_triton(logits, routing, choice_bias)
    return route_reference(logits, routing, choice_bias)
