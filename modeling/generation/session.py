"""The buffers and graphs of one running generation, and the pool that keeps them for the next."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ...hub_kernels.backend import recorded_choices
from ...hub_kernels.sampling.state import OUTBOX_SLOTS, DecodeState
from ..layers.ledger import MAX_STEP_TOKENS, Ledger
from .capture import GraphRecorder, GraphStore, waits_for_host
from .rehearsal import rehearse

MAX_IDLE_SESSIONS = 8
MAX_GRAPHS = 16  # per session: one for each combination of sampling stages and draft width


def new_decode_state(rows: int, vocabulary: int, device: torch.device) -> DecodeState:
    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    outbox_shape = (OUTBOX_SLOTS, rows, 1 + MAX_STEP_TOKENS)
    return DecodeState(
        numbers=zeros(5, dtype=torch.float32),
        integers=zeros(4, dtype=torch.int64),
        is_stop=zeros(vocabulary, dtype=torch.bool),
        is_seen=zeros(rows, vocabulary, dtype=torch.bool),
        tokens=zeros(rows, MAX_STEP_TOKENS, dtype=torch.int64),
        produced=zeros(rows),
        is_finished=zeros(rows, dtype=torch.bool),
        accepted=zeros(rows),
        rounds=zeros(rows),
        outbox=torch.zeros(outbox_shape, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"),
    )


class Session:
    """Owns everything that a graph points to, apart from the weights."""

    def __init__(self, key: Hashable, cache: Cache, rows: int, recorder: GraphRecorder | None) -> None:
        self.key, self.cache, self.rows, self.recorder = key, cache, rows, recorder
        self.ledger: Ledger = cache.layers[0].ledger
        self.drafter: Any = None
        self.graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        self.lacks_graph_memory = False  # during this request
        self._addresses: list[int] = []
        self.state: DecodeState
        self.logits: Tensor

    def allocate(self, vocabulary: int, device: torch.device) -> None:
        if not hasattr(self, "state"):
            self.state = new_decode_state(self.rows, vocabulary, device)
            self.logits = torch.zeros(self.rows, vocabulary, dtype=torch.float32, device=device)

    def caches(self) -> list[Cache]:
        return [self.cache, *([] if self.drafter is None else self.drafter.caches())]

    def buffers(self) -> list[Tensor]:
        """Those that may be replaced between requests."""
        found = [] if self.drafter is None else list(self.drafter.buffers())
        for cache in self.caches():
            found += [cache.layers[0].ledger.counters]
            found += [buffer for layer in cache.layers for buffer in layer.buffers().values()]
        return [buffer for buffer in found if buffer is not None]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in [self.logits, *self.buffers()])

    def _buffer_addresses(self) -> list[int]:
        return [number for buffer in self.buffers() for number in (buffer.data_ptr(), buffer.numel())]

    def drop_stale_graphs(self) -> None:
        if self.graphs and self._buffer_addresses() != self._addresses:
            self.graphs.clear()

    def reserve(self, tokens: int) -> None:
        if tokens > self.ledger.capacity:
            self.graphs.clear()
            self.ledger.reserve(tokens)
            for cache in self.caches():
                cache.layers[0].ledger.reserve(self.ledger.capacity)

    def run(self, variant: Hashable, work: Callable[[], None]) -> None:
        """Does `work`: from its graph if there is one, else directly, and then captures it for the next time."""
        if graph := self.graphs.get(variant):
            graph.replay()
            return
        if self.recorder is None or variant in self.graphs or self.lacks_graph_memory:
            work()
            return
        with recorded_choices() as choices:
            work()
        self.drop_stale_graphs()
        if len(self.graphs) >= MAX_GRAPHS:
            self.graphs.clear()
        if waits_for_host(choices):
            self.graphs[variant] = None
        elif graph := self.recorder.capture(work):
            self.graphs[variant] = graph
        else:
            self.lacks_graph_memory = True
        self._addresses = self._buffer_addresses()


class SessionPool(GraphStore):
    """A model's idle sessions. A running request holds its session alone, so threads share nothing."""

    def clear(self) -> None:
        super().clear()
        self.is_rehearsed = False

    def take(self, model: Any, rows: int, kind: Hashable) -> Session:
        """Sessions serve requests of the same `rows` and `kind`."""
        recorder = self.recorder_for(model)
        key = (recorder, rows, kind, torch.is_inference_mode_enabled())
        with self.lock:
            if recorder is not None and not self.is_rehearsed:
                rehearse(model.text_stack, rows, recorder.device)
                self.is_rehearsed = True
            return self.entries.pop(key, None) or Session(key, model.text_stack.prepare_cache(), rows, recorder)

    def will_keep(self, session: Session) -> bool:
        """Capturing again costs little beside a job whose cache is past the budget."""
        with self.lock:
            recorder = session.recorder
            if recorder is None or recorder not in self.recorders.values():
                return False
        return session.nbytes <= recorder.memory_budget

    def give_back(self, session: Session) -> None:
        session.lacks_graph_memory = False
        with self.lock:
            if session.recorder is not None and self.will_keep(session):
                self.keep(session.key, session, MAX_IDLE_SESSIONS, session.recorder.memory_budget)
