"""The gradients of the chunked delta rule, in the notation of its forward pass. X is b (V - c K S).

Only tiles that come from memory are transposed: on Hopper, Triton can miscompile a product whose operand is a
transposed product.
"""

from typing import NamedTuple

from torch import Tensor

from ..launch import await_inputs, dot, tl, triton
from ..norm.backward import through_norm
from .chunks import (
    chunk_and_head,
    decay_between,
    load_gates,
    load_keys,
    load_queries,
    load_tokens,
    product,
    query_index,
    strip_at,
    tile_at,
)
from .mix_backward_kernel import silu_slope
from .scan_kernel import carried_strip, output_lanes, read_chunk


class TileGrads(NamedTuple):
    """Gradients by chunk, in the dtype of the inputs."""

    read: Tensor  # of O
    targets: Tensor  # of X
    states: Tensor  # of S'
    pairs: Tensor  # [chunks, heads, 2, chunk, chunk]: of Q K^T and of K K^T
    qk: Tensor  # [chunks, 2 * heads, chunk, key tile]: each value head's share


@triton.jit
def read_backward(
    closing: tl.tuple,
    places: tl.tensor,
    tiles: tl.tuple,
    grads: tl.tuple,
    out_grad: tl.tensor,
    z_grad: tl.tensor,
    norm_grads: tl.tensor,
    S: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    chunk, head = chunk_and_head(S.heads)
    index = chunk * S.heads + head
    await_inputs(PDL)
    result = read_chunk(tiles, chunk, head, S)
    factor = tl.rsqrt(tl.sum(result * result, 1) / S.value_size + closing[3])[:, None]
    unit = result * factor
    tokens, channels, inside, gains = output_lanes(places, chunk, head, closing[2], S)
    offsets = tokens * (S.heads * S.value_size) + channels
    z = tl.load(closing[0] + tokens * closing[1] + channels, inside, 0.0).to(tl.float32)
    grad = tl.load(out_grad + offsets, inside, 0.0).to(tl.float32)
    tl.store(z_grad + offsets, grad * unit * gains * silu_slope(z), inside)
    grad *= z * tl.sigmoid(z)
    if norm_grads is not None:
        tl.store(norm_grads + index * S.value_tile + tl.arange(0, S.value_tile), tl.sum(grad * unit, 0))
    tl.store(tile_at(grads.read, index, S.chunk, S.value_tile), through_norm(grad * gains, unit, factor, S.value_size))


@triton.jit
def carry_backward(
    bounds: tl.tensor,
    tiles: tl.tuple,
    grads: tl.tuple,
    final_grad: tl.tensor,
    initial_grad: tl.tensor,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    sequence, head, first, offsets, inside = carried_strip(S, WIDTH)
    rows = tl.arange(0, S.chunk)
    await_inputs(PDL)
    state = tl.load(final_grad + offsets, inside, 0.0)
    end = tl.load(bounds + sequence + 1)
    for step in tl.range(0, end - tl.load(bounds + sequence), num_stages=STAGES):
        chunk = (end - 1 - step).to(tl.int64)
        index = chunk * S.heads + head
        q, k = load_queries(tiles.qk, chunk, head, S), load_keys(tiles.qk, chunk, head, S)
        total, whole, strength = load_gates(tiles.gates, index, S)
        inverse = tl.load(tile_at(tiles.inverses, index, S.chunk, S.chunk))
        read = tl.load(strip_at(grads.read, index, first, S.chunk, S.value_tile, WIDTH))
        rounded = state.to(k.dtype)
        tl.store(strip_at(grads.states, index, first, S.key_tile, S.value_tile, WIDTH), rounded)
        onward = tl.where(rows[:, None] <= rows[None, :], total[None, :] - total[:, None], float("-inf"))
        scores = (product(k, tl.trans(q)) * tl.exp(onward)).to(k.dtype)
        written = dot(scores, read, product(k, rounded) * tl.exp(whole - total)[:, None])
        targets = product(tl.trans(inverse), written.to(k.dtype))
        tl.store(strip_at(grads.targets, index, first, S.chunk, S.value_tile, WIDTH), targets)
        decay = tl.exp(total)[:, None]
        state = dot(tl.trans(q), (read * decay).to(k.dtype), state * tl.exp(whole))
        state = dot(tl.trans(k), (-targets * decay * strength[:, None]).to(k.dtype), state)
    tl.store(initial_grad + offsets, state, inside)


@triton.jit
def _by_log_decay(from_here: tl.tensor, before_here: tl.tensor) -> tl.tensor:
    """For each token, the sum of `from_here` over it and later tokens, and of `before_here` over earlier ones."""
    rows = tl.arange(0, from_here.shape[0])
    return tl.sum(tl.where(rows[None, :] >= rows[:, None], from_here[None, :], before_here[None, :]), 1)


@triton.jit
def pairs_backward(
    places: tl.tensor,
    tiles: tl.tuple,
    grads: tl.tuple,
    decay_grads: tl.tensor,
    b_grad: tl.tensor,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """What passes between the tokens of one chunk. `decay_grads` [N, heads, parts] gets its first part."""
    chunk, head = chunk_and_head(S.heads)
    index = chunk * S.heads + head
    await_inputs(PDL)
    tokens, is_real = load_tokens(places, chunk, S)
    total, _, strength = load_gates(tiles.gates, index, S)
    written = tl.load(tile_at(tiles.written, index, S.chunk, S.value_tile))
    targets = tl.load(tile_at(grads.targets, index, S.chunk, S.value_tile))
    rows = tl.arange(0, S.chunk)
    is_self = rows[:, None] == rows[None, :]
    by_keys = product(targets, tl.trans(written))
    # A row of U is proportional to its strength, given the rows before it.
    tl.store(b_grad + tokens * S.heads + head, tl.sum(tl.where(is_self, by_keys, 0.0), 1) * (1 - strength), is_real)
    between = decay_between(total, 0)
    by_keys = tl.where(is_self, 0.0, by_keys * between * -strength[:, None])
    tl.store(tile_at(grads.pairs, 2 * index + 1, S.chunk, S.chunk), by_keys)
    by_scores = product(tl.load(tile_at(grads.read, index, S.chunk, S.value_tile)), tl.trans(written)) * between
    tl.store(tile_at(grads.pairs, 2 * index, S.chunk, S.chunk), by_scores)
    k = load_keys(tiles.qk, chunk, head, S)
    flow = by_keys * product(k, tl.trans(k))
    flow += tl.where(is_self, 0.0, by_scores * product(load_queries(tiles.qk, chunk, head, S), tl.trans(k)))
    decay_grad = _by_log_decay(tl.sum(flow, 1) - tl.sum(flow, 0), tl.zeros_like(total))
    tl.store(decay_grads + (tokens * S.heads + head) * (1 + S.key_tile // WIDTH), decay_grad, is_real)


@triton.jit
def keys_backward(
    places: tl.tensor,
    tiles: tl.tuple,
    grads: tl.tuple,
    decay_grads: tl.tensor,
    S: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The gradients of `WIDTH` channels of queries and keys, and those channels' part of `decay_grads`."""
    strips: tl.constexpr = S.key_tile // WIDTH
    index, strip = chunk_and_head(strips)
    chunk, head = index // S.heads, index % S.heads
    first, shared = strip * WIDTH, query_index(chunk, head, S)
    await_inputs(PDL)
    total, whole, strength = load_gates(tiles.gates, index, S)
    q = tl.load(strip_at(tiles.qk, shared, first, S.chunk, S.key_tile, WIDTH))
    k = tl.load(strip_at(tiles.qk, shared + S.key_heads, first, S.chunk, S.key_tile, WIDTH))
    state = tl.load(tile_at(tiles.states, index * strips + strip, WIDTH, S.value_tile))
    by_scores = tl.load(tile_at(grads.pairs, 2 * index, S.chunk, S.chunk))

    q_grad = product(tl.load(tile_at(grads.read, index, S.chunk, S.value_tile)), tl.trans(state))
    q_grad *= tl.exp(total)[:, None]
    reading = tl.sum(q_grad * q, 1)
    own = chunk * (2 * S.heads) + head
    tl.store(strip_at(grads.qk, own, first, S.chunk, S.key_tile, WIDTH), dot(by_scores, k, q_grad))

    k_grad = product(tl.load(tile_at(grads.targets, index, S.chunk, S.value_tile)), tl.trans(state))
    k_grad *= (-tl.exp(total) * strength)[:, None]
    reading += tl.sum(k_grad * k, 1)
    state_grad = tl.load(tile_at(grads.states, index * strips + strip, WIDTH, S.value_tile))
    keeping = tl.sum(state.to(tl.float32) * state_grad.to(tl.float32)) * tl.exp(whole)
    by_writing = product(tl.load(tile_at(tiles.written, index, S.chunk, S.value_tile)), tl.trans(state_grad))
    by_writing *= tl.exp(whole - total)[:, None]
    writing = tl.sum(by_writing * k, 1)
    by_keys = tl.load(tile_at(grads.pairs, 2 * index + 1, S.chunk, S.chunk))
    k_grad = dot(tl.trans(by_scores), q, dot(tl.trans(by_keys), k, dot(by_keys, k, k_grad + by_writing)))
    tl.store(strip_at(grads.qk, own + S.heads, first, S.chunk, S.key_tile, WIDTH), k_grad)

    tokens, is_real = load_tokens(places, chunk, S)
    part = (tokens * S.heads + head) * (1 + strips) + 1 + strip
    tl.store(decay_grads + part, _by_log_decay(reading, writing) + keeping, is_real)
