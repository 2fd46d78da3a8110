"""Sorts (token, expert) pairs into tiles of one expert each, on the device and in a fixed order."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..launch import await_inputs, launch, tl, triton
from ..rounding import power_of_two
from .tiling import tile_tokens

BLOCK = 1024
MAX_SELF_COUNTED = tl.constexpr(256)  # With this few experts and one block of pairs, no kernel need count ahead.
MAX_SCANNED = 1 << 23  # experts times pairs; past this a sort beats each expert scanning all pairs


class Groups(NamedTuple):
    """There is room for the most tiles that any routing could need; `used` says how many this one has."""

    pairs: Tensor  # int32 [tiles, tile size]: each pair's index n * K + k, or -1
    experts: Tensor  # int32 [tiles]
    used: Tensor  # int32 [1]
    pair_count: int


@triton.jit(do_not_specialize=["pair_count"])
def _count(ids: tl.tensor, counts: tl.tensor, pair_count: int, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    expert, found = tl.program_id(0), tl.zeros([BLOCK], tl.int32)
    await_inputs(PDL)
    for start in range(0, pair_count, BLOCK):
        pairs = start + tl.arange(0, BLOCK)
        found += (tl.load(ids + pairs, pairs < pair_count, -1) == expert).to(tl.int32)
    tl.store(counts + expert, tl.sum(found))


@triton.jit(do_not_specialize=["pair_count"])
def _place(
    ids: tl.tensor,
    counts: tl.tensor,
    bounds: tl.tensor,
    places: tl.tensor,
    tile_experts: tl.tensor,
    used: tl.tensor,
    pair_count: int,
    tile_size: int,
    EXPERTS: tl.constexpr,
    BE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    expert, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(PDL)
    everyone = tl.arange(0, BE)
    if bounds is None and BE <= MAX_SELF_COUNTED and pair_count <= BLOCK:
        chosen = tl.load(ids + lanes, lanes < pair_count, -1).to(tl.int32)
        all_counts = tl.histogram(chosen, BE, (chosen >= 0) & (chosen < EXPERTS))
    else:
        all_counts = tl.load(counts + everyone, everyone <= expert, 0)
    count = tl.sum(tl.where(everyone == expert, all_counts, 0))
    if (count == 0) & (expert < EXPERTS - 1):
        return
    first_tile = tl.sum(tl.where(everyone < expert, tl.cdiv(all_counts, tile_size), 0))
    tiles = tl.cdiv(count, tile_size)
    if expert == EXPERTS - 1:
        tl.store(used, first_tile + tiles)
    for start in range(0, tiles, BLOCK):
        tl.store(tile_experts + first_tile + start + lanes, expert, start + lanes < tiles)
    places += first_tile * tile_size
    tl.store(places + count + lanes, -1, count + lanes < tiles * tile_size)
    if bounds is not None:
        mine = ids + tl.load(bounds + expert)  # `ids` is then the order that sorts the pairs.
        for start in range(0, count, BLOCK):
            tl.store(
                places + start + lanes, tl.load(mine + start + lanes, start + lanes < count), start + lanes < count
            )
    else:
        for start in range(0, pair_count, BLOCK):
            is_mine = (tl.load(ids + start + lanes, start + lanes < pair_count, -1) == expert).to(tl.int32)
            tl.store(places + tl.cumsum(is_mine, 0) - 1, start + lanes, is_mine == 1)
            places += tl.sum(is_mine)


def group_pairs(ids: Tensor, experts: int, fewest_tokens: int = 16) -> Groups:
    """For `ids` [N, K]. An id that is no expert's is left out. The backward kernels need tiles of 16 tokens."""
    ids, pairs, device = ids.contiguous(), ids.numel(), ids.device
    size = tile_tokens(pairs, experts, fewest_tokens)
    tiles = min(pairs, pairs // size + experts)
    places, tile_experts, used, counts = (
        torch.empty(shape, dtype=torch.int32, device=device) for shape in ((tiles, size), (tiles,), (1,), (experts,))
    )
    bounds = None
    if experts * pairs > MAX_SCANNED:
        narrow = torch.int16 if experts < 1 << 14 else torch.int32  # The sort takes a pass for each byte.
        in_order, ids = ids.flatten().to(narrow).sort(stable=True)
        bounds = torch.searchsorted(in_order, torch.arange(experts + 1, dtype=narrow, device=device), out_int32=True)
        counts = bounds.diff()
    elif experts > MAX_SELF_COUNTED or pairs > BLOCK:
        launch(_count, (experts,), device, ids, counts, pairs, BLOCK)
    arguments = (ids, counts, bounds, places, tile_experts, used, pairs, size)
    launch(_place, (experts,), device, *arguments, experts, power_of_two(experts, 32), BLOCK)
    return Groups(places, tile_experts, used, pairs)
