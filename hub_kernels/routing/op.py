from collections.abc import Sequence

from torch import Tensor

from ..backend import needs_gradient, use_triton
from ..operands import Routing
from .reference import route_reference


def route(
    logits: Tensor, routing: Routing, choice_bias: Tensor | None = None, upcoming: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor]:
    """The chosen experts' ids (int64 [N, K]) and float32 weights [N, K], for `logits` [N, E].

    `choice_bias` [E] moves the choice of a sigmoid router, but not the weights. `upcoming` only affects speed: it
    names matrices on the same device that will be read soon.
    """
    if not needs_gradient(logits) and use_triton("routing", logits):
        from .kernel import route_triton

        return route_triton(logits, routing, choice_bias, upcoming)
    return route_reference(logits, routing, choice_bias)
