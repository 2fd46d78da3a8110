from torch import Tensor

from ..backend import needs_gradient, use_triton
from ..operands import Activation
from .reference import activate_reference


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """act(gate) * up, for two tensors of one shape."""
    if use_triton("activation", gate, up, backward=True):
        from .backward import DifferentiableActivation
        from .kernel import activate_triton

        run = DifferentiableActivation.apply if needs_gradient(gate, up) else activate_triton
        return run(gate, up, activation)
    return activate_reference(gate, up, activation)
