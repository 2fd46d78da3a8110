"""Padding, packing and batches as one concept: which sequence each token belongs to, and its place in it.

All of this is worked out on the host, once per forward. Layers ask for index tensors, which are remembered.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...hub_kernels.attention.ranges import KeyRanges
from ...hub_kernels.upload import upload


class Entries(NamedTuple):
    """Places in a ring buffer, and which rows of a flat tensor go with them."""

    rows: Tensor
    slots: Tensor
    flat: Tensor


def ragged_range(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each s, the `counts[s]` numbers from `starts[s]`: returns (s, number) for all of them in a row."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) + (starts - (np.cumsum(counts) - counts))[owner]


class Sequences:
    """The N tokens that a forward computes, out of a [B, T] grid.

    A padding token may be among them. It attends to the real tokens before it, but nothing sees it.
    """

    def __init__(self, real: np.ndarray, starts: np.ndarray, past: np.ndarray | None, computed: np.ndarray | None):
        """`real`, `starts` (of a sequence) and `computed` are bool [B, T]; `past` counts cached tokens per row."""
        real, starts = real.ravel(), starts.ravel()
        owner = np.cumsum(starts) - 1
        self.counts = np.bincount(owner[real], minlength=owner[-1] + 1)  # [S]: real tokens in this forward
        self.offsets = np.cumsum(self.counts) - self.counts  # [S]: where each starts among the real tokens
        self.past = np.zeros_like(self.counts) if past is None else past
        rank = np.cumsum(real) - real - self.offsets[owner]

        # Padding after a real token carries on counting, as if the padding were text.
        column = np.arange(len(real))
        overhang = column - np.maximum.accumulate(np.where(real | starts, column, 0))
        positions = np.where(real | (rank == 0), rank, rank + overhang - 1)

        keep = slice(None) if computed is None else computed.ravel()
        self.owner, self.rank, self.real, self.positions = owner[keep], rank[keep], real[keep], positions[keep]
        self.has_padding = not self.real.all()
        self._remembered: dict[tuple, Any] = {}

    @functools.cached_property
    def common_length(self) -> int | None:
        """The sequences' length, if all are new and equally long."""
        return None if self.past.any() or (self.counts != self.counts[0]).any() else int(self.counts[0])

    @functools.cached_property
    def real_run(self) -> slice | None:
        """The real tokens, if no padding lies between them."""
        start = int(self.real.argmax())
        run = slice(start, start + int(self.counts.sum()))
        return run if self.real[run].all() else None

    def _remember(self, key: tuple, compute: Callable[[], Any]) -> Any:
        if key not in self._remembered:
            self._remembered[key] = compute()
        return self._remembered[key]

    def real_index(self, device: torch.device) -> Tensor:
        return self._remember(("real", device), lambda: upload(np.flatnonzero(self.real), device))

    def only_real(self, x: Tensor) -> Tensor:
        return x[self.real_index(x.device)] if self.has_padding else x

    def with_padding(self, x: Tensor) -> Tensor:
        """The inverse of `only_real`, with zeros for padding."""
        if not self.has_padding:
            return x
        return x.new_zeros(len(self.real), *x.shape[1:]).index_copy(0, self.real_index(x.device), x)

    def visible_past(self, window: int | None) -> np.ndarray:
        return self.past if window is None else np.minimum(self.past, window)

    def key_bounds(self, window: int | None, is_causal: bool) -> np.ndarray:
        """int32 [2, N]: ranges into keys laid out by sequence: its visible cached keys, then its new real ones."""
        past = self.visible_past(window)
        sizes = past + self.counts
        start = (sizes.cumsum() - sizes)[self.owner]
        end = start + past[self.owner] + self.rank + self.real
        first = start if window is None else np.maximum(start, end - window)
        if not is_causal:
            stop = start + sizes[self.owner]
            end = stop if window is None else np.minimum(stop, end + window - 1)
        return np.array([first, end], dtype=np.int32)

    def key_ranges(self, window: int | None, is_causal: bool, device: torch.device) -> KeyRanges:
        def compute() -> KeyRanges:
            bounds, length = self.key_bounds(window, is_causal), self.common_length
            is_plain = length is not None and not self.has_padding and is_causal and length <= (window or length)
            first_key, end_key = (upload(bound, device) for bound in bounds)
            return KeyRanges(first_key, end_key, bounds, length if is_plain else None)

        return self._remember(("ranges", window, is_causal, device), compute)

    def cached_entries(self, window: int | None, slots: int, device: torch.device) -> Entries:
        """The visible cached tokens; `flat` puts them, followed by the new tokens, into the order of `key_ranges`."""

        def compute() -> Entries:
            past = self.visible_past(window)
            rows, index = ragged_range(self.past - past, past)
            order = np.argsort(np.concatenate([rows, self.owner[self.real]]), kind="stable")
            return Entries(*(upload(x, device) for x in (rows, index % slots, order)))

        return self._remember(("cached", window, slots, device), compute)

    def new_entries(self, slots: int, device: torch.device) -> Entries:
        """Where the last new tokens of each row go; `flat` indexes the real tokens."""

        def compute() -> Entries:
            kept = np.minimum(self.counts, slots)
            rows, rank = ragged_range(self.counts - kept, kept)
            parts = (rows, (self.past[rows] + rank) % slots, self.offsets[rows] + rank)
            return Entries(*(upload(x, device) for x in parts))

        return self._remember(("new", slots, device), compute)

    def ring_places(self, offsets: range, slots: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """An index [S, offsets] into rings [S, slots], counted from each sequence's length after this forward."""

        def compute() -> tuple[Tensor, Tensor]:
            places = ((self.past + self.counts)[:, None] + np.array(offsets, dtype=np.int64)) % slots
            return upload(np.arange(len(places))[:, None], device), upload(places, device)

        return self._remember(("places", offsets, slots, device), compute)

    def pieces(self, single: int, device: torch.device) -> list[tuple[Tensor | None, list[int], Tensor]]:
        """Splits the real tokens so that the last `single` of each sequence come one at a time.

        A piece is (its index among the real tokens or None for all, its counts, each sequence's length after it).
        """

        def compute() -> list[tuple[Tensor | None, list[int], Tensor]]:
            pieces, done = [], np.zeros_like(self.counts)
            for remaining in range(min(single, int(self.counts.max())), -1, -1):
                counts = np.maximum(self.counts - remaining, 0) - done
                index = upload(ragged_range(self.offsets + done, counts)[1], device) if single else None
                done = done + counts
                pieces.append((index, counts.tolist(), upload(self.past + done, device)))
            return pieces

        return self._remember(("pieces", single, device), compute)

    def lengths_before(self, device: torch.device) -> Tensor:
        return self._remember(("past", device), lambda: upload(self.past, device))
