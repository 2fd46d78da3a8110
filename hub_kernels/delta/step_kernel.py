"""A few tokens of the gated delta net. A program holds one head's state, which moves once.

Several tokens leave a state each, too much for one processor to write. Programs then take strips of a head, and
its norm, which needs them all, is a second launch.
"""

import torch
from torch import Tensor

from ..launch import await_inputs, launch, tl, triton
from ..operands import DeltaWeights
from ..rounding import ceil_div, power_of_two
from .chunks import softplus
from .inputs import DeltaInputs
from .mix_kernel import inverse_length

STRIP = 32  # value channels
NEAR, PER_WARP = tl.constexpr(8), tl.constexpr(16)  # the keys and values that a warp loads at once


@triton.jit
def _load_window(ring: tl.tuple, channels: tl.tensor, inside: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    """The convolution's last inputs. `ring` is (history, tokens so far, slots, channels in a slot)."""
    window: tl.tuple = ()
    for tap in tl.static_range(TAPS - 1):
        token = ring[1] + tap + 1 - TAPS
        window += (tl.load(ring[0] + token % ring[2] * ring[3] + channels, inside & (token >= 0), 0.0),)
    return window


@triton.jit
def _load_taps(conv: tl.tensor, channels: tl.tensor, inside: tl.tensor, TAPS: tl.constexpr) -> tl.tuple:
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(conv + channels * TAPS + tap, inside, 0.0),)
    return weights


@triton.jit
def _convolve(weights: tl.tuple, window: tl.tuple, new: tl.tensor) -> tl.tuple:
    """The SiLU of the convolution that ends at `new`, and the window after it."""
    window += (new.to(window[0].dtype) if len(window) else new,)
    total = tl.zeros(new.shape, tl.float32)
    for tap in tl.static_range(len(weights)):
        total += weights[tap].to(tl.float32) * window[tap].to(tl.float32)
    return total * tl.sigmoid(total), window[1:]


@triton.jit
def _load_token(inputs: tl.tuple, strides: tl.tuple, token: int, offsets: tl.tuple, inside: tl.tuple) -> tl.tuple:
    """(queries and keys, values, a, b)."""
    return (
        tl.load(inputs[0] + token * strides[0] + offsets[0], inside[0], 0.0),
        tl.load(inputs[0] + token * strides[0] + offsets[1], inside[1], 0.0),
        tl.load(inputs[1] + token * strides[1] + offsets[2]),
        tl.load(inputs[2] + token * strides[2] + offsets[2]),
    )


@triton.jit
def _by_key(x: tl.tensor) -> tl.tensor:
    return tl.trans(tl.reshape(x, [x.shape[0] // NEAR, NEAR]))[:, None, :, None]


@triton.jit
def _sum_over_keys(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 2), 0)


@triton.jit
def _load_gates(gating: tl.tuple, token: int, head: int, lanes: tl.tensor, DV: tl.constexpr) -> tl.tensor:
    """silu(z) times the norm's weight. `gating` is (z, its stride, that weight, the norm's eps)."""
    z = tl.load(gating[0] + token * gating[1] + head * DV + lanes, lanes < DV, 0.0).to(tl.float32)
    return z * tl.sigmoid(z) * tl.load(gating[2] + lanes, lanes < DV, 0.0).to(tl.float32)


@triton.jit
def _normalize(x: tl.tensor, gating: tl.tuple, DV: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / DV + gating[3])


@triton.jit(do_not_specialize=["history_slots", "state_slots"])
def _delta_step(
    inputs: tl.tuple,
    strides: tl.tuple,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    gating: tl.tuple,
    lengths: tl.tensor,
    history: tl.tensor,
    states: tl.tensor,
    readings: tl.tensor,
    history_slots: int,
    state_slots: int,
    TOKENS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    TAPS: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    strips: tl.constexpr = (DV + BV - 1) // BV
    head, first, row = tl.program_id(0) // strips, tl.program_id(0) % strips * BV, tl.program_id(1).to(tl.int64)
    key_lanes, value_lanes = tl.arange(0, BK), first + tl.arange(0, BV)
    qk_channels = (tl.arange(0, 2)[:, None] * KEY_HEADS + head // (HEADS // KEY_HEADS)) * DK + key_lanes[None, :]
    columns = head * DV + value_lanes
    offsets = (qk_channels, 2 * KEY_HEADS * DK + columns, head)
    inside = (key_lanes[None, :] < DK, value_lanes < DV)
    length = tl.load(lengths + row)
    history += row * history_slots * CHANNELS
    # Shaped so that each warp holds whole columns, and sums over keys need no shared memory.
    keys = tl.arange(0, NEAR)[:, None, None, None] + NEAR * tl.arange(0, BK // NEAR)[None, None, :, None]
    warp_starts = first + PER_WARP * tl.arange(0, BV // PER_WARP)
    values = warp_starts[None, :, None, None] + tl.arange(0, PER_WARP)[None, None, None, :]
    states += (row * state_slots * HEADS + head) * DK * DV
    entries, in_state = keys * DV + values, (keys < DK) & (values < DV)
    state = tl.load(states + length % state_slots * (HEADS * DK * DV) + entries, in_state, 0.0)
    ring = (history, length, history_slots, CHANNELS)
    qk_window = _load_window(ring, offsets[0], inside[0], TAPS)
    v_window = _load_window(ring, offsets[1], inside[1], TAPS)
    log_rate, bias = tl.load(a_log + head), tl.load(dt_bias + head)
    v_weights, qk_weights = _load_taps(conv, offsets[1], inside[1], TAPS), _load_taps(conv, offsets[0], inside[0], TAPS)

    await_inputs(PDL)
    following = _load_token(inputs, strides, row * TOKENS, offsets, inside)
    for offset in range(TOKENS):
        token = row * TOKENS + offset
        new_qk, new_v, a, b = following
        if strips == 1:
            gates = _load_gates(gating, token, head, value_lanes, DV)
        if offset + 1 < TOKENS:
            following = _load_token(inputs, strides, token + 1, offsets, inside)
        # Programs that share a key head write the same numbers, into slots that none of them reads.
        slot = history + (length + offset) % history_slots * CHANNELS
        tl.store(slot + offsets[0], new_qk, inside[0])
        tl.store(slot + offsets[1], new_v, inside[1])
        qk, qk_window = _convolve(qk_weights, qk_window, new_qk)
        v, v_window = _convolve(v_weights, v_window, new_v)
        q, k = tl.split(tl.trans(qk * inverse_length(qk)))
        q, k, v = _by_key(q), _by_key(k), tl.reshape(v, [BV // PER_WARP, PER_WARP])
        state *= tl.exp(-tl.exp(log_rate.to(tl.float32)) * softplus(a.to(tl.float32) + bias.to(tl.float32)))
        state += k * (tl.sigmoid(b.to(tl.float32)) * (v - _sum_over_keys(state * k)))[None, :, None, :]
        tl.store(states + (length + offset + 1) % state_slots * (HEADS * DK * DV) + entries, state, in_state)
        result = tl.reshape(_sum_over_keys(state * q), [BV]) * DK**-0.5
        if strips == 1:
            result = _normalize(result, gating, DV) * gates
        tl.store(readings + token * (HEADS * DV) + columns, result, inside[1])


@triton.jit
def _finish(
    readings: tl.tensor, gating: tl.tuple, out: tl.tensor, DV: tl.constexpr, BV: tl.constexpr, PDL: tl.constexpr
) -> None:
    token, head, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BV)
    places, inside = (token * tl.num_programs(1) + head) * DV + lanes, lanes < DV
    await_inputs(PDL)
    gates = _load_gates(gating, token, head, lanes, DV)
    tl.store(out + places, _normalize(tl.load(readings + places, inside, 0.0), gating, DV) * gates, inside)


def delta_step_triton(
    inputs: DeltaInputs, weights: DeltaWeights, lengths: Tensor, history: Tensor, states: Tensor
) -> Tensor:
    (rows, state_slots, heads, key_size, value_size), device = states.shape, states.device
    qkv, z, a, b = inputs
    tokens, whole = len(qkv) // rows, power_of_two(value_size, PER_WARP.value)
    width = whole if tokens == 1 else min(whole, STRIP)
    gating, out = (z, z.stride(0), weights.norm, float(weights.eps)), torch.empty(z.shape, dtype=z.dtype, device=device)
    readings = out if width == whole else torch.empty_like(out, dtype=torch.float32)
    launch(
        _delta_step, (heads * ceil_div(value_size, width), rows), device,
        (qkv, a, b), (qkv.stride(0), a.stride(0), b.stride(0)), weights.conv.contiguous(), weights.a_log,
        weights.dt_bias, gating, lengths, history, states, readings, history.shape[1], state_slots,
        tokens, weights.key_heads, heads, key_size, value_size, weights.conv.shape[1],
        power_of_two(key_size, NEAR.value), width, num_warps=width // PER_WARP.value, num_stages=1,
    )  # fmt: skip
    if width < whole:
        launch(_finish, (len(z), heads), device, readings, gating, out, value_size, whole, num_warps=1)
    return out
