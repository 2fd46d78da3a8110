"""What token choice reads and writes. It all lives in tensors, so one graph serves any values."""

from typing import NamedTuple

from torch import Tensor

OUTBOX_SLOTS = 2  # The host reads one round while the device writes the next.


class SamplingPlan(NamedTuple):
    """Which stages run, in this order."""

    penalize: bool = False
    hold_stop: bool = False
    sample: bool = False
    top_k: bool = False
    top_p: bool = False
    min_p: bool = False


class DecodeState(NamedTuple):
    numbers: Tensor  # float32: repetition penalty, temperature, top-k, top-p, min-p
    integers: Tensor  # int64: seed, fewest new tokens, most new tokens, padding id
    is_stop: Tensor  # bool [V]
    is_seen: Tensor  # bool [B, V]: the tokens that the penalty applies to
    tokens: Tensor  # int64 [B, most T]: each row's latest token, then its drafts
    produced: Tensor  # int32 [B]
    is_finished: Tensor  # bool [B]
    accepted: Tensor  # int32 [B]: tokens that the latest round added
    rounds: Tensor  # int32 [B]
    outbox: Tensor  # int64 [OUTBOX_SLOTS, B, 1 + most T] in host memory: a round's `accepted`, then its tokens
