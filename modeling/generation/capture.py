"""CUDA graphs: whether a model's step can be captured, when a capture goes stale, and the capture itself."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import nn

from ...hub_kernels.backend import requested_backend, triton_obstacle
from ..layers.plain import is_intercepted

# `fleetlm`, or the package that Transformers made for a stand-alone folder.
OWN_PACKAGE = __name__.rsplit(".", 1)[0].removesuffix(".modeling.generation")
CAPTURABLE_PACKAGES = (f"{OWN_PACKAGE}.", "torch.nn.modules.", "peft.tuners.lora.layer", "peft.utils.other")
ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")

_capture_lock = threading.Lock()


def step_modules(module: nn.Module, name: str = "model") -> Iterator[tuple[str, nn.Module]]:
    """All modules but the vision parts, which are Transformers' own and take no part in a step."""
    yield name, module
    for child_name, child in module._modules.items():
        if child is not None and not type(child).__module__.startswith("transformers.models."):
            yield from step_modules(child, child_name)


def _runs_other_code(module: nn.Module) -> bool:
    """Checkpointing leaves a hook that makes embeddings require a gradient; in a step it does nothing."""
    hooks = [getattr(hook, "__name__", None) for hook in module._forward_hooks.values()]
    if hooks and set(hooks) == {"make_inputs_require_grads"}:
        return bool(module._forward_pre_hooks) or "forward" in module.__dict__
    return is_intercepted(module)


def capture_obstacle(model: nn.Module) -> str | None:
    """Why replaying a graph would not do what calling the model does, or None."""
    weight = model.get_input_embeddings().weight  # type: ignore[operator]
    if reason := triton_obstacle(weight):
        return reason
    if not weight.is_cuda:
        return "the model is not on a CUDA device"
    if torch.is_autocast_enabled("cuda"):
        return "autocast is on"
    for name, module in step_modules(model):
        kind = type(module)
        if _runs_other_code(module) or not kind.forward.__module__.startswith(CAPTURABLE_PACKAGES):
            return f"`{name}` ({kind.__name__}) is hooked, offloaded or not known to be safe in a graph"
        if module.training and (getattr(module, "attention_dropout", 0) or (kind is nn.Dropout and module.p)):
            return "dropout is active in training mode"
        for parameter in module._parameters.values():
            if parameter is not None and (type(parameter) is not nn.Parameter or parameter.device != weight.device):
                return f"`{name}` is sharded, quantised or on another device"
    return None


def fingerprint(model: nn.Module) -> Hashable:
    """Changes whenever a captured step might no longer match the model. New values in place do not matter."""
    parts: list[Hashable] = [requested_backend()]
    for _, module in step_modules(model):
        parts.append(type(module))
        for weight in module._parameters.values():
            if weight is not None:
                parts += weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
        if "merged_adapters" in module.__dict__ or "_disable_adapters" in module.__dict__:
            parts += (repr(getattr(module, name, None)) for name in ADAPTER_STATE)
    return tuple(parts)


class GraphRecorder:
    """Captures graphs that share one memory pool, so they must all be replayed on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # Keeps the pool open while other graphs come and go.

    def capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Records `work` without running it. It must have run before, so that its kernels are compiled."""
        graph = torch.cuda.CUDAGraph()
        with _capture_lock, torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            was_collecting = gc.isenabled()
            gc.disable()  # Freeing another graph in the middle would invalidate the capture.
            try:
                graph.capture_begin(self._first.pool() if self._first else None, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
            finally:
                if was_collecting:
                    gc.enable()
            self._first = self._first or graph
        return graph
