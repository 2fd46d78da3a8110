"""Tokens for a graph: laid end to end, filled up to one of a few sizes, and described by tensors that never move.

Those tensors are the only description of the batch, so one graph serves every layout of that size.
"""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...hub_kernels.attention.ranges import KeyRanges
from ...hub_kernels.delta.inputs import Chunks, chunk_size, chunk_tables
from ...hub_kernels.rounding import ceil_div, power_of_two
from ...hub_kernels.upload import upload
from .sequences import Sequences
from .tokens import Tokens

MIN_TOKENS, MAX_TOKENS = 64, 8192
# Tokens times a layer's weights per token. Past this, a layer keeps an H100 busy for longer than its launches take.
H100_LAYER_WORK = 4e11
H100_PROCESSORS = 132
MAX_RECURRENT_SEQUENCES = 8  # A graph holds a state for each, in every layer.
ALIGNMENT = 4  # indices; kernels are compiled for pointers to multiples of 16 bytes


def size_class(tokens: int) -> int:
    """Four sizes for each doubling."""
    step = max(MIN_TOKENS // 2, 1 << max((tokens - 1).bit_length() - 3, 0))
    return max(MIN_TOKENS, ceil_div(tokens, step) * step)


@functools.cache
def _relative_speed(device: torch.device) -> float:
    """Roughly, this GPU's rate of matrix products over an H100's."""
    if device.type != "cuda":
        return 1.0
    gpu = torch.cuda.get_device_properties(device)
    per_processor = 1.0 if gpu.major in (9, 10) else 0.45 if (gpu.major, gpu.minor) == (8, 0) else 0.25
    return per_processor * gpu.multi_processor_count / H100_PROCESSORS


class Frame(NamedTuple):
    """All that a graph fixes about its tokens."""

    size: int
    reorders: bool  # whether the real tokens have to be moved to the front, for what reads only them
    sequences: int  # the most that a delta net may see; 0 without one
    given_positions: tuple[int, torch.dtype] | None  # their axes and dtype
    dtype: torch.dtype


def frame_for(config: Any, x: Tensor, tokens: Tokens, allowance: float = 1.0) -> Frame | None:
    """None if these tokens cannot use a graph or would gain nothing. `allowance` scales the most work that gains."""
    sequences, given = tokens.sequences, tokens.given_positions
    if torch.compiler.is_compiling() or type(tokens) is not Tokens or sequences is None or sequences.past.any():
        return None
    if tokens.backend != "sdpa" or tokens.attentions is not None:
        return None
    most_sequences = 0
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        most_sequences = power_of_two(len(sequences.counts))
        if most_sequences > MAX_RECURRENT_SEQUENCES or (tokens.ledger and tokens.ledger.is_recording):
            return None
    top_k = getattr(config, "num_experts_per_tok", 0) or 1
    inner = top_k * (getattr(config, "moe_intermediate_size", None) or config.intermediate_size)
    size = size_class(len(sequences.real))
    work = size * x.shape[-1] * (3 * inner + 2 * config.num_attention_heads * config.head_size)
    if size > MAX_TOKENS or work > allowance * H100_LAYER_WORK * _relative_speed(x.device):
        return None
    # Key ranges can start anywhere, but the delta scan starts at the first token.
    reorders = sequences.real_run is None or (most_sequences > 0 and sequences.real_run.start > 0)
    return Frame(size, reorders, most_sequences, None if given is None else (len(given), given.dtype), x.dtype)


class FixedLayout:
    """One call's description, as named arrays of fixed shapes that go to the device in one piece."""

    def __init__(self, parts: dict[Hashable, np.ndarray], tokens: Tokens, device: torch.device) -> None:
        self.parts, self._starts, total = parts, {}, 0
        for name, part in parts.items():
            self._starts[name], total = total, total + ceil_div(part.size, ALIGNMENT) * ALIGNMENT
        joined = np.zeros(total, dtype=np.int32)
        for name, part in parts.items():
            joined[self._starts[name] :][: part.size] = part.ravel()
        self.indices = upload(joined, device)
        self.source = self.indices[: len(parts["source"])]
        given = tokens.given_positions
        self.positions = None if given is None else given.flatten(1).T.index_select(0, self.source)

    def part_of(self, indices: Tensor, name: Hashable) -> Tensor:
        """That array within a copy of this layout's `indices`."""
        return indices.narrow(0, self._starts[name], self.parts[name].size).view(self.parts[name].shape)

    def fill_up(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """[B, T, D] to [size, D]."""
        return torch.index_select(x.flatten(0, 1), 0, self.source, out=out)


class FixedTokens(Tokens):
    def __init__(self, frame: Frame, mixers: list[Any], keeps_cache: bool = False) -> None:
        super().__init__((1, frame.size), None, "sdpa")
        self.frame, self.keeps_cache = frame, keeps_cache
        self.views = {(mixer.sliding_window, mixer.is_causal): None for mixer in mixers if hasattr(mixer, "is_causal")}
        self.taps = max(getattr(mixer, "taps", 1) for mixer in mixers)
        self.for_cache: dict[int, tuple[Tensor, Any]] = {}  # by layer, for its `cache_replayed`
        self._loaded: FixedLayout | None = None
        self._indices: Tensor
        self._given: Tensor | None = None

    @property
    def is_step(self) -> bool:
        return False

    def real_rows(self, sequences: Sequences) -> slice:
        """Where the real tokens are after `real_first`."""
        run = None if self.frame.reorders else sequences.real_run
        return run or slice(0, int(sequences.counts.sum()))

    def describe(self, tokens: Tokens, device: torch.device) -> FixedLayout:
        sequences, size = tokens.sequences, self.frame.size
        assert sequences is not None
        own = np.minimum(np.arange(size), len(sequences.real) - 1)  # The last token repeats; nothing sees its copies.
        parts: dict[Hashable, np.ndarray] = {"source": own if tokens.computed is None else tokens.computed[own]}
        parts["positions"] = sequences.positions[own]
        first_key = self.real_rows(sequences).start
        parts |= {view: sequences.key_bounds(*view)[:, own] + first_key for view in self.views}
        if self.frame.reorders:
            is_ignored = np.ones(size, dtype=bool)
            is_ignored[: len(sequences.real)] = ~sequences.real
            parts["real first"] = is_ignored.argsort(kind="stable")
        if self.frame.sequences:
            parts |= self._describe_recurrence(sequences.counts, parts.get("real first"))
        return FixedLayout(parts, tokens, device)

    def _describe_recurrence(self, counts: np.ndarray, real_first: np.ndarray | None) -> dict[Hashable, np.ndarray]:
        most, chunk = self.frame.sequences, chunk_size(self.frame.dtype)
        counts = np.pad(counts, (0, most - len(counts)))
        places, bounds = chunk_tables(counts.tolist(), chunk)
        room = (self.frame.size + most * (chunk - 1)) // chunk
        last = (counts.cumsum()[:, None] + np.arange(1 - self.taps, 0)).clip(min=0)
        parts: dict[Hashable, np.ndarray] = {"counts": counts, "bounds": bounds, "last": last}
        parts["places"] = np.pad(places, ((0, room - len(places)), (0, 0)))
        return parts if real_first is None else parts | {"given order": real_first.argsort()}

    def load(self, layout: FixedLayout) -> None:
        if self._loaded is None:
            self._indices = layout.indices.clone()
            self._given = None if layout.positions is None else layout.positions.clone()
        elif self._loaded is not layout:
            self._indices.copy_(layout.indices)
            if self._given is not None and layout.positions is not None:
                self._given.copy_(layout.positions)
        self._loaded = layout

    def _part(self, name: Hashable) -> Tensor:
        assert self._loaded is not None
        return self._loaded.part_of(self._indices, name)

    def _positions(self, device: torch.device) -> Tensor:
        return self._part("positions").long()[:, None] if self._given is None else self._given

    def key_ranges(self, window: int | None, is_causal: bool, device: torch.device) -> KeyRanges:
        assert self._loaded is not None
        first, end = self._part((window, is_causal))
        return KeyRanges(first, end, self._loaded.parts[window, is_causal])

    def real_first(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._part("real first")) if self.frame.reorders else x

    def in_given_order(self, x: Tensor) -> Tensor:
        """The inverse of `real_first`."""
        return x.index_select(0, self._part("given order")) if self.frame.reorders else x

    def chunks(self) -> tuple[list[int], Chunks]:
        """The `counts` and `chunks` of `delta_scan`."""
        assert self._loaded is not None
        return self._loaded.parts["counts"].tolist(), Chunks(self._part("places"), self._part("bounds"))

    def last_of_each(self, x: Tensor) -> Tensor:
        """[sequences, taps - 1, ...] from `real_first` rows. What lies before a sequence's start has no meaning."""
        return x[self._part("last")]

    def with_cached(self, layer: int, k: Tensor, v: Tensor | None) -> tuple[Tensor, Tensor | None]:
        k, v = self.real_first(k), None if v is None else self.real_first(v)
        if self.keeps_cache:
            self.for_cache[layer] = k, v
        return k, v
