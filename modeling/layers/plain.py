"""The one place that decides whether a module's weights may be used directly, instead of calling it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from accelerate.hooks import AlignDevicesHook
from accelerate.utils import align_module_device, has_offloaded_params
from torch import nn
from torch.nn.modules import module as torch_modules


def is_intercepted(module: nn.Module, may_be_offloaded: bool = False) -> bool:
    """Whether calling the module does more than its class's `forward`, other than moving its input."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        return True
    if "forward" not in module.__dict__:
        return False
    hook: Any = module.__dict__.get("_hf_hook")
    return type(hook) is not AlignDevicesHook or hook.io_same_device or (hook.offload and not may_be_offloaded)


def is_plain(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the module computes what `kind` does: it is not wrapped, hooked, offloaded, quantised or sharded."""
    if type(module).forward is not kind.forward or is_intercepted(module) or "parametrizations" in module._modules:
        return False
    return all(parameter is None or type(parameter) is nn.Parameter for parameter in module._parameters.values())


def is_only_offloaded(module: nn.Module) -> bool:
    """Whether the module would be plain if its weights were on the device."""
    if not has_offloaded_params(module) or is_intercepted(module, may_be_offloaded=True):
        return False
    return not module._modules and getattr(module._old_forward, "__func__", None) is type(module).forward


def check_unpackable(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        is_placed = hasattr(module, "_hf_hook")
        if any(type(p) is not nn.Parameter or (p.is_meta and is_placed) for p in module.parameters()):
            raise ValueError(
                "Offloaded or sharded weights cannot be unpacked. Unpack the whole model, save it, and place that."
            )


@contextlib.contextmanager
def weights_at_hand(*modules: nn.Module) -> Iterator[None]:
    """Brings back the offloaded weights of modules that only hold parameters and are never called."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if "_hf_hook" in module.__dict__:
                stack.enter_context(align_module_device(module))
        yield
