"""From the gradients of the tiles of queries, keys and values back to the convolution's inputs and weights."""

from ..launch import await_inputs, tl, triton
from ..norm.backward import through_norm
from .chunks import chunk_and_head, load_gates, load_place, tile_at
from .mix_kernel import convolve, inverse_length, key_channels, load_tap, tap_weights, value_channels


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    share = tl.sigmoid(x)
    return share * (1 + x * (1 - share))


@triton.jit
def _store_sum_grad(
    grad: tl.tensor, source: tl.tuple, place: tl.tuple, lanes: tl.tuple, outputs: tl.tuple, chunk: int, S: tl.constexpr
) -> None:
    _, first, length, positions = place
    channels, inside = lanes
    is_there = (positions < length)[:, None] & inside[None, :]
    tl.store(outputs[0] + (first + positions)[:, None] * S.channels + channels[None, :], grad, is_there)
    if outputs[1] is not None:
        for tap in range(S.taps):
            total = tl.sum(grad * load_tap(source, place, channels, inside, tap, S), 0)
            tl.store(outputs[1] + (chunk * S.channels + channels) * S.taps + tap, total, inside)


@triton.jit
def mix_backward(
    source: tl.tuple,
    places: tl.tensor,
    gates: tl.tensor,
    grads: tl.tuple,
    outputs: tl.tuple,
    S: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`outputs` are the gradients of the convolution's sums [N, channels] and, by chunk or None, of its weights."""
    SHARING: tl.constexpr = S.heads // S.key_heads
    chunk, slot = chunk_and_head(2 * S.key_heads + S.heads)
    await_inputs(PDL)
    place = load_place(places, chunk, S)
    if slot < 2 * S.key_heads:
        key_lanes = key_channels(slot, S)
        sums = convolve(source, place, *key_lanes, S)
        grad = tl.zeros_like(sums)
        for share in range(SHARING):
            own = chunk * (2 * S.heads) + slot * SHARING + share
            grad += tl.load(tile_at(grads.qk, own, S.chunk, S.key_tile)).to(tl.float32)
        x = sums * tl.sigmoid(sums)
        factor = inverse_length(x)
        grad = through_norm(grad, x * factor, factor, 1) * tl.where(slot < S.key_heads, S.key_size**-0.5, 1.0)
        _store_sum_grad(grad * silu_slope(sums), source, place, key_lanes, outputs, chunk, S)
    else:
        head = slot - 2 * S.key_heads
        value_lanes = value_channels(head, S)
        _, _, strength = load_gates(gates, chunk * S.heads + head, S)
        v_grad = tl.load(tile_at(grads.targets, chunk * S.heads + head, S.chunk, S.value_tile)) * strength[:, None]
        v_grad *= silu_slope(convolve(source, place, *value_lanes, S))
        _store_sum_grad(v_grad, source, place, value_lanes, outputs, chunk, S)


@triton.jit
def _input_grad(
    sum_grads: tl.tensor, conv: tl.tensor, positions: tl.tensor, length: int, channels: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """`sum_grads` points at the sequence's first token. Negative positions are its history."""
    inside = channels < S.channels
    total = tl.zeros([positions.shape[0], channels.shape[0]], tl.float32)
    for tap in tl.static_range(tl.constexpr(S.taps)):
        later = (positions + (S.taps - 1 - tap)).to(tl.int64)[:, None]
        is_there = (later >= 0) & (later < length) & inside[None, :]
        grad = tl.load(sum_grads + later * S.channels + channels[None, :], is_there, 0.0)
        total += grad.to(tl.float32) * tap_weights(conv, channels, inside, tap, S.taps)
    return total


@triton.jit
def convolve_backward(
    places: tl.tensor,
    sum_grads: tl.tensor,
    conv: tl.tensor,
    qkv_grad: tl.tensor,
    history_grad: tl.tensor,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    chunk, strip = chunk_and_head((S.channels + WIDTH - 1) // WIDTH)
    channels = strip * WIDTH + tl.arange(0, WIDTH)
    inside = (channels < S.channels)[None, :]
    await_inputs(PDL)
    sequence, first, length, positions = load_place(places, chunk, S)
    sum_grads += first * S.channels
    grad = _input_grad(sum_grads, conv, positions, length, channels, S)
    rows = qkv_grad + (first + positions)[:, None] * S.channels
    tl.store(rows + channels[None, :], grad, (positions < length)[:, None] & inside)
    if history_grad is not None:
        before = tl.arange(0, triton.next_power_of_2(S.taps)) + (1 - S.taps)
        earlier_grad = _input_grad(sum_grads, conv, before, length, channels, S)
        slots = history_grad + ((sequence + 1) * (S.taps - 1) + before)[:, None] * S.channels
        tl.store(slots + channels[None, :], earlier_grad, (before < 0)[:, None] & inside & (tl.min(positions) == 0))
