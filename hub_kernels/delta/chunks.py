"""How the scan's kernels see their work: each sequence is cut into chunks, and its last chunk is padded with zeros.

What passes between kernels is laid out [chunks, heads, rows, columns] in whole tiles, so it is read without masks.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..launch import dot, tl, triton
from ..operands import DeltaWeights
from ..rounding import power_of_two
from ..upload import upload
from .inputs import Chunks, chunk_size, chunk_tables


class Sizes(NamedTuple):
    """Everything that the kernels are compiled for. They call it `S`."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    key_tile: int
    value_tile: int
    taps: int
    channels: int
    chunk: int


def sizes_of(weights: DeltaWeights, state: Tensor, dtype: torch.dtype) -> Sizes:
    heads, key_size, value_size = state.shape[1:]
    tiles = power_of_two(key_size, 16), power_of_two(value_size, 16)
    channels, taps = weights.conv.shape
    return Sizes(weights.key_heads, heads, key_size, value_size, *tiles, taps, channels, chunk_size(dtype))


@functools.lru_cache(maxsize=16)  # All layers of a forward ask for the same.
def cut_into_chunks(counts: tuple[int, ...], chunk: int, device: torch.device) -> Chunks:
    return Chunks(*(upload(x, device) for x in chunk_tables(counts, chunk)))


@triton.jit
def chunk_and_head(HEADS: tl.constexpr) -> tl.tuple:
    return (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS


@triton.jit
def load_place(places: tl.tensor, chunk: int, S: tl.constexpr) -> tl.tuple:
    """(sequence, its first token, its length, the position in it of each of the chunk's rows)."""
    place = places + 4 * chunk
    positions = tl.load(place + 3) + tl.arange(0, S.chunk)
    return tl.load(place).to(tl.int64), tl.load(place + 1).to(tl.int64), tl.load(place + 2), positions


@triton.jit
def load_tokens(places: tl.tensor, chunk: int, S: tl.constexpr) -> tl.tuple:
    """Each row's token, and whether there is one."""
    _, first, length, positions = load_place(places, chunk, S)
    return first + positions, positions < length


@triton.jit
def strip_at(
    tiles: tl.tensor, index: int, first: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Pointers to `WIDTH` columns, from `first`, of tile `index`."""
    return tiles + index * (ROWS * COLUMNS) + (tl.arange(0, ROWS)[:, None] * COLUMNS + first + tl.arange(0, WIDTH))


@triton.jit
def tile_at(tiles: tl.tensor, index: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return strip_at(tiles, index, 0, ROWS, COLUMNS, COLUMNS)


@triton.jit
def query_index(chunk: int, head: int, S: tl.constexpr) -> int:
    """The tile of the queries that a value head shares. Its keys are `S.key_heads` tiles further."""
    return chunk * (2 * S.key_heads) + head // (S.heads // S.key_heads)


@triton.jit
def load_queries(qk: tl.tensor, chunk: int, head: int, S: tl.constexpr) -> tl.tensor:
    return tl.load(tile_at(qk, query_index(chunk, head, S), S.chunk, S.key_tile))


@triton.jit
def load_keys(qk: tl.tensor, chunk: int, head: int, S: tl.constexpr) -> tl.tensor:
    return tl.load(tile_at(qk, query_index(chunk, head, S) + S.key_heads, S.chunk, S.key_tile))


@triton.jit
def load_gates(gates: tl.tensor, index: int, S: tl.constexpr) -> tl.tuple:
    """(log decay from the chunk's start through each row, the same through the whole chunk, strength)."""
    gates += index * (2 * S.chunk)
    rows = tl.arange(0, S.chunk)
    return tl.load(gates + rows), tl.load(gates + S.chunk - 1), tl.load(gates + S.chunk + rows)


@triton.jit
def decay_between(total: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    """[i, j]: the decay from token j to token i, and zero unless i is at least `GAP` after j."""
    rows = tl.arange(0, total.shape[0])
    return tl.exp(tl.where(rows[:, None] >= rows[None, :] + GAP, total[:, None] - total[None, :], float("-inf")))


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return dot(a, b, tl.zeros([a.shape[0], b.shape[1]], tl.float32))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
