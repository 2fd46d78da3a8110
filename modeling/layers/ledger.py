"""What a cache knows about its request as a whole."""

import numpy as np
import torch
from torch import Tensor

from ...hub_kernels.rounding import ceil_div

MAX_STEP_TOKENS = 8  # The most tokens per row that take the step ops, which read the cache in place.
CAPACITY_UNIT = 256


class Ledger:
    """Counts columns (padding included) on the host, and each row's real tokens and position on the device.

    Layers store real tokens only, indexed by their count, so taking tokens back only changes these numbers.
    """

    def __init__(self) -> None:
        self.spare = 0  # Tokens that rings keep beyond their need, so that they can be taken back.
        self.is_recording = False  # Whether long forwards, too, keep the recurrent state of their last tokens.
        self.capacity = 0  # Tokens per row that full-attention layers have room for.
        self.window: int | None = None  # The shortest window of any layer.
        self.is_recurrent = False
        self.counters: Tensor | None = None  # int32 [2, B]: real tokens, and the next rotary position
        self.clear()

    def clear(self) -> None:
        self.seen = 0
        self.mask: np.ndarray | None = None  # bool [B, some columns]; the later columns are all real
        self.jumps: np.ndarray | None = None  # Likewise: how much more than by one each column moved the position.
        self.peak = 0  # The most columns ever held: rings have been overwritten up to there.
        self.floor = 0  # Rings hold nothing from before this column.
        self.is_writing = False  # Set during a forward, and left set by one that fails.
        self.is_managed = False  # Set while the decode loop does the reserving and checking.

    @property
    def rows(self) -> int:
        return 0 if self.counters is None else self.counters.shape[1]

    @property
    def lengths(self) -> Tensor:
        assert self.counters is not None
        return self.counters[0]

    def real_columns(self) -> np.ndarray:
        """bool [B, seen]."""
        real = np.ones((self.rows, self.seen), dtype=bool)
        if self.mask is not None:
            real[:, : self.mask.shape[1]] = self.mask
        return real

    def real_counts(self) -> np.ndarray:
        return np.full(self.rows, self.seen) if self.mask is None else self.seen - (~self.mask).sum(1)

    def agrees_with(self, real: np.ndarray) -> bool:
        """Whether a mask [B, columns] marks the cached columns as they were marked when cached."""
        return np.array_equal(real[:, : self.seen], self.real_columns())

    def open(self, rows: int, device: torch.device) -> None:
        """Makes sure that the counters exist for this batch, and are zero if nothing is cached."""
        if self.seen and rows != self.rows:
            raise ValueError(f"The cache holds {self.rows} rows, but the input has {rows}.")
        if self.is_writing and self.seen and (self.is_recurrent or self.window is not None):
            raise RuntimeError("A forward failed while it overwrote this cache's state. Start again with a new cache.")
        if self.counters is None or rows != self.rows:
            self.counters = torch.zeros(2, rows, dtype=torch.int32, device=device)
        elif not self.seen:
            self.counters.zero_()

    def reserve(self, tokens: int) -> None:
        """Asks for room for `tokens` per row. Layers grow when they are next used."""
        if tokens > self.capacity:
            wanted = max(tokens, self.capacity * 3 // 2)
            self.capacity = ceil_div(wanted, CAPACITY_UNIT) * CAPACITY_UNIT

    def keep_spare(self, tokens: int) -> None:
        if tokens > self.spare:
            self.floor = max(self.floor, self.peak - self.spare)
            self.spare = tokens

    def add_columns(self, columns: int, real: np.ndarray | None = None, jumps: np.ndarray | None = None) -> None:
        if jumps is not None and jumps.any():
            earlier = jumps[:, :0] if self.jumps is None else self.jumps
            self.jumps = np.concatenate([np.pad(earlier, ((0, 0), (0, self.seen - earlier.shape[1]))), jumps], axis=1)
        if real is not None:
            self.mask = np.concatenate([self.real_columns(), real], axis=1)
        self.seen += columns
        self.peak = max(self.peak, self.seen)

    def take_back(self, columns: int) -> None:
        if not 0 <= columns <= self.seen:
            raise ValueError(f"Cannot remove {columns} tokens from a cache of {self.seen}.")
        if columns == 0 or self.counters is None:
            return
        if self.seen - columns < self._earliest_column():
            raise RuntimeError(
                f"The cache has dropped the window or recurrent state from {columns} tokens ago. Call "
                f"`cache.activate_past_recording(recurrent_states_to_keep={columns})` before running those tokens."
            )
        removed = self.real_columns()[:, -columns:].sum(1)
        self.counters -= torch.from_numpy(removed).to(self.counters)
        self.seen -= columns
        if self.mask is not None:
            self.mask = self.mask[:, : self.seen]
        if self.jumps is not None:
            self.counters[1] -= torch.from_numpy(self.jumps[:, self.seen :].sum(1)).to(self.counters)
            self.jumps = self.jumps[:, : self.seen]

    def _earliest_column(self) -> int:
        if self.is_recurrent:
            return max(self.floor, self.peak - self.spare)
        if self.window is None or self.peak <= self.window:
            return 0
        return max(self.floor, self.peak - self.spare) - MAX_STEP_TOKENS

    def select_rows(self, rows: Tensor) -> None:
        if self.counters is not None:
            self.counters = self.counters[:, rows.to(self.counters.device)].contiguous()
        if self.mask is not None:
            self.mask = self.mask[rows.cpu().numpy()]
        if self.jumps is not None:
            self.jumps = self.jumps[rows.cpu().numpy()]
