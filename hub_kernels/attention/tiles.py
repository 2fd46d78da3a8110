"""The online softmax that both attention kernels are made of. Scores are in base 2.

A head is held as two tiles, `D1` and `D2` channels wide, so that sizes such as 192 and 576 need no padding.
The running `state` is (weighted values, highest score, sum of weights).
"""

from typing import NamedTuple

from ..launch import dot, tl, triton
from ..rounding import power_of_two

LOG2_E = tl.constexpr(1.4426950408889634)
NO_SCORE = tl.constexpr(-1e30)  # Finite, so that a query that sees nothing stays free of NaN.


class AttentionTiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    splits: int = 1


def head_tiles(size: int) -> tuple[int, int]:
    first = max(16, 1 << (size.bit_length() - 1))
    return first, 0 if size <= first else power_of_two(size - first, 16)


@triton.jit
def load_channels(
    rows: tl.tensor, is_there: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """[rows, WIDTH], zero past `SIZE` and where a row is not there. `is_there` may be None."""
    channels = FIRST + tl.arange(0, WIDTH)[None, :]
    if is_there is not None:
        return tl.load(rows[:, None] + channels, is_there[:, None] & (channels < SIZE), 0.0)
    elif FIRST + WIDTH > SIZE:
        return tl.load(rows[:, None] + channels, channels < SIZE, 0.0)
    else:
        return tl.load(rows[:, None] + channels)


@triton.jit
def load_head(rows: tl.tensor, is_there: tl.tensor, D: tl.constexpr, D1: tl.constexpr, D2: tl.constexpr) -> tl.tuple:
    if D2 == 0:
        return (load_channels(rows, is_there, 0, D1, D),)
    else:
        return load_channels(rows, is_there, 0, D1, D), load_channels(rows, is_there, D1, D2, D)


@triton.jit
def empty_state(QUERIES: tl.constexpr, BV: tl.constexpr) -> tl.tuple:
    return (
        tl.zeros([QUERIES, BV], tl.float32),
        tl.full([QUERIES], NO_SCORE, tl.float32),
        tl.zeros([QUERIES], tl.float32),
    )


@triton.jit
def scores_of(q: tl.tuple, k: tl.tuple) -> tl.tensor:
    scores = tl.zeros([q[0].shape[0], k[0].shape[0]], tl.float32)
    for part in tl.static_range(len(q)):
        scores = dot(q[part], tl.trans(k[part]), scores)
    return scores


@triton.jit
def attend_tile(state: tl.tuple, q: tl.tuple, k: tl.tuple, v: tl.tensor, visible: tl.tensor, scale: float) -> tl.tuple:
    """Takes a tile of keys into the state. `visible` may be None; `scale` includes log2(e)."""
    total, highest, weight = state
    scores = scores_of(q, k)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_highest = tl.maximum(highest, tl.max(scores, 1) * scale)
    weights, fade = tl.exp2(scores * scale - new_highest[:, None]), tl.exp2(highest - new_highest)
    return dot(weights.to(v.dtype), v, total * fade[:, None]), new_highest, weight * fade + tl.sum(weights, 1)


@triton.jit
def attend_sinks(
    state: tl.tuple,
    q: tl.tuple,
    sinks: tl.tuple,
    heads: tl.tensor,
    group: int,
    scale: float,
    SINK_KEYS: tl.constexpr,
    GROUPS: tl.constexpr,
    D: tl.constexpr,
    D1: tl.constexpr,
    D2: tl.constexpr,
    DV: tl.constexpr,
    BN: tl.constexpr,
) -> tl.tuple:
    """Takes the sinks (logits, keys, values) into an empty state. `heads` gives each query's head."""
    if sinks[0] is not None:
        state = state[0], tl.load(sinks[0] + heads).to(tl.float32) * LOG2_E, state[2] + 1
    if sinks[1] is not None:
        for start in tl.range(0, SINK_KEYS, BN, num_stages=1):
            index = start + tl.arange(0, BN)
            is_there = index < SINK_KEYS
            k = load_head(sinks[1] + (index * GROUPS + group) * D, is_there, D, D1, D2)
            v = load_channels(sinks[2] + (index * GROUPS + group) * DV, is_there, 0, state[0].shape[1], DV)
            state = attend_tile(state, q, k, v, is_there[None, :], scale)
    return state
