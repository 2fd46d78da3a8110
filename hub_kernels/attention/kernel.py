"""Flash attention over key ranges."""

import torch
from torch import Tensor

from ..descriptors import are_describable, describe
from ..launch import Hardware, await_inputs, ceil_div, hardware, launch, power_of_two, tl, triton
from ..operands import Sinks
from ..rotary.kernel import with_contiguous_heads
from .ranges import KeyRanges
from .tiles import LOG2_E, AttentionTiling, attend_sinks, attend_tile, empty_state, head_tiles, load_channels, load_head


@triton.jit(do_not_specialize=["query_count"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    sinks: tl.tuple,
    firsts: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    strides: tl.tuple,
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
    head = tl.program_id(0) % HEADS
    group = head // (HEADS // GROUPS)
    block = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS  # Late queries see most keys, so they start first.
    wanted = block * BM + tl.arange(0, BM)
    queries = tl.minimum(wanted, query_count - 1)
    scale *= LOG2_E
    await_inputs(PDL)
    first, end = tl.load(firsts + queries), tl.load(ends + queries)
    query = load_head(q + queries.to(tl.int64) * strides[0] + head * strides[1], None, D, D1, D2)
    state = empty_state(BM, BV)
    state = attend_sinks(state, query, sinks, head + queries * 0, group, scale, SINK_KEYS, GROUPS, D, D1, D2, DV, BN)

    # Tiles count from the first key that any query sees. All queries see those from `inner` to `outer` whole.
    origin, stop = tl.min(first), tl.max(end)
    tiles = tl.cdiv(stop - origin, BN)
    inner = tl.minimum(tl.cdiv(tl.max(first) - origin, BN), tiles)
    outer = tl.maximum(tl.maximum(tl.min(end) - origin, 0) // BN, inner)
    lanes = tl.arange(0, BN)
    k_rows, v_rows = k + group * strides[3] + lanes * strides[2], v + group * strides[5] + lanes * strides[4]
    for tile in range(inner, outer):
        start = origin + tile * BN
        if k_tiles is None:
            key = load_head(k_rows + start.to(tl.int64) * strides[2], None, D, D1, D2)
            value = load_channels(v_rows + start.to(tl.int64) * strides[4], None, 0, BV, DV)
        else:
            key = (tl.reshape(k_tiles.load([start, group, 0]), [BN, D1]),)
            value = tl.reshape(v_tiles.load([start, group, 0]), [BN, BV])
        state = attend_tile(state, query, key, value, None, scale)
    for edge in range(0, tiles - (outer - inner)):
        position = origin + tl.where(edge < inner, edge, edge + outer - inner) * BN
        keys = position + lanes
        key = load_head(k_rows + position.to(tl.int64) * strides[2], keys < stop, D, D1, D2)
        value = load_channels(v_rows + position.to(tl.int64) * strides[4], keys < stop, 0, BV, DV)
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


def attention_triton(
    q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, scale: float, sinks: Sinks, log_sums: Tensor | None = None
) -> Tensor:
    """Fills the float32 `log_sums` [N, H], if given, with each softmax's log2 of its denominator."""
    q, k, v = map(with_contiguous_heads, (q, k, v))
    (count, heads, size), value_size = q.shape, v.shape[-1]
    out = torch.empty(count, heads, value_size, dtype=q.dtype, device=q.device)
    parts, value_tile = head_tiles(size), power_of_two(value_size, 16)
    queries, keys, warps, stages, _ = attention_tiling((sum(parts) + value_tile) * q.element_size(), hardware(q.device))
    sink_tensors, sink_keys = sink_operands(sinks, q.dtype)
    tiles = None, None
    if not parts[1] and are_describable(k, v):
        tiles = describe(k, keys, 1, parts[0]), describe(v, keys, 1, value_tile)
    launch(
        _attend, (ceil_div(count, queries) * heads,), q.device,
        q, k, v, *tiles, sink_tensors, ranges.first, ranges.end, out, log_sums,
        (*q.stride()[:2], *k.stride()[:2], *v.stride()[:2]), count, float(scale),
        heads, k.shape[1], sink_keys, size, *parts, value_size, value_tile, queries, keys,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
