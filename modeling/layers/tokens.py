"""Turns a forward's arguments into the one object that its layers receive."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ...hub_kernels.attention.ranges import KeyRanges
from ...hub_kernels.operands import Rotation
from ...hub_kernels.upload import upload
from .cache import ledger_of, make_writable
from .ledger import MAX_STEP_TOKENS, Ledger
from .rotary import Rotary
from .sequences import Sequences


class Tokens:
    """One forward's tokens: their sequences, rotary angles and cache, and what the layers should record.

    A *step* adds a few real tokens to a filled cache without a gradient. Nothing about it is computed on
    the host, so it can be captured in a graph, and `sequences` is None.
    """

    def __init__(self, shape: tuple[int, int], cache: Cache | None, backend: str) -> None:
        self.shape = shape
        self.cache = cache
        self.ledger: Ledger | None = None if cache is None else ledger_of(cache)
        self.backend = backend
        self.real: np.ndarray | None = None  # bool [B, T], if there is padding
        self.sequences: Sequences | None = None
        self.attentions: list[Tensor] | None = None
        self.router_logits: list[Tensor] | None = None
        self.computed: np.ndarray | None = None  # [N]: the places of the computed tokens, if some are shared
        self.stand_ins: np.ndarray | None = None  # [B * T]: the computed token that then serves each place
        self.given_positions: Tensor | None = None  # [axes, B, T]
        self._sent: dict[tuple[str, torch.device], Tensor] = {}
        self._rotation: Rotation

    @property
    def is_step(self) -> bool:
        return self.sequences is None

    def key_ranges(self, window: int | None, is_causal: bool, device: torch.device) -> KeyRanges:
        assert self.sequences is not None
        return self.sequences.key_ranges(window, is_causal, device)

    def rotation(self, device: torch.device) -> Rotation:
        if self._rotation.cos.device == device:
            return self._rotation
        return self._rotation._replace(cos=self._rotation.cos.to(device), sin=self._rotation.sin.to(device))

    def with_cached(self, layer: int, k: Tensor, v: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Caches the real keys and values, and returns them after the cached ones that they can see."""
        assert self.sequences is not None
        k, v = self.sequences.only_real(k), None if v is None else self.sequences.only_real(v)
        return (k, v) if self.cache is None else self.cache_real(layer, k, v)

    def cache_real(self, layer: int, k: Tensor, v: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The same for keys and values without padding."""
        sequences = self.sequences
        assert sequences is not None and self.cache is not None
        rings, length = self.cache.layers[layer], sequences.common_length

        def extend(buffer: Tensor, new: Tensor) -> Tensor:
            slots, device, joined = buffer.shape[2], buffer.device, new
            if length is not None and length <= slots:
                buffer[:, :, :length] = new.unflatten(0, (len(buffer), length)).transpose(1, 2)
                return new
            if sequences.past.any():
                cached = sequences.cached_entries(rings.window, slots, device)
                joined = torch.cat([buffer[cached.rows, :, cached.slots].to(new.dtype), new])
                joined = joined if len(buffer) == 1 else joined[cached.flat]
            fresh = sequences.new_entries(slots, device)
            stored = new if len(fresh.flat) == len(new) else new[fresh.flat]
            buffer[fresh.rows, :, fresh.slots] = stored.to(buffer.dtype)
            return joined

        keys, values = rings.storage(k, v)
        return extend(keys, k), None if v is None else extend(values, v)

    @torch.compiler.disable
    def _on_device(self, name: str, device: torch.device) -> Tensor:
        if (name, device) not in self._sent:
            self._sent[name, device] = upload(getattr(self, name), device)
        return self._sent[name, device]

    def gather(self, x: Tensor) -> Tensor:
        """[B, T, ...] to the tokens that are computed: unchanged, or [1, N, ...]."""
        return x if self.computed is None else x.flatten(0, 1)[self._on_device("computed", x.device)][None]

    def scatter(self, x: Tensor) -> Tensor:
        """The inverse of `gather`."""
        return x if self.stand_ins is None else x[0, self._on_device("stand_ins", x.device)].unflatten(0, self.shape)

    def last_places(self, device: torch.device) -> Tensor:
        """[B]: the place of each row's last token among those that are computed."""
        rows, columns = self.shape
        places = torch.arange(columns - 1, rows * columns, columns, device=device)
        return places if self.stand_ins is None else self._on_device("stand_ins", device)[places]

    def finish(self) -> None:
        """Counts the tokens as cached. Until then a failed forward has added nothing."""
        if self.ledger is None or self.ledger.counters is None:
            return
        self.ledger.is_writing = False
        counters, jumps = self.ledger.counters, None
        if self.given_positions is not None:
            jumps = self._position_jumps(self.given_positions, counters[1])
            counters[1] += jumps.sum(-1)
        if self.sequences is None:
            counters += self.shape[1]
        else:
            counters += upload(self.sequences.counts, counters.device)
        if not self.ledger.is_managed:
            self.ledger.add_columns(self.shape[1], self.real, None if jumps is None else jumps.cpu().numpy())
        if self.sequences is not None and self.ledger.is_recurrent and not self.ledger.is_recording:
            self.ledger.floor = self.ledger.seen

    def _position_jumps(self, given: Tensor, before: Tensor) -> Tensor:
        """[B, T]: how much further than a count of the real tokens each column moves the next position."""
        following = given.amax(0).to(before) + 1
        real = 1 if self.real is None else torch.from_numpy(self.real).to(before)
        following = (following * real).cummax(-1).values
        following = torch.where(following > 0, following, before[:, None])
        return following.diff(prepend=before[:, None]) - real

    @torch.compiler.disable
    def lay_out(
        self,
        device: torch.device,
        starts: np.ndarray | None,
        position_ids: Tensor | None,
        shared_padding: np.ndarray | None,
        limit: int,
    ) -> None:
        """Works out the sequences. One token stands in for all those in `shared_padding`."""
        rows, columns = self.shape
        ledger = self.ledger
        is_step = ledger is not None and ledger.seen > 0 and columns <= MAX_STEP_TOKENS and self.real is None
        is_step = is_step and not torch.is_grad_enabled() and self.attentions is None and self.backend != "eager"
        past = None
        if ledger is not None and not ledger.is_managed:
            make_writable(self.cache)
            ledger.open(rows, device)
            past = ledger.real_counts()
        if not is_step:
            self._describe_sequences(starts, past, shared_padding)
        if ledger is None or not ledger.is_managed:
            new = columns if self.sequences is None else self.sequences.counts
            longest = int(np.max(new if past is None else past + new))
            check_length(longest, limit)
            if ledger is not None:
                ledger.reserve(max(longest, 1))
                ledger.is_writing = True
        if position_ids is not None:
            given = position_ids.to(device)
            self.given_positions = (given if given.ndim == 3 else given[None]).expand(-1, *self.shape)

    @torch.compiler.disable
    def turn(self, rotary: Rotary, device: torch.device) -> None:
        """Computes the rotation, which the layers need."""
        self._rotation = rotary(self._positions(device))

    def _describe_sequences(
        self, starts: np.ndarray | None, past: np.ndarray | None, shared: np.ndarray | None
    ) -> None:
        if starts is None:
            starts = np.zeros(self.shape, dtype=bool)
            starts[:, 0] = True
        computed = None
        if shared is not None and shared.sum() > 1:
            computed = ~shared
            computed.flat[shared.argmax()] = True
            place = np.cumsum(computed) - 1
            self.stand_ins = np.where(shared.ravel(), place[shared.argmax()], place)
            self.computed = np.flatnonzero(computed)
        real = np.ones(self.shape, dtype=bool) if self.real is None else self.real
        self.sequences = Sequences(real, starts, past, computed)

    def _positions(self, device: torch.device) -> Tensor:
        """[N, axes], where text has one axis and images have three."""
        if self.given_positions is not None:
            return self.gather(self.given_positions.permute(1, 2, 0)).flatten(0, 1)
        following = None if self.ledger is None or self.ledger.counters is None else self.ledger.counters[1]
        if self.sequences is None:
            assert following is not None
            if self.shape[1] == 1:
                return following[:, None]
            return (following[:, None] + torch.arange(self.shape[1], device=device, dtype=torch.int32)).view(-1, 1)
        positions = upload(self.sequences.positions, device)
        if following is not None and self.sequences.past.any():
            positions = positions + following[upload(self.sequences.owner, device)]
        return positions[:, None]


def check_length(tokens: int, limit: int) -> None:
    if tokens > limit:
        raise ValueError(
            f"A sequence of {tokens:,} tokens is past the model's context limit of {limit:,}. To run it all the same, "
            "pass a larger `max_position_embeddings` to `from_pretrained`."
        )


@torch.compiler.disable
def real_tokens(attention_mask: Tensor | None, shape: tuple[int, int], ledger: Ledger | None) -> np.ndarray | None:
    """Which new tokens are real, or None if all are."""
    if attention_mask is None:
        return None
    seen = 0 if ledger is None else ledger.seen
    expected = (shape[0], seen + shape[1])
    if isinstance(attention_mask, Tensor) and attention_mask.ndim == 4:
        raise ValueError(
            f"`attention_mask` has 4 dimensions, but must have the shape {expected} and mark padding only. For "
            "several sequences in a row, pass `position_ids` that restart; other patterns are not implemented."
        )
    if not isinstance(attention_mask, Tensor) or tuple(attention_mask.shape) != expected:
        found = tuple(attention_mask.shape) if isinstance(attention_mask, Tensor) else type(attention_mask).__name__
        raise ValueError(
            f"`attention_mask` is {found}, but must have the shape {expected}: one row per input row, and one "
            f"column for each of the {seen} cached and {shape[1]} new tokens."
        )
    if attention_mask.is_meta:
        return None
    # Of a mask that is mostly cached columns, the smaller copy is worth a launch.
    real = (attention_mask.bool() if seen else attention_mask).cpu().bool().numpy()
    if ledger is not None and seen and ledger.rows == shape[0] and not ledger.agrees_with(real):
        raise ValueError("`attention_mask` marks cached tokens differently than when they were cached.")
    return None if real[:, seen:].all() else real[:, seen:]


@torch.compiler.disable
def packed_starts(
    shape: tuple[int, int], real: np.ndarray | None, position_ids: Tensor | None, hints: dict[str, Any]
) -> np.ndarray | None:
    """Where sequences start, as bool [B, T], if some row holds more than one."""
    if position_ids is not None:
        axes, batch_shape = position_ids.shape[:-2], position_ids.shape[-2:]
        if axes not in ((), (1,), (3,)) or batch_shape not in (shape, (1, shape[1])):
            raise ValueError(
                f"`position_ids` has the shape {tuple(position_ids.shape)}, but the input calls for {shape}, "
                f"or {(3, *shape)} for (time, height, width)."
            )
    if shape[1] == 1:
        return None
    starts = np.zeros(shape, dtype=bool)
    if hints.get("cu_seq_lens_q") is not None:
        boundaries = hints["cu_seq_lens_q"].cpu().numpy().ravel()
        starts.flat[boundaries[boundaries < starts.size]] = True
    elif hints.get("seq_idx") is not None:
        starts[:, 1:] = np.diff(hints["seq_idx"].cpu().numpy()) != 0
    elif position_ids is not None and position_ids.ndim == 2:  # Three axes are an image's, whose positions repeat.
        positions = np.broadcast_to(position_ids.cpu().numpy(), shape)
        for row in range(shape[0]):
            columns = np.arange(shape[1]) if real is None else np.flatnonzero(real[row])
            starts[row, columns[1:]] = np.diff(positions[row, columns]) <= 0
    if not starts[:, 1:].any():
        return None
    starts[:, 0] = True
    return starts


@torch.compiler.disable
def repeated_padding(real: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The padding before each row's first real token that has one id. It sees nothing, so its results are equal."""
    leading = ~np.logical_or.accumulate(real, axis=1)
    return leading & (ids == ids.flat[leading.argmax()])
