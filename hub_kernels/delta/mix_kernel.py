"""The convolution, its SiLU and the normalisation of queries and keys, from tokens to tiles."""

from ..launch import await_inputs, tl, triton
from .chunks import chunk_and_head, load_place, tile_at


@triton.jit
def load_tap(
    source: tl.tuple, place: tl.tuple, channels: tl.tensor, inside: tl.tensor, tap: int, S: tl.constexpr
) -> tl.tensor:
    """What each row multiplies by weight `tap`. `source` is (qkv, its stride, history, weights)."""
    sequence, first, length, positions = place
    earlier = positions + (tap + 1 - S.taps)
    new = source[0] + (first + earlier)[:, None] * source[1]
    old = source[2] + ((sequence + 1) * (S.taps - 1) + earlier)[:, None] * S.channels
    rows = tl.where((earlier >= 0)[:, None], new, old)
    return tl.load(rows + channels[None, :], (positions < length)[:, None] & inside[None, :], 0.0).to(tl.float32)


@triton.jit
def tap_weights(conv: tl.tensor, channels: tl.tensor, inside: tl.tensor, tap: int, TAPS: tl.constexpr) -> tl.tensor:
    """[1, channels]. Reads all taps, which is contiguous and happens once, however many are asked for."""
    taps = tl.arange(0, triton.next_power_of_2(TAPS))[:, None]
    weights = tl.load(conv + channels[None, :] * TAPS + taps, inside[None, :] & (taps < TAPS), 0.0)
    return tl.sum(tl.where(taps == tap, weights.to(tl.float32), 0.0), 0)[None, :]


@triton.jit
def convolve(source: tl.tuple, place: tl.tuple, channels: tl.tensor, inside: tl.tensor, S: tl.constexpr) -> tl.tensor:
    total = tl.full([S.chunk, channels.shape[0]], 0.0, tl.float32)
    for tap in tl.static_range(tl.constexpr(S.taps)):
        weights = tap_weights(source[3], channels, inside, tap, S.taps)
        total += load_tap(source, place, channels, inside, tap, S) * weights
    return total


@triton.jit
def key_channels(slot: int, S: tl.constexpr) -> tl.tuple:
    """The channels of a query head or, past those, a key head; and which of them exist."""
    lanes = tl.arange(0, S.key_tile)
    return slot * S.key_size + lanes, lanes < S.key_size


@triton.jit
def value_channels(head: int, S: tl.constexpr) -> tl.tuple:
    lanes = tl.arange(0, S.value_tile)
    return 2 * S.key_heads * S.key_size + head * S.value_size + lanes, lanes < S.value_size


@triton.jit
def inverse_length(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]


@triton.jit
def mix(
    source: tl.tuple, places: tl.tensor, qk: tl.tensor, values: tl.tensor, S: tl.constexpr, PDL: tl.constexpr
) -> None:
    chunk, slot = chunk_and_head(2 * S.key_heads + S.heads)
    await_inputs(PDL)
    place = load_place(places, chunk, S)
    if slot < 2 * S.key_heads:
        x = convolve(source, place, *key_channels(slot, S), S)
        x *= tl.sigmoid(x)
        x *= inverse_length(x) * tl.where(slot < S.key_heads, S.key_size**-0.5, 1.0)
        tl.store(tile_at(qk, chunk * (2 * S.key_heads) + slot, S.chunk, S.key_tile), x)
    else:
        head = slot - 2 * S.key_heads
        v = convolve(source, place, *value_channels(head, S), S)
        tl.store(tile_at(values, chunk * S.heads + head, S.chunk, S.value_tile), v * tl.sigmoid(v))
