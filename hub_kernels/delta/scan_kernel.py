"""The gated delta rule over many tokens, as matrix products on chunks. Only `_carry` goes through them in order.

In a chunk that starts from the state S, let c be the decay from its start to each token, e that from each token
to its end, and D that between tokens. The values that the tokens write, U, solve a triangular system:

    (I + tril(b K K^T D, -1)) U = b (V - c K S);   O = c Q S + (Q K^T D) U;   S' = c_last S + K^T (e U)
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..launch import await_inputs, dot, hardware, launch, tl, triton
from ..operands import DeltaWeights
from .chunks import (
    Sizes,
    chunk_and_head,
    cut_into_chunks,
    decay_between,
    load_gates,
    load_keys,
    load_queries,
    load_tokens,
    product,
    sizes_of,
    softplus,
    strip_at,
    tile_at,
)
from .inputs import Chunks, DeltaInputs
from .mix_kernel import mix

CARRY_WIDTH = 32  # Value channels per program: one sequence of 32 heads then fills an H100.


class Tiles(NamedTuple):
    """All [chunks, heads, ...], and in the dtype of the inputs but for `gates`."""

    qk: Tensor  # [chunks, 2 * key heads, chunk, key tile]
    written: Tensor  # [..., chunk, value tile]: V, until `_carry` makes it U
    gates: Tensor  # float32 [..., 2, chunk]
    inverses: Tensor  # [..., chunk, chunk]
    states: Tensor  # [..., key tile, value tile]: at each chunk's start


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """(I + lower)^-1, by merging the inverses of diagonal blocks of 2, 4, 8... rows.

    Every intermediate is part of the result, whose entries are at most 1. A series in powers of `lower` would
    take as many products, but its terms reach 1e17 when keys repeat.
    """
    rows = tl.arange(0, lower.shape[0])
    apart = rows[:, None] ^ rows[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0)).to(lower.dtype)
    for level in tl.static_range(1, 6):
        if (1 << level) < lower.shape[0]:
            corners = tl.where((apart >> level) == 1, -lower, 0.0).to(lower.dtype)
            merged = product(product(inverse, corners).to(lower.dtype), inverse)
            inverse = tl.where((apart >> level) == 1, merged.to(lower.dtype), inverse)
    return inverse


@triton.jit
def load_rates(gating: tl.tuple, tokens: tl.tensor, is_real: tl.tensor, head: int) -> tl.tuple:
    """(x, rate) with log decay = rate * softplus(x). `gating` is (a, its stride, b, its stride, a_log, dt_bias)."""
    x = tl.load(gating[0] + tokens * gating[1] + head, is_real, 0.0).to(tl.float32)
    return x + tl.load(gating[5] + head).to(tl.float32), -tl.exp(tl.load(gating[4] + head).to(tl.float32))


@triton.jit
def _solve(gating: tl.tuple, places: tl.tensor, tiles: tl.tuple, S: tl.constexpr, PDL: tl.constexpr) -> None:
    chunk, head = chunk_and_head(S.heads)
    index = chunk * S.heads + head
    await_inputs(PDL)
    k = load_keys(tiles.qk, chunk, head, S)
    tokens, is_real = load_tokens(places, chunk, S)
    x, rate = load_rates(gating, tokens, is_real, head)
    total = tl.cumsum(tl.where(is_real, rate * softplus(x), 0.0), 0)
    strength = tl.sigmoid(tl.load(gating[2] + tokens * gating[3] + head, is_real, 0.0).to(tl.float32))
    gates = tiles.gates + index * (2 * S.chunk) + tl.arange(0, S.chunk)
    tl.store(gates, total)
    tl.store(gates + S.chunk, strength)
    lower = product(k, tl.trans(k)) * decay_between(total, 1) * strength[:, None]
    if k.dtype != tl.float32:
        lower = lower.to(tl.float16)  # These numbers need no range, and gain three bits over bfloat16.
    tl.store(tile_at(tiles.inverses, index, S.chunk, S.chunk), _invert(lower).to(tl.float32))


@triton.jit
def carried_strip(S: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """A carrying program's (sequence, head, first value channel, offsets into the state, which of them exist)."""
    strips: tl.constexpr = S.value_tile // WIDTH
    sequence, head = tl.program_id(0) // (strips * S.heads), tl.program_id(0) // strips % S.heads
    first = tl.program_id(0) % strips * WIDTH
    rows, columns = tl.arange(0, S.key_tile)[:, None], first + tl.arange(0, WIDTH)[None, :]
    offsets = ((sequence.to(tl.int64) * S.heads + head) * S.key_size + rows) * S.value_size + columns
    return sequence, head, first, offsets, (rows < S.key_size) & (columns < S.value_size)


@triton.jit
def _carry(
    bounds: tl.tensor,
    tiles: tl.tuple,
    initial: tl.tensor,
    final: tl.tensor,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    sequence, head, first, offsets, inside = carried_strip(S, WIDTH)
    await_inputs(PDL)
    state = tl.load(initial + offsets, inside, 0.0)
    for step in tl.range(tl.load(bounds + sequence), tl.load(bounds + sequence + 1), num_stages=STAGES):
        chunk = tl.cast(step, tl.int64)
        index = chunk * S.heads + head
        k = load_keys(tiles.qk, chunk, head, S)
        total, whole, strength = load_gates(tiles.gates, index, S)
        inverse = tl.load(tile_at(tiles.inverses, index, S.chunk, S.chunk))
        values = strip_at(tiles.written, index, first, S.chunk, S.value_tile, WIDTH)
        rounded = state.to(k.dtype)
        tl.store(strip_at(tiles.states, index, first, S.key_tile, S.value_tile, WIDTH), rounded)
        missing = tl.load(values).to(tl.float32) - product(k, rounded) * tl.exp(total)[:, None]
        written = product(inverse, (missing * strength[:, None]).to(k.dtype))
        tl.store(values, written)
        state = dot(tl.trans(k), (written * tl.exp(whole - total)[:, None]).to(k.dtype), state * tl.exp(whole))
    tl.store(final + offsets, state, inside)


@triton.jit
def read_chunk(tiles: tl.tuple, chunk: int, head: int, S: tl.constexpr) -> tl.tensor:
    """O, in float32."""
    index = chunk * S.heads + head
    q, k = load_queries(tiles.qk, chunk, head, S), load_keys(tiles.qk, chunk, head, S)
    total, _, _ = load_gates(tiles.gates, index, S)
    scores = (product(q, tl.trans(k)) * decay_between(total, 0)).to(q.dtype)
    out = product(q, tl.load(tile_at(tiles.states, index, S.key_tile, S.value_tile))) * tl.exp(total)[:, None]
    return dot(scores, tl.load(tile_at(tiles.written, index, S.chunk, S.value_tile)), out)


@triton.jit
def output_lanes(places: tl.tensor, chunk: int, head: int, norm: tl.tensor, S: tl.constexpr) -> tl.tuple:
    """(tokens, a head's channels of the output, which pairs of them exist, the norm's weights), to broadcast."""
    tokens, is_real = load_tokens(places, chunk, S)
    lanes = tl.arange(0, S.value_tile)[None, :]
    gains = tl.load(norm + lanes, lanes < S.value_size, 0.0).to(tl.float32)
    return tokens[:, None], head * S.value_size + lanes, is_real[:, None] & (lanes < S.value_size), gains


@triton.jit
def _read(
    closing: tl.tuple, places: tl.tensor, tiles: tl.tuple, out: tl.tensor, S: tl.constexpr, PDL: tl.constexpr
) -> None:
    """`closing` is (z, its stride, the norm's weights, its epsilon)."""
    chunk, head = chunk_and_head(S.heads)
    await_inputs(PDL)
    tokens, channels, inside, gains = output_lanes(places, chunk, head, closing[2], S)
    result = read_chunk(tiles, chunk, head, S)
    z = tl.load(closing[0] + tokens * closing[1] + channels, inside, 0.0).to(tl.float32)
    result *= tl.rsqrt(tl.sum(result * result, 1) / S.value_size + closing[3])[:, None] * gains
    tl.store(out + tokens * (S.heads * S.value_size) + channels, result * z * tl.sigmoid(z), inside)


class Scan(NamedTuple):
    """One call's operands, grouped as the kernels take them."""

    source: tuple
    gating: tuple
    closing: tuple
    sizes: Sizes
    chunks: Chunks


def plan_scan(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    counts: list[int],
    history: Tensor,
    state: Tensor,
    chunks: Chunks | None = None,
) -> Scan:
    qkv, z, a, b = inputs
    sizes = sizes_of(weights, state, qkv.dtype)
    return Scan(
        (qkv, qkv.stride(0), history.to(qkv.dtype).contiguous(), weights.conv.contiguous()),
        (a, a.stride(0), b, b.stride(0), weights.a_log, weights.dt_bias),
        (z, z.stride(0), weights.norm, float(weights.eps)),
        sizes,
        chunks or cut_into_chunks(tuple(counts), sizes.chunk, qkv.device),
    )


def launch_carry(kernel: object, scan: Scan, *operands: object) -> None:
    sizes, bounds = scan.sizes, scan.chunks.bounds
    width = min(CARRY_WIDTH, sizes.value_tile)
    stages = 3 if hardware(bounds.device).is_hopper else 2
    programs = (len(bounds) - 1) * sizes.heads * (sizes.value_tile // width)
    launch(kernel, (programs,), bounds.device, bounds, *operands, sizes, width, stages)


def fill_tiles(scan: Scan, state: Tensor) -> tuple[Tiles, Tensor]:
    """Everything but the output. Also returns the final state."""
    qkv, sizes, places = scan.source[0], scan.sizes, scan.chunks.places
    count, heads, chunk = len(places), sizes.heads, sizes.chunk
    tiles = Tiles(
        qkv.new_empty(count, 2 * sizes.key_heads, chunk, sizes.key_tile),
        qkv.new_empty(count, heads, chunk, sizes.value_tile),
        qkv.new_empty(count, heads, 2, chunk, dtype=torch.float32),
        qkv.new_empty(count, heads, chunk, chunk),
        qkv.new_empty(count, heads, sizes.key_tile, sizes.value_tile),
    )
    final = state.new_empty(state.shape)
    slots = count * (2 * sizes.key_heads + heads)
    launch(mix, (slots,), qkv.device, scan.source, places, tiles.qk, tiles.written, sizes, num_warps=8)
    launch(_solve, (count * heads,), qkv.device, scan.gating, places, tiles, sizes)
    launch_carry(_carry, scan, tiles, state.contiguous(), final)
    return tiles, final


def delta_scan_triton(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    counts: list[int],
    history: Tensor,
    state: Tensor,
    chunks: Chunks | None = None,
) -> tuple[Tensor, Tensor]:
    scan = plan_scan(inputs, weights, counts, history, state, chunks)
    tiles, final = fill_tiles(scan, state)
    z, places = inputs.z, scan.chunks.places
    out = z.new_empty(z.shape) if chunks is None else z.new_zeros(z.shape)
    launch(_read, (len(places) * scan.sizes.heads,), out.device, scan.closing, places, tiles, out, scan.sizes)
    return out, final
