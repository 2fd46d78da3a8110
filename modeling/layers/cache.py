"""The layers that these models put into any Transformers `Cache`.

Every buffer is a ring indexed by a row's count of real tokens. Full attention is a ring that grows
before it wraps. The counts live in one `Ledger`, which the first layer keeps up to date.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

from .ledger import MAX_STEP_TOKENS, Ledger

FOREIGN_CACHE = "`cache` was filled by another model; pass a new one, or one that this model returned."


class RingLayer(CacheLayerMixin):
    """Batch-first buffers, named by `buffer_names`, that follow a ledger."""

    is_croppable = True
    supports_early_init = False
    buffer_names: tuple[str, ...] = ()

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger
        self.keeps_ledger = False

    def buffers(self) -> dict[str, Tensor]:
        return {name: buffer for name in self.buffer_names if (buffer := getattr(self, name)) is not None}

    def _ring(self, name: str, like: Tensor, shape: tuple[int, ...], axis: int, newest: int = -1) -> Tensor:
        """The buffer `name` with at least `shape[axis]` slots, the latest entry being number `length + newest`."""
        old: Tensor | None = getattr(self, name)
        if old is None or (not self.ledger.seen and (len(old), old.dtype) != (shape[0], like.dtype)):
            new = like.new_zeros(shape)
        elif old.shape[axis] >= shape[axis]:
            return old
        elif self.ledger.peak + newest < old.shape[axis] and not self.ledger.is_managed:
            new = like.new_zeros(shape)
            new.narrow(axis, 0, old.shape[axis]).copy_(old)
        else:
            latest = self.ledger.lengths.to(old.device)[:, None] + newest
            entries = latest - (latest - torch.arange(shape[axis], device=old.device)) % shape[axis]  # [B, slots]
            view = [size if dim in (0, axis) else 1 for dim, size in enumerate(shape)]
            new = old.gather(axis, (entries % old.shape[axis]).view(view).expand(shape))
        setattr(self, name, new)
        self.is_initialized = True
        return new

    def get_seq_length(self) -> int:
        return self.ledger.seen

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.ledger.seen + query_length, 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Buffers are made when first written."""

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        raise TypeError("This cache stores real tokens only, and only the model that filled it can add to it.")

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None, **kwargs: Any) -> None:
        self.ledger.keep_spare((recurrent_states_to_keep or 0) + 1)
        self.ledger.is_recording = True

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"`crop` takes minus the number of tokens to remove, not {tokens_to_remove}.")
        if self.keeps_ledger:
            self.ledger.take_back(-int(tokens_to_remove))

    def reset(self) -> None:
        if self.keeps_ledger:
            self.ledger.clear()

    def batch_select_indices(self, indices: Tensor) -> None:
        indices = torch.as_tensor(indices)
        for name, buffer in self.buffers().items():
            setattr(self, name, buffer[indices.to(buffer.device)])
        if self.keeps_ledger:
            self.ledger.select_rows(indices)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        for buffer in list(self.buffers().values())[:1]:
            self.batch_select_indices(torch.arange(len(buffer)).repeat_interleave(repeats))


def by_column(ring_name: str) -> Any:
    """A read-only copy of a ring in Transformers' layout, [B, G, columns, size], with zeros for padding."""

    def read(layer: "KeyValueLayer") -> Tensor | None:
        if (ring := getattr(layer, ring_name)) is None:
            return None
        real = torch.from_numpy(layer.ledger.real_columns()).to(ring.device)
        first = 0 if layer.window is None else max(layer.ledger.seen - layer.window + 1, 0)
        slots = (real.cumsum(1)[:, first:] - 1) % ring.shape[2]
        return ring.take_along_dim(slots[:, None, :, None], dim=2).masked_fill(~real[:, None, first:, None], 0)

    def write(layer: "KeyValueLayer", value: Tensor | None) -> None:
        if value is not None:  # Transformers' constructor assigns None.
            raise TypeError("This cache's keys and values cannot be replaced. Use `crop`, or fill a new cache.")

    return property(read, write)


class KeyValueLayer(RingLayer):
    """Rings of keys and values [B, G, slots, size]. Latent attention has keys only."""

    buffer_names = ("key_ring", "value_ring")
    keys, values = by_column("key_ring"), by_column("value_ring")

    def __init__(self, ledger: Ledger, window: int | None) -> None:
        super().__init__(ledger)
        self.key_ring: Tensor | None = None
        self.value_ring: Tensor | None = None
        self.window = window
        self.is_sliding = window is not None
        if window is not None:
            ledger.window = min(window, ledger.window or window)

    def storage(self, k: Tensor, v: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The buffers for new keys and values like `k` and `v` [N, G, size], grown to the ledger's capacity."""
        slots = self.ledger.capacity
        if self.window is not None:
            slots = min(slots, self.window + MAX_STEP_TOKENS + self.ledger.spare)
        keys = self._ring("key_ring", k, (self.ledger.rows, k.shape[1], slots, k.shape[2]), axis=2)
        if v is None:
            return keys, None
        return keys, self._ring("value_ring", v, (self.ledger.rows, v.shape[1], slots, v.shape[2]), axis=2)


class RecurrentLayer(RingLayer):
    """A delta net's convolution inputs and states, laid out as `delta_step` describes."""

    buffer_names = ("history", "states")

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.history: Tensor | None = None
        self.states: Tensor | None = None
        ledger.is_recurrent = True

    def storage(self, qkv: Tensor, taps: int, state_shape: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
        rows, spare = self.ledger.rows, self.ledger.spare
        history = self._ring("history", qkv, (rows, taps + MAX_STEP_TOKENS + spare, qkv.shape[-1]), axis=1)
        like = qkv.new_empty(0, dtype=torch.float32) if self.states is None else self.states
        return history, self._ring("states", like, (rows, spare + 1, *state_shape), axis=1, newest=0)


def ledger_of(cache: Cache) -> Ledger | None:
    """The cache's ledger, if one of these models has taken it over."""
    layers = getattr(cache, "layers", None)
    return getattr(layers[0], "ledger", None) if layers else None


def take_over(cache: Cache, make_layers: Callable[[Ledger], list[RingLayer]]) -> Ledger:
    """Gives a stock cache the layers of this model, in place, so that its owner's reference stays good."""
    if (ledger := ledger_of(cache)) is not None:
        if not ledger.is_managed and _layout(cache.layers) != _layout(make_layers(Ledger())):
            raise ValueError(FOREIGN_CACHE)
        return ledger
    if not isinstance(cache, DynamicCache | StaticCache) or cache.offloading:
        kind = f"an offloaded {type(cache).__name__}" if getattr(cache, "offloading", False) else type(cache).__name__
        raise ValueError(f"`cache` must be a DynamicCache or a StaticCache without offloading, not {kind}.")
    ledger = Ledger()
    layers = make_layers(ledger)
    layers[0].keeps_ledger = True
    if isinstance(cache, StaticCache):
        ledger.reserve(cache.get_max_length())
    if any(getattr(layer, "is_initialized", False) and layer.get_seq_length() > 0 for layer in cache.layers):
        _import_keys(cache.layers, layers, ledger)
    cache.layers, cache.layer_class_to_replicate = layers, None
    return ledger


def _layout(layers: list[RingLayer]) -> list[tuple]:
    return [(layer.buffer_names, getattr(layer, "window", None)) for layer in layers]


def _import_keys(stock_layers: list[Any], layers: list[RingLayer], ledger: Ledger) -> None:
    """Takes in keys and values that were put there directly, as prefix tuning does."""
    is_plain = all(type(layer) is DynamicLayer for layer in stock_layers) and len(stock_layers) == len(layers)
    if not is_plain or ledger.is_recurrent or ledger.window is not None:
        raise ValueError(FOREIGN_CACHE)
    rows, _, columns, _ = stock_layers[0].keys.shape
    ledger.counters = torch.full((2, rows), columns, dtype=torch.int32, device=stock_layers[0].keys.device)
    ledger.add_columns(columns)
    ledger.capacity = columns + 1  # Makes the layers copy the given tensors before writing to them.
    for stock, layer in zip(stock_layers, layers, strict=True):
        layer.key_ring, layer.value_ring, layer.is_initialized = stock.keys, stock.values, True


def make_writable(cache: Cache) -> None:
    """Tensors made under `torch.inference_mode` cannot be written outside it, but their copies can."""
    counters = cache.layers[0].ledger.counters
    if counters is not None and counters.is_inference() and not torch.is_inference_mode_enabled():
        copy_cache(cache, cache)


def copy_cache(source: Cache, target: Cache, *, move: bool = False) -> None:
    """Makes `target` equal to `source`. Buffers of the right shape keep their address, unless moving."""

    def copied(new: Tensor, old: Tensor | None) -> Tensor:
        if move:
            return new
        fits = old is not None and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
        is_writable = old is not None and (torch.is_inference_mode_enabled() or not old.is_inference())
        return old.copy_(new) if old is not None and fits and is_writable else new.clone()

    ours, theirs = source.layers[0].ledger, target.layers[0].ledger
    vars(theirs).update(vars(ours), counters=copied(ours.counters, theirs.counters))
    for source_layer, layer in zip(source.layers, target.layers, strict=True):
        layer.is_initialized = source_layer.is_initialized
        for name, buffer in source_layer.buffers().items():
            setattr(layer, name, copied(buffer, getattr(layer, name)))
