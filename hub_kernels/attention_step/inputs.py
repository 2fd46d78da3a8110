from typing import NamedTuple

from torch import Tensor

from ..operands import NO_SINKS, Norm, Rotation, Sinks


class AttentionStep(NamedTuple):
    """T new tokens in each of B rows, and the cache that they join.

    Real token n of a row lives in slot n % capacity, so a window's buffer is a ring; it must hold
    `window + T - 1` tokens. Without `v`, the values are the first `value_size` channels of the keys.
    """

    q: Tensor  # [B * T, H, d], neither normalised nor rotated yet
    k: Tensor  # [B * T, G, d], likewise
    v: Tensor | None  # [B * T, G, value_size]
    keys: Tensor  # [B, G, capacity, d], written in place
    values: Tensor | None  # [B, G, capacity, value_size], written in place
    lengths: Tensor  # int32 [B]: real tokens cached so far
    rotation: Rotation
    scale: float
    value_size: int
    window: int | None = None
    sinks: Sinks = NO_SINKS
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    gate: Tensor | None = None  # [B * T, H, value_size]; the result is multiplied by its sigmoid
