"""Split-KV attention for a few new tokens, with their norms, rotation and cache writes.

A program serves the query heads of one key head. With several splits, split 0 takes the sinks and the new
tokens, and the others share the cached ones. The shares depend on the length alone, never on the cache's
capacity, so equal requests give equal bits.
"""

import torch
from torch import Tensor

from ..attention.kernel import sink_operands, strided
from ..attention.tiles import (
    LOG2_E,
    NO_SCORE,
    AttentionTiling,
    attend_sinks,
    attend_tile,
    empty_state,
    head_tiles,
    load_channels,
    load_head,
)
from ..launch import Hardware, await_inputs, hardware, launch, tl, triton
from ..norm.kernel import norm_operands
from ..rotary.kernel import load_rotated, rotation_operands
from ..rounding import ceil_div, power_of_two
from .inputs import AttentionStep

MAX_SPLITS = 64
SHORT_WINDOW = 256  # One program reads this many keys sooner than a second kernel could merge them.
MERGE_CHANNELS = 64


@triton.jit
def _shares(length: int, offset: int, WINDOW: tl.constexpr, SPLITS: tl.constexpr, BN: tl.constexpr) -> tl.tuple:
    """(the first cached token that new token `offset` sees, tokens per split)."""
    first = length * 0
    if WINDOW is not None:
        first = tl.minimum(tl.maximum(length + offset + 1 - WINDOW, 0), length)
    return first, tl.maximum(tl.cdiv(length - first, BN * (SPLITS - 1 if SPLITS > 1 else 1)), 1) * BN


@triton.jit
def _load_cached(
    keys: tl.tensor,
    values: tl.tensor,
    index: tl.tensor,
    end: int,
    capacity: int,
    SIZES: tl.constexpr,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    slots = index if WINDOW is None else index % capacity
    key = load_head(keys + slots * SIZES[0], index < end, SIZES[0], SIZES[1], SIZES[2])
    if values is not None:
        return key, load_channels(values + slots * SIZES[3], index < end, 0, SIZES[4], SIZES[3])
    elif SIZES[3] == SIZES[1]:
        return key, key[0]
    else:
        return key, load_channels(keys + slots * SIZES[0], index < end, 0, SIZES[4], SIZES[3])


@triton.jit
def _load_new(
    heads: tl.tensor, tokens: tl.tensor, tables: tl.tuple, norm: tl.tuple, LAYOUT: tl.constexpr, SIZES: tl.constexpr
) -> tl.tuple:
    dtype: tl.constexpr = heads.dtype.element_ty
    first = load_rotated(heads, tokens, tables, norm, LAYOUT, 0, SIZES[1]).to(dtype)
    if SIZES[2] == 0:
        return (first,)
    else:
        return first, load_rotated(heads, tokens, tables, norm, LAYOUT, SIZES[1], SIZES[2]).to(dtype)


@triton.jit
def _store_row(row: tl.tensor, tile: tl.tensor, is_chosen: tl.tensor, FIRST: tl.constexpr, SIZE: tl.constexpr) -> None:
    channels = FIRST + tl.arange(0, tile.shape[1])[None, :]
    tl.store(row + channels + tl.zeros([tile.shape[0], 1], tl.int32), tile, is_chosen[:, None] & (channels < SIZE))


@triton.jit
def _store_result(
    result: tl.tensor,
    out: tl.tensor,
    gate: tl.tuple,
    token: int,
    heads: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    HEADS: tl.constexpr,
    DV: tl.constexpr,
) -> None:
    if gate is not None:
        result *= tl.sigmoid(tl.load(gate[0] + token * gate[1] + heads * gate[2] + channels, inside).to(tl.float32))
    tl.store(out + (token * HEADS + heads) * DV + channels, result, inside)


@triton.jit(do_not_specialize=["capacity"])
def _attend_step(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    gate: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    tables: tl.tuple,
    q_norm: tl.tuple,
    k_norm: tl.tuple,
    sinks: tl.tuple,
    out: tl.tensor,
    statistics: tl.tensor,
    capacity: int,
    scale: float,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SINK_KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    LAYOUT: tl.constexpr,
    SIZES: tl.constexpr,
    SPLITS: tl.constexpr,
    BH: tl.constexpr,
    BN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`q`, `k`, `v` and `gate` are (pointer, token stride, head stride). `SIZES` is (D, D1, D2, DV, DV's tile)."""
    D: tl.constexpr = SIZES[0]
    DV: tl.constexpr = SIZES[3]
    per_group: tl.constexpr = HEADS // GROUPS
    token, split = tl.program_id(0), tl.program_id(2)
    group, head_block = tl.program_id(1) % GROUPS, tl.program_id(1) // GROUPS
    row, offset = token // TOKENS, token % TOKENS
    length = tl.load(lengths + row)
    start, share = _shares(length, offset, WINDOW, SPLITS, BN)
    end = length
    if SPLITS > 1:
        start += tl.maximum(split - 1, 0) * share
        end = tl.where(split == 0, start, tl.minimum(start + share, length))
        if (split > 0) & (start >= end):
            return
    first_slot = (row * GROUPS + group).to(tl.int64) * capacity
    keys += first_slot * D
    if values is not None:
        values += first_slot * DV
    lanes = tl.arange(0, BN)
    key, value = _load_cached(keys, values, start + lanes, end, capacity, SIZES, WINDOW)

    await_inputs(PDL)
    in_group = head_block * BH + tl.arange(0, BH)
    heads = group * per_group + tl.minimum(in_group, per_group - 1)
    query = _load_new(q[0] + token * q[1] + heads * q[2], token + tl.arange(0, 1), tables, q_norm, LAYOUT, SIZES)
    scale *= LOG2_E
    state = empty_state(BH, SIZES[4])
    if split == 0:
        fresh = tl.arange(0, 16)
        fresh_tokens = row * TOKENS + tl.minimum(fresh, TOKENS - 1)
        new_key = _load_new(k[0] + fresh_tokens * k[1] + group * k[2], fresh_tokens, tables, k_norm, LAYOUT, SIZES)
        new_value = load_channels(v[0] + fresh_tokens * v[1] + group * v[2], None, 0, SIZES[4], DV)
        slot, is_mine = (length + offset) % capacity, (fresh == offset) & (head_block == 0)
        for part in tl.static_range(len(new_key)):
            _store_row(keys + slot * D, new_key[part], is_mine, part * SIZES[1], D)
        if values is not None:
            _store_row(values + slot * DV, new_value, is_mine, 0, DV)
        visible = fresh <= offset
        if WINDOW is not None:
            visible &= offset - fresh < WINDOW
        state = attend_sinks(state, query, sinks, heads, group, scale, SINK_KEYS, GROUPS, D, SIZES[1], SIZES[2], DV, BN)
        state = attend_tile(state, query, new_key, new_value, visible[None, :], scale)
    if start < end:
        state = attend_tile(state, query, key, value, (start + lanes < end)[None, :], scale)
    for position in range(start + BN, end, BN):
        later_key, later_value = _load_cached(keys, values, position + lanes, end, capacity, SIZES, WINDOW)
        state = attend_tile(state, query, later_key, later_value, (position + lanes < end)[None, :], scale)

    total, highest, weight = state
    channels = tl.arange(0, SIZES[4])[None, :]
    inside = (in_group < per_group)[:, None] & (channels < DV)
    if SPLITS == 1:
        _store_result(total / weight[:, None], out, gate, token, heads[:, None], channels, inside, HEADS, DV)
    else:
        places = (token * HEADS + heads) * SPLITS + split
        tl.store(out + places[:, None] * DV + channels, total / weight[:, None], inside)
        tl.store(statistics + places, highest + tl.log2(weight), in_group < per_group)


@triton.jit
def _merge_splits(
    parts: tl.tensor,
    statistics: tl.tensor,
    lengths: tl.tensor,
    gate: tl.tuple,
    out: tl.tensor,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    DV: tl.constexpr,
    SPLITS: tl.constexpr,
    BN: tl.constexpr,
    BV: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, head = tl.program_id(0), tl.program_id(1)
    channels = tl.program_id(2) * BV + tl.arange(0, BV)
    length = tl.load(lengths + token // TOKENS)
    first, share = _shares(length, token % TOKENS, WINDOW, SPLITS, BN)
    splits = tl.arange(0, SPLITS)[:, None]
    is_used = splits <= tl.cdiv(length - first, share)
    places = (token * HEADS + head) * SPLITS + splits
    await_inputs(PDL)
    log_sums = tl.load(statistics + places, is_used, NO_SCORE)
    results = tl.load(parts + places * DV + channels[None, :], is_used & (channels < DV)[None, :], 0.0)
    weights = tl.exp2(log_sums - tl.max(log_sums, 0)[None, :])
    result = tl.sum(results * weights, 0) / tl.sum(weights, 0)
    _store_result(result, out, gate, token, head, channels, channels < DV, HEADS, DV)


def step_tiling(
    programs: int, per_group: int, head_bytes: int, window: int | None, device: Hardware
) -> AttentionTiling:
    """`programs` counts tokens times key heads."""
    if device.is_hopper and per_group >= 64 and 1024 < head_bytes <= 1280:
        # Latent attention is bound by its products, and Hopper's fast ones take 64 heads. The splits make one wave.
        fitting = device.processors // (programs * ceil_div(per_group, 64))
        splits = min(1 << (fitting.bit_length() - 1), MAX_SPLITS) if fitting >= 4 else 1
        return AttentionTiling(64, 32, warps=8, stages=3, splits=splits)
    heads = min(power_of_two(per_group, 16), 32)
    wanted = device.processors * 3 // 2
    if head_bytes > 640:  # One such program fills a processor.
        wanted = device.processors
        keys = 16 if not device.is_hopper else 64 if head_bytes <= 1024 and programs > 4 else 32
    else:
        keys = 128 if head_bytes <= 256 and programs <= 4 * device.processors else 64
    splits = min(power_of_two(ceil_div(wanted, programs * ceil_div(per_group, heads))), MAX_SPLITS)
    if splits <= 2 or (window is not None and window <= SHORT_WINDOW):
        splits = 1
    stages = 3 if device.is_hopper and head_bytes <= 1280 else 2
    return AttentionTiling(heads, keys, 4 if head_bytes <= 640 else 8, stages, splits)


def attention_step_triton(step: AttentionStep) -> Tensor:
    (count, heads, size), (rows, groups, capacity, _) = step.q.shape, step.keys.shape
    device, dtype, value_size, tokens = step.q.device, step.keys.dtype, step.value_size, count // rows
    sizes = (size, *head_tiles(size), value_size, power_of_two(value_size, 16))
    is_shared = step.values is None and value_size == sizes[1]
    head_bytes = (sizes[1] + sizes[2] + (0 if is_shared else sizes[4])) * step.keys.element_size()
    per_group = heads // groups
    head_block, keys, warps, stages, splits = step_tiling(
        count * groups, per_group, head_bytes, step.window, hardware(device)
    )
    out = parts = torch.empty(count, heads, value_size, dtype=dtype, device=device)
    statistics = None
    if splits > 1:
        parts = torch.empty(count, heads, splits, value_size, dtype=torch.float32, device=device)
        statistics = torch.empty(count, heads, splits, dtype=torch.float32, device=device)
    tables, layout = rotation_operands(step.rotation, size)
    sinks, sink_keys = sink_operands(step.sinks, dtype)
    q, k, v = (strided(x.to(dtype)) for x in (step.q, step.k, step.k if step.v is None else step.v))
    gate = None if step.gate is None else strided(step.gate)
    launch(
        _attend_step, (count, groups * ceil_div(per_group, head_block), splits), device,
        q, k, v, gate, step.keys, step.values, step.lengths, tables, norm_operands(step.q_norm),
        norm_operands(step.k_norm), sinks, parts, statistics, capacity, float(step.scale),
        tokens, heads, groups, sink_keys, step.window, layout, sizes, splits, head_block, keys,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        channels = min(sizes[4], MERGE_CHANNELS)
        launch(
            _merge_splits, (count, heads, ceil_div(value_size, channels)), device,
            parts, statistics, step.lengths, gate, out, tokens, heads, step.window, value_size, splits, keys, channels,
            num_warps=max(1, splits // 16),
        )  # fmt: skip
    return out
