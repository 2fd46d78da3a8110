"""CUDA graphs: whether a model can be captured, when a capture goes stale, and the capture itself."""

import functools
import gc
import operator
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from ...hub_kernels.backend import is_recording_choices, recorded_choices, requested_backend, triton_obstacle
from ...hub_kernels.dtypes import is_autocast
from ..layers.plain import is_intercepted

# `fleetlm`, or the package that Transformers made for a stand-alone folder.
OWN_PACKAGE = __name__.rsplit(".", 1)[0].removesuffix(".modeling.generation")
CAPTURABLE_PACKAGES = (f"{OWN_PACKAGE}.", "torch.nn.modules.", "peft.tuners.lora.layer", "peft.utils.other")
ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
# The references of these ops read device values on the host, which a graph cannot do.
SYNCHRONISING_OPS = ("attention", "attention_step", "delta_scan", "delta_step", "experts", "sampling")
IDLE_MEMORY_SHARE = 0.03  # of the device, for the buffers that one store keeps between calls

# PyTorch refuses random numbers on the GPU while any thread captures, so drawing them takes this too.
capture_lock = threading.Lock()


def text_modules(model: nn.Module) -> list[nn.Module]:
    """All modules but the vision parts, which are Transformers' own and are never captured."""
    modules = [model]
    for module in modules:
        for child in module._modules.values():
            if child is not None and not (child._modules and child.__module__.startswith("transformers.models.")):
                modules.append(child)
    return modules


def runs_other_code(module: nn.Module) -> bool:
    """Checkpointing leaves a hook that makes embeddings require a gradient; without gradients it does nothing."""
    if module._compiled_call_impl is not None:
        return True
    hooks = [getattr(hook, "__name__", None) for hook in module._forward_hooks.values()]
    if hooks and set(hooks) == {"make_inputs_require_grads"}:
        return bool(module._forward_pre_hooks) or "forward" in module.__dict__
    return is_intercepted(module) or not type(module).forward.__module__.startswith(CAPTURABLE_PACKAGES)


def device_obstacle(weight: torch.Tensor, trains: bool = False) -> str | None:
    if weight.is_meta:
        return "the model is offloaded"
    if reason := triton_obstacle(weight):
        return reason
    if not weight.is_cuda:
        return "the model is not on a CUDA device"
    return "autocast is on" if is_autocast(weight) and not trains else None


def capture_obstacle(model: Any, trains: bool = False) -> str | None:
    """Why replaying a graph would not do what calling the model does, or None."""
    weight = next(model.parameters())
    if reason := device_obstacle(weight, trains):
        return reason
    if getattr(model.config, "distributed_config", None) is not None:
        return "the model is spread over several processes"
    for module in text_modules(model):
        kind = type(module)
        if runs_other_code(module):
            return f"a {kind.__name__} is hooked, offloaded, compiled or not known to be safe in a graph"
        dropout = getattr(module, "p" if kind is nn.Dropout and not trains else "attention_dropout", None)
        if module.training and dropout:
            return "dropout is active in training mode"
        for parameter in module._parameters.values():
            if parameter is not None and (type(parameter) is not nn.Parameter or parameter.device != weight.device):
                return f"a {kind.__name__} is sharded, quantised or on another device"
    return None


def fingerprint(model: Any) -> list[Hashable]:
    """Changes whenever a graph, or the lack of obstacles, might be out of date. New values in place do not matter."""
    parts: list[Any] = [requested_backend(), model.config._experts_implementation]
    parts.append(model.config.get_text_config().num_hidden_layers)
    parts += len(torch_modules._global_forward_hooks), len(torch_modules._global_forward_pre_hooks)
    trains = model.training
    for module in text_modules(model):
        state = module.__dict__
        hooks = len(state["_forward_hooks"]) + len(state["_forward_pre_hooks"])
        parts += type(module), hooks, "forward" in state, state["training"], state.get("_compiled_call_impl") is None
        if "rotary" in state:
            parts.append(state["rotary"])
        if trains or state["training"]:
            parts += id(module), len(state["_backward_hooks"]), len(state["_backward_pre_hooks"])
            parts += state.get("p"), state.get("attention_dropout")
        for weight in state["_parameters"].values():
            if type(weight) is nn.Parameter:
                parts += weight.data_ptr(), weight.shape, weight.dtype
                if trains:
                    parts += id(weight), weight.requires_grad
        if "merged_adapters" in state or "_disable_adapters" in state:
            parts += (repr(getattr(module, name, None)) for name in ADAPTER_STATE)
    return parts


class WeightMemory:
    """Watches the memory that holds a model's weights now, without keeping it alive."""

    def __init__(self, model: nn.Module) -> None:
        weights = (weight for module in text_modules(model) for weight in module.parameters(recurse=False))
        self._storages = [weakref.ref(weight.untyped_storage()) for weight in weights]
        self._addresses = self._present_addresses()

    def _present_addresses(self) -> list[int | None]:
        return [None if storage is None else storage.data_ptr() for storage in map(operator.call, self._storages)]

    def is_there(self) -> bool:
        return self._present_addresses() == self._addresses


def waits_for_host(choices: dict[str, str]) -> str | None:
    """The op, if any, whose recorded choice rules out a graph."""
    return next((op for op in SYNCHRONISING_OPS if choices.get(op, "triton") != "triton"), None)


@functools.cache
def _capture_stream(device: torch.device, replay_stream: int) -> torch.cuda.Stream:
    """Shared by all models, because cuBLAS keeps a workspace for each stream that it has ever seen."""
    return torch.cuda.Stream(device)


class GraphRecorder:
    """Captures graphs that share one memory pool, so they must all be replayed on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = _capture_stream(device, torch.cuda.current_stream(device).cuda_stream)
        self.memory_budget = IDLE_MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
        self._first: torch.cuda.CUDAGraph | None = None  # Keeps the pool open while other graphs come and go.

    def capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
        """Records `work` without running it. It must have run before, so that its kernels are compiled.

        Gives None for want of memory: a capture cannot use what PyTorch has cached, so `work` itself may still fit.
        """
        graph = torch.cuda.CUDAGraph()
        with capture_lock, torch.cuda.device(self.device):
            torch.cuda.current_blas_handle()  # A thread cannot make its first one during a capture.
            was_collecting = gc.isenabled()
            gc.disable()  # Freeing another graph in the middle would invalidate the capture.
            # All graphs may share one random state, which `capture_begin` overwrites: no replay may overlap that.
            replay_stream = torch.cuda.current_stream()
            self.stream.wait_stream(replay_stream)
            try:
                with torch.cuda.stream(self.stream):
                    pool = self._first.pool() if self._first else None
                    with torch.inference_mode(False), torch.no_grad():  # It makes tensors that later captures write.
                        graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        work()
                    finally:
                        graph.capture_end()
            except torch.OutOfMemoryError:
                return None
            finally:
                if was_collecting:
                    gc.enable()
                replay_stream.wait_stream(self.stream)
            self._first = self._first or graph
        return graph


class Replayable:
    """Work that is done as it is the first time, and from a graph after that: one call is not worth a capture."""

    def __init__(self) -> None:
        self.graph: torch.cuda.CUDAGraph | None = None
        self.is_capturable: bool | None = None  # known after the first run

    def run(self, work: Callable[[], None], recorder: GraphRecorder) -> None:
        if self.is_capturable and self.graph is None:
            self.graph = recorder.capture(work)
            self.is_capturable = self.graph is not None
        if self.graph is not None:
            self.graph.replay()
            return
        with recorded_choices() as choices:
            work()
        if self.is_capturable is None:
            self.is_capturable = waits_for_host(choices) is None


class GraphStore:
    """Holds a model's graphs and forgets them when the model changes. It does not refer to the model."""

    trains = False  # Whether its graphs take account of dropout and autocast.

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.clear()

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()  # A copied or pickled model starts without graphs.

    def clear(self) -> None:
        with self.lock:
            self.entries: dict[Hashable, Any] = {}  # least recently used first
            self.recorders: dict[int, GraphRecorder] = {}
            self._fingerprint: list[Hashable] = []
            self._obstacle: str | None = None
            self._memory: WeightMemory | None = None

    def recorder_for(self, model: nn.Module, may_be_stale: bool = False) -> GraphRecorder | None:
        """The recorder for the current stream, or None if this call cannot use graphs.

        With `may_be_stale` the answer is quick, and says only that its graphs read no freed memory.
        """
        weight = next(model.parameters(), None)  # A replica under `DataParallel` has none.
        if weight is None or device_obstacle(weight, self.trains):
            return None
        if is_recording_choices() or torch.cuda.is_current_stream_capturing():
            return None
        stream = torch.cuda.current_stream(weight.device).cuda_stream
        with self.lock:
            if may_be_stale and stream in self.recorders and self._memory and self._memory.is_there():
                return self.recorders[stream]
            if (current := fingerprint(model)) != self._fingerprint:
                self.clear()
                self._fingerprint, self._obstacle = current, capture_obstacle(model, self.trains)
            if self._obstacle is not None:
                return None
            if may_be_stale:
                self._memory = WeightMemory(model)
            if stream not in self.recorders:
                self.recorders[stream] = GraphRecorder(weight.device)
            return self.recorders[stream]

    def keep(self, key: Hashable, entry: Any, most_entries: int, budget: float) -> None:
        """Stores an entry that has `nbytes`, and drops the oldest ones past the limits."""
        with self.lock:
            self.entries.pop(key, None)
            if entry.nbytes <= budget:
                self.entries[key] = entry
            while len(self.entries) > most_entries or sum(kept.nbytes for kept in self.entries.values()) > budget:
                del self.entries[next(iter(self.entries))]
