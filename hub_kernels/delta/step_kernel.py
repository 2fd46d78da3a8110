"""A few tokens of the gated delta net in one launch. A program holds one value head's state, which moves once."""

import torch
from torch import Tensor

from ..launch import await_inputs, launch, power_of_two, tl, triton
from ..operands import DeltaWeights
from .chunks import softplus
from .inputs import DeltaInputs
from .mix_kernel import inverse_length

NEAR, STRIP = tl.constexpr(8), tl.constexpr(16)  # the keys and values that a warp loads at once


@triton.jit
def _open_window(
    ring: tl.tuple, conv: tl.tensor, channels: tl.tensor, inside: tl.tensor, TAPS: tl.constexpr
) -> tl.tuple:
    """The convolution's weights and its last inputs. `ring` is (history, tokens so far, slots, channels in a slot)."""
    weights, window = (), ()
    for tap in tl.static_range(TAPS):
        weights += (tl.load(conv + channels * TAPS + tap, inside, 0.0).to(tl.float32),)
    for tap in tl.static_range(TAPS - 1):
        token = ring[1] + tap + 1 - TAPS
        window += (tl.load(ring[0] + token % ring[2] * ring[3] + channels, inside & (token >= 0), 0.0).to(tl.float32),)
    return weights, window


@triton.jit
def _convolve(weights: tl.tuple, window: tl.tuple, new: tl.tensor) -> tl.tuple:
    """The SiLU of the convolution that ends at `new`, and the window after it."""
    window += (new.to(tl.float32),)
    total = weights[0] * window[0]
    for tap in tl.static_range(1, len(weights)):
        total += weights[tap] * window[tap]
    return total * tl.sigmoid(total), window[1:]


@triton.jit
def _load_token(inputs: tl.tuple, strides: tl.tuple, token: int, offsets: tl.tuple, inside: tl.tuple) -> tl.tuple:
    """(queries and keys, values, z, a, b)."""
    return (
        tl.load(inputs[0] + token * strides[0] + offsets[0], inside[0], 0.0),
        tl.load(inputs[0] + token * strides[0] + offsets[1], inside[1], 0.0),
        tl.load(inputs[1] + token * strides[1] + offsets[2], inside[1], 0.0),
        tl.load(inputs[2] + token * strides[2] + offsets[3]),
        tl.load(inputs[3] + token * strides[3] + offsets[3]),
    )


@triton.jit
def _by_key(x: tl.tensor) -> tl.tensor:
    return tl.trans(tl.reshape(x, [x.shape[0] // NEAR, NEAR]))[:, None, :, None]


@triton.jit
def _sum_over_keys(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 2), 0)


@triton.jit(do_not_specialize=["history_slots", "state_slots"])
def _delta_step(
    inputs: tl.tuple,
    strides: tl.tuple,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm: tl.tensor,
    lengths: tl.tensor,
    history: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    token_count: int,
    history_slots: int,
    state_slots: int,
    eps: float,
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
    head, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    key_lanes, value_lanes = tl.arange(0, BK), tl.arange(0, BV)
    qk_channels = (tl.arange(0, 2)[:, None] * KEY_HEADS + head // (HEADS // KEY_HEADS)) * DK + key_lanes[None, :]
    columns = head * DV + value_lanes
    offsets = (qk_channels, 2 * KEY_HEADS * DK + columns, columns, head)
    inside = (key_lanes[None, :] < DK, value_lanes < DV)
    length = tl.load(lengths + row)
    history += row * history_slots * CHANNELS
    # Shaped so that each warp holds whole columns, and sums over keys need no shared memory.
    keys = tl.arange(0, NEAR)[:, None, None, None] + NEAR * tl.arange(0, BK // NEAR)[None, None, :, None]
    values = STRIP * tl.arange(0, BV // STRIP)[None, :, None, None] + tl.arange(0, STRIP)[None, None, None, :]
    states += (row * state_slots * HEADS + head) * DK * DV
    entries, in_state = keys * DV + values, (keys < DK) & (values < DV)
    state = tl.load(states + length % state_slots * (HEADS * DK * DV) + entries, in_state, 0.0)
    ring = (history, length, history_slots, CHANNELS)
    qk_weights, qk_window = _open_window(ring, conv, offsets[0], inside[0], TAPS)
    v_weights, v_window = _open_window(ring, conv, offsets[1], inside[1], TAPS)
    rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    gains = tl.load(norm + value_lanes, inside[1], 0.0).to(tl.float32)

    await_inputs(PDL)
    following = _load_token(inputs, strides, row * token_count, offsets, inside)
    for offset in range(token_count):
        token = row * token_count + offset
        new_qk, new_v, z, a, b = following
        if offset + 1 < token_count:
            following = _load_token(inputs, strides, token + 1, offsets, inside)
        # Value heads that share a key head write the same numbers, into slots that no program reads.
        slot = history + (length + offset) % history_slots * CHANNELS
        tl.store(slot + offsets[0], new_qk, inside[0])
        tl.store(slot + offsets[1], new_v, inside[1])
        qk, qk_window = _convolve(qk_weights, qk_window, new_qk)
        v, v_window = _convolve(v_weights, v_window, new_v)
        q, k = tl.split(tl.trans(qk * inverse_length(qk)))
        state *= tl.exp(-rate * softplus(a.to(tl.float32) + bias))
        q, k, v = _by_key(q), _by_key(k), tl.reshape(v, [BV // STRIP, STRIP])
        state += k * (tl.sigmoid(b.to(tl.float32)) * (v - _sum_over_keys(state * k)))[None, :, None, :]
        tl.store(states + (length + offset + 1) % state_slots * (HEADS * DK * DV) + entries, state, in_state)
        result, z = tl.reshape(_sum_over_keys(state * q), [BV]) * DK**-0.5, z.to(tl.float32)
        result *= tl.rsqrt(tl.sum(result * result) / DV + eps) * gains * z * tl.sigmoid(z)
        tl.store(out + token * (HEADS * DV) + columns, result, inside[1])


def delta_step_triton(
    inputs: DeltaInputs, weights: DeltaWeights, lengths: Tensor, history: Tensor, states: Tensor
) -> Tensor:
    rows, state_slots, heads, key_size, value_size = states.shape
    tokens, device = len(inputs.qkv) // rows, states.device
    out = torch.empty(inputs.z.shape, dtype=inputs.z.dtype, device=device)
    tiles = power_of_two(key_size, NEAR.value), power_of_two(value_size, STRIP.value)
    launch(
        _delta_step, (heads, rows), device,
        tuple(inputs), tuple(x.stride(0) for x in inputs), weights.conv.contiguous(), weights.a_log, weights.dt_bias,
        weights.norm, lengths, history, states, out, tokens, history.shape[1], state_slots, float(weights.eps),
        weights.key_heads, heads, key_size, value_size, weights.conv.shape[1], *tiles,
        num_warps=tiles[1] // STRIP.value, num_stages=1,
    )  # fmt: skip
    return out
