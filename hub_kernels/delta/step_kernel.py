"""A few tokens of the gated delta net in one launch. A program holds one value head's state, which moves once."""

import torch
from torch import Tensor

from ..launch import await_inputs, launch, power_of_two, tl, triton
from ..operands import DeltaWeights
from .inputs import DeltaInputs


@triton.jit
def _convolve(
    rows: tl.tensor,
    stride: int,
    ring: tl.tuple,
    conv: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    TOKENS: tl.constexpr,
    BT: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """The part [BT, channels] of the convolution that comes from the new tokens, or from a `ring` (length, slots)."""
    total = tl.zeros([BT, channels.shape[0]], tl.float32)
    for tap in tl.static_range(TAPS):
        source = tl.arange(0, BT)[:, None] + tap + 1 - TAPS
        if ring is None:
            is_here = (source >= 0) & (source < TOKENS)
        else:
            is_here, source = (source < 0) & (ring[0] + source >= 0), (ring[0] + source) % ring[1]
        values = tl.load(rows + source * stride + channels[None, :], is_here & inside[None, :], 0.0)
        total += values.to(tl.float32) * tl.load(conv + channels * TAPS + tap, inside, 0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def _row(tile: tl.tensor, index: int) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, tile.shape[0])[:, None] == index, tile, 0.0), 0)


@triton.jit
def _silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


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
    history_slots: int,
    state_slots: int,
    eps: float,
    TOKENS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DK: tl.constexpr,
    DV: tl.constexpr,
    TAPS: tl.constexpr,
    BT: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * DK + HEADS * DV
    head, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    key_lanes, value_lanes, tokens = tl.arange(0, BK), tl.arange(0, BV), tl.arange(0, BT)
    q_channels = head // (HEADS // KEY_HEADS) * DK + key_lanes
    channels = (q_channels, q_channels + KEY_HEADS * DK, 2 * KEY_HEADS * DK + head * DV + value_lanes)
    inside = (key_lanes < DK, key_lanes < DK, value_lanes < DV)
    length = tl.load(lengths + row)
    history += row * history_slots * CHANNELS
    states += (row * state_slots * HEADS + head) * DK * DV + key_lanes[:, None] * DV + value_lanes[None, :]
    in_state = inside[0][:, None] & inside[2][None, :]
    state = tl.load(states + length % state_slots * (HEADS * DK * DV), in_state, 0.0)
    ring = (length, history_slots)
    q = _convolve(history, CHANNELS, ring, conv, channels[0], inside[0], TOKENS, BT, TAPS)
    k = _convolve(history, CHANNELS, ring, conv, channels[1], inside[1], TOKENS, BT, TAPS)
    v = _convolve(history, CHANNELS, ring, conv, channels[2], inside[2], TOKENS, BT, TAPS)
    rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    gains = tl.load(norm + value_lanes, inside[2], 0.0).to(tl.float32)

    await_inputs(PDL)
    qkv = inputs[0] + row * TOKENS * strides[0]
    q += _convolve(qkv, strides[0], None, conv, channels[0], inside[0], TOKENS, BT, TAPS)
    k += _convolve(qkv, strides[0], None, conv, channels[1], inside[1], TOKENS, BT, TAPS)
    v += _convolve(qkv, strides[0], None, conv, channels[2], inside[2], TOKENS, BT, TAPS)
    places = row * TOKENS + tl.minimum(tokens, TOKENS - 1)[:, None]
    z = tl.load(inputs[1] + places * strides[1] + head * DV + value_lanes[None, :], inside[2][None, :], 0.0)
    a = tl.load(inputs[2] + places * strides[2] + head).to(tl.float32) + bias
    strength = tl.sigmoid(tl.load(inputs[3] + places * strides[3] + head).to(tl.float32))
    decay = tl.exp(-rate * (tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))))
    gates = _silu(z.to(tl.float32)) * gains[None, :]
    q, k, v = _unit(_silu(q)) * DK**-0.5, _unit(_silu(k)), _silu(v)
    for offset in range(TOKENS):
        token, key = row * TOKENS + offset, _row(k, offset)[:, None]
        state *= _row(decay, offset)[None, :]
        state += key * (_row(strength, offset) * (_row(v, offset) - tl.sum(state * key, 0)))[None, :]
        result = tl.sum(state * _row(q, offset)[:, None], 0)
        result *= tl.rsqrt(tl.sum(result * result) / DV + eps) * _row(gates, offset)
        tl.store(out + (token * HEADS + head) * DV + value_lanes, result, inside[2])
        tl.store(states + (length + offset + 1) % state_slots * (HEADS * DK * DV), state, in_state)

    # Value heads that share a key head write the same numbers, into slots that no program reads.
    for part in tl.static_range(3):
        is_new = (tokens < TOKENS)[:, None] & inside[part][None, :]
        new = tl.load(qkv + tokens[:, None] * strides[0] + channels[part][None, :], is_new)
        tl.store(
            history + ((length + tokens) % history_slots)[:, None] * CHANNELS + channels[part][None, :], new, is_new
        )


def delta_step_triton(
    inputs: DeltaInputs, weights: DeltaWeights, lengths: Tensor, history: Tensor, states: Tensor
) -> Tensor:
    rows, state_slots, heads, key_size, value_size = states.shape
    tokens, device = len(inputs.qkv) // rows, states.device
    out = torch.empty(inputs.z.shape, dtype=inputs.z.dtype, device=device)
    tiles = power_of_two(key_size), power_of_two(value_size)
    launch(
        _delta_step, (heads, rows), device,
        tuple(inputs), tuple(x.stride(0) for x in inputs), weights.conv.contiguous(), weights.a_log, weights.dt_bias,
        weights.norm, lengths, history, states, out, history.shape[1], state_slots, float(weights.eps),
        tokens, weights.key_heads, heads, key_size, value_size, weights.conv.shape[1], power_of_two(tokens), *tiles,
        num_warps=max(1, tiles[0] * tiles[1] // 2048), num_stages=1,
    )  # fmt: skip
    return out
