"""Flash attention over key ranges."""

from typing import Any

import torch
from torch import Tensor

from ..descriptors import are_describable, describe
from ..launch import Hardware, await_inputs, hardware, launch, tl, triton
from ..operands import Sinks
from ..rotary.kernel import with_contiguous_heads
from ..rounding import ceil_div, power_of_two
from .ranges import KeyRanges
from .reference import Keys, joined_keys
from .tiles import LOG2_E, AttentionTiling, attend_sinks, attend_tile, empty_state, head_tiles, load_channels, load_head


@triton.jit
def _heads(x: tl.tuple, tokens: tl.tensor, head: int) -> tl.tensor:
    return x[0] + head * x[2] + tokens.to(tl.int64) * x[1]


@triton.jit
def _load_tile(
    k: tl.tuple,
    v: tl.tuple,
    start: tl.tensor,
    lanes: tl.tensor,
    group: int,
    is_there: tl.tensor,
    D: tl.constexpr,
    D1: tl.constexpr,
    D2: tl.constexpr,
    DV: tl.constexpr,
    BV: tl.constexpr,
) -> tl.tuple:
    start = start.to(tl.int64)
    key: tl.tuple = (load_channels(_heads(k[0], lanes, group) + start * k[0][1], is_there, 0, D1, D),)
    if D2 > 0:
        key += (load_channels(_heads(k[1], lanes, group) + start * k[1][1], is_there, 0, D2, D - D1),)
    return key, load_channels(_heads(v, lanes, group) + start * v[1], is_there, 0, BV, DV)


@triton.jit
def _copy_tile(x: tl.tensor_descriptor, start: int, group: int) -> tl.tensor:
    return tl.reshape(x.load([start, group, 0]), [x.block_shape[0], x.block_shape[2]])


@triton.jit(do_not_specialize=["query_count"])
def _attend(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    v_tiles: tl.tensor_descriptor,
    k_tiles: tl.tensor_descriptor,
    tail_tiles: tl.tensor_descriptor,
    sinks: tl.tuple,
    firsts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    query_count: int,
    scale: float,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SINK_KEYS: tl.constexpr,
    D: tl.constexpr,
    D1: tl.constexpr,
    D2: tl.constexpr,
    DV: tl.constexpr,
    BV: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`q`, `v` and each of the key's one or two parts are `strided`."""
    head = tl.program_id(0) % HEADS
    group = head // (HEADS // GROUPS)
    block = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS  # Late queries see most keys, so they start first.
    wanted = block * BM + tl.arange(0, BM)
    queries = tl.minimum(wanted, query_count - 1)
    scale *= LOG2_E
    await_inputs(PDL)
    first, end = tl.load(firsts + queries), tl.load(ends + queries)
    query = load_head(_heads(q, queries, head), None, D, D1, D2)
    state = empty_state(BM, BV)
    state = attend_sinks(state, query, sinks, head + queries * 0, group, scale, SINK_KEYS, GROUPS, D, D1, D2, DV, BN)

    # Tiles count from the first key that any query sees. All queries see those from `inner` to `outer` whole.
    origin, stop = tl.min(first), tl.max(end)
    tiles = tl.cdiv(stop - origin, BN)
    inner = tl.minimum(tl.cdiv(tl.max(first) - origin, BN), tiles)
    outer = tl.maximum(tl.maximum(tl.min(end) - origin, 0) // BN, inner)
    lanes = tl.arange(0, BN)
    for tile in range(inner, outer):
        start = origin + tile * BN
        if v_tiles is None:
            key, value = _load_tile(k, v, start, lanes, group, None, D, D1, D2, DV, BV)
        else:
            key = (_copy_tile(k_tiles, start, group),)
            if D2 > 0:
                key += (_copy_tile(tail_tiles, start, group % tail_tiles.shape[1]),)
            value = _copy_tile(v_tiles, start, group)
        state = attend_tile(state, query, key, value, None, scale)
    for edge in range(0, tiles - (outer - inner)):
        position = origin + tl.where(edge < inner, edge, edge + outer - inner) * BN
        keys = position + lanes
        key, value = _load_tile(k, v, position, lanes, group, keys < stop, D, D1, D2, DV, BV)
        visible = (first[:, None] <= keys[None, :]) & (keys[None, :] < end[:, None])
        state = attend_tile(state, query, key, value, visible, scale)

    total, highest, weight = state
    weight = tl.where(weight == 0, 1.0, weight)
    rows, channels = queries.to(tl.int64) * HEADS + head, tl.arange(0, BV)[None, :]
    tl.store(
        out + rows[:, None] * DV + channels, total / weight[:, None], (wanted < query_count)[:, None] & (channels < DV)
    )
    if log_sums is not None:
        tl.store(log_sums + rows, highest + tl.log2(weight), wanted < query_count)


def attention_tiling(head_bytes: int, device: Hardware) -> AttentionTiling:
    """For a key and a value that take `head_bytes` together."""
    if device.is_hopper and head_bytes <= 512:
        return AttentionTiling(64, 64, warps=4, stages=3)
    if device.is_hopper and head_bytes <= 1024:
        return AttentionTiling(128, 64 if head_bytes <= 640 else 32, warps=8, stages=3)
    if head_bytes <= 512:
        return AttentionTiling(64, 64, warps=4, stages=2)
    return AttentionTiling(32, 32 if head_bytes <= 1024 else 16, warps=4, stages=2)


def sink_operands(sinks: Sinks, dtype: torch.dtype) -> tuple[tuple, int]:
    """The `sinks` and `SINK_KEYS` of `attend_sinks`."""
    if sinks.keys is None or sinks.values is None:
        return (sinks.logits, None, None), 0
    return (sinks.logits, sinks.keys.to(dtype).contiguous(), sinks.values.to(dtype).contiguous()), len(sinks.keys)


def strided(x: Tensor) -> tuple[Tensor, int, int]:
    """[N, heads, size] as (pointer, token stride, head stride). A lone head serves every index."""
    x = with_contiguous_heads(x)
    return x, x.stride(0), x.stride(1) if x.shape[1] > 1 else 0


def attention_triton(
    q: Tensor, k: Keys, v: Tensor, ranges: KeyRanges, scale: float, sinks: Sinks, log_sums: Tensor | None = None
) -> Tensor:
    """Fills the float32 `log_sums` [N, H], if given, with each softmax's log2 of its denominator."""
    (count, heads, size), value_size = q.shape, v.shape[-1]
    out = torch.empty(count, heads, value_size, dtype=q.dtype, device=q.device)
    parts, value_tile = head_tiles(size), power_of_two(value_size, 16)
    queries, keys, warps, stages, _ = attention_tiling((sum(parts) + value_tile) * q.element_size(), hardware(q.device))
    sink_tensors, sink_keys = sink_operands(sinks, q.dtype)
    if isinstance(k, Tensor) or k[0].shape[-1] != parts[0]:
        k = joined_keys(k).split_with_sizes([parts[0], size - parts[0]] if parts[1] else [size], dim=-1)
    described: list[Any] = [None] * 3  # Triton 3.6 cannot launch with descriptors inside a tuple.
    if are_describable(v, *k):
        described[: 1 + len(k)] = map(lambda x, width: describe(x, keys, 1, width), (v, *k), (value_tile, *parts))
    launch(
        _attend, (ceil_div(count, queries) * heads,), q.device,
        strided(q), tuple(map(strided, k)), strided(v), *described, sink_tensors, ranges.first,
        ranges.end, out, log_sums, count, float(scale), heads, v.shape[1], sink_keys, size, *parts,
        value_size, value_tile, queries, keys, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
