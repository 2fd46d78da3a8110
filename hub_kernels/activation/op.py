from torch import Tensor

from ..backend import use_triton
from ..operands import Activation
from .reference import activate_reference


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """act(gate) * up, for two tensors of one shape."""
    if use_triton("activation", gate, up):
        from .kernel import activate_triton

        return activate_triton(gate, up, activation)
    return activate_reference(gate, up, activation)
