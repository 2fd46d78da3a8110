import copy
from collections.abc import Callable
from typing import Any

from torch import nn


def twin_of(module: nn.Module, weight_for: Callable[[nn.Parameter], nn.Parameter]) -> Any:
    """A copy that keeps the module's present settings, such as its active adapters, and has other parameters.

    It has no hook of accelerate's, so its input must be where its weights are.
    """
    twin = copy.copy(module)
    state = vars(twin)
    state.update({name: value.copy() for name, value in state.items() if isinstance(value, dict | list)})
    if state.pop("_hf_hook", None):
        del twin.forward
    twin._parameters = {name: None if old is None else weight_for(old) for name, old in module._parameters.items()}
    twin._modules = {name: None if old is None else twin_of(old, weight_for) for name, old in module._modules.items()}
    return twin
