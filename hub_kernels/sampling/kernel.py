"""Token choice without sorting the vocabulary.

Top-k and top-p are thresholds, found exactly by radix selection: each pass tallies one digit of the tokens'
keys, by count or by probability. A key is the score's bits followed by the token's index. The draw is an
argmax over the scores plus Gumbel noise.
"""

import torch
from torch import Tensor

from ..launch import await_inputs, launch, ordered_bits, tl, triton
from ..rounding import ceil_div, power_of_two
from .state import OUTBOX_SLOTS, DecodeState, SamplingPlan

BLOCK = 1024
INDEX_BITS = tl.constexpr(20)
KEY_BITS = tl.constexpr(52)
DIGIT_BITS = tl.constexpr(4)
DIGITS = tl.constexpr(16)


@triton.jit
def _keys(scores: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return ((ordered_bits(scores).to(tl.int64) + 2**31) << INDEX_BITS) | ids


@triton.jit
def _store_best(best: tl.tensor, scores: tl.tensor, ids: tl.tensor, V: tl.constexpr) -> None:
    """Each block's highest score and its token, as one integer in which ties go to the lower id."""
    keys = tl.where(ids < V, _keys(scores, 2**INDEX_BITS - 1 - ids), 0)
    tl.store(best + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.max(keys))


@triton.jit
def _row_best(best: tl.tensor, row: int, BLOCKS: tl.constexpr) -> tl.tuple:
    """(score, token)."""
    blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
    key = tl.max(tl.load(best + row * BLOCKS + blocks, blocks < BLOCKS, 0))
    bits = ((key >> INDEX_BITS) - 2**31).to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True), ~key & (2**INDEX_BITS - 1)


@triton.jit
def _score(
    logits: tl.tensor,
    state: tl.tuple,
    scores: tl.tensor,
    best: tl.tensor,
    row_stride: int,
    token_stride: int,
    TOKENS: tl.constexpr,
    MOST_TOKENS: tl.constexpr,
    V: tl.constexpr,
    PENALIZE: tl.constexpr,
    HOLD_STOP: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ids, place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    row, offset = place // TOKENS, place % TOKENS
    await_inputs(PDL)
    values = tl.load(logits + row * row_stride + offset * token_stride + ids, ids < V, 0.0).to(tl.float32)
    values = tl.where(values == values, values, float("inf"))  # NaN wins, and is reported.
    if PENALIZE:
        is_seen, penalty = tl.load(state.is_seen + row * V + ids, ids < V, 0), tl.load(state.numbers)
        for draft in tl.static_range(1, TOKENS):
            is_seen |= (draft <= offset) & (ids == tl.load(state.tokens + row * MOST_TOKENS + draft))
        values = tl.where(is_seen, tl.where(values < 0, values * penalty, values / penalty), values)
    if HOLD_STOP:
        is_early = tl.load(state.produced + row) + offset < tl.load(state.integers + 1)
        values = tl.where(is_early & tl.load(state.is_stop + ids, ids < V, 0), float("-inf"), values)
    if scores is not None:
        values /= tl.load(state.numbers + 1)
        tl.store(scores + place * V + ids, values, ids < V)
    _store_best(best, values, ids, V)


@triton.jit(do_not_specialize=["level", "levels"])
def _select(
    scores: tl.tensor,
    best: tl.tensor,
    numbers: tl.tensor,
    floors: tl.tensor,
    prefixes: tl.tensor,
    wanted: tl.tensor,
    tallies: tl.tensor,
    level: int,
    levels: int,
    V: tl.constexpr,
    BLOCKS: tl.constexpr,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Picks digit `level - 1` from the last pass's tallies, then tallies digit `level`.

    `prefixes`, `wanted` and `tallies` have two halves, which passes read and write in turn. After the last level
    `prefixes` holds the lowest key that stays. Keys under `floors` are already out.
    """
    block, place, places = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.num_programs(1)
    ids, digits = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, DIGITS)
    read, written = (level + 1) % 2 * places + place, level % 2 * places + place
    await_inputs(PDL)
    values = tl.load(scores + place * V + ids, ids < V, 0.0)
    weights = tl.exp(values - _row_best(best, place, BLOCKS)[0]) if BY_MASS else tl.full([BLOCK], 1.0, tl.float32)
    prefix = tl.zeros([], tl.int64)
    if level > 0:
        blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))[:, None]
        tally = tl.sum(tl.load(tallies + (read * BLOCKS + blocks) * DIGITS + digits[None, :], blocks < BLOCKS, 0.0), 0)
        if level == 1:
            remaining = tl.load(numbers + 3) * tl.sum(tally) if BY_MASS else tl.load(numbers + 2)
        else:
            remaining, prefix = tl.load(wanted + read), tl.load(prefixes + read)
        from_top = tl.cumsum(tally, 0, reverse=True)
        # Rounding can leave a little less than is wanted; the lowest digit in use then stays.
        digit = tl.max(tl.where((tally > 0) & (from_top >= remaining), digits, -1))
        digit = tl.maximum(digit, tl.min(tl.where(tally > 0, digits, DIGITS - 1)))
        prefix |= digit.to(tl.int64) << (KEY_BITS - DIGIT_BITS * level)
        if block == 0:
            tl.store(prefixes + written, prefix)
            tl.store(wanted + written, remaining - tl.sum(tl.where(digits > digit, tally, 0.0)))
    if level < levels:
        keys = _keys(values, ids)
        is_in = ids < V
        if floors is not None:
            is_in &= keys >= tl.load(floors + place)
        # Within the prefix's range, this is the digit; outside, it is none of the sixteen.
        own = (keys - prefix) >> (KEY_BITS - DIGIT_BITS * (level + 1))
        own = tl.where(is_in & (own >= 0) & (own < DIGITS), own, -1).to(tl.int32)
        counted = tl.sum(tl.where(own[None, :] == digits[:, None], weights[None, :], 0.0), 1)
        tl.store(tallies + (written * BLOCKS + block) * DIGITS + digits, counted)


@triton.jit
def _perturb(
    scores: tl.tensor,
    best: tl.tensor,
    floors: tl.tensor,
    state: tl.tuple,
    noisy_best: tl.tensor,
    TOKENS: tl.constexpr,
    V: tl.constexpr,
    BLOCKS: tl.constexpr,
    MIN_P: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ids, place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    row = place // TOKENS
    await_inputs(PDL)
    values = tl.load(scores + place * V + ids, ids < V, 0.0)
    if floors is not None:
        values = tl.where(_keys(values, ids) >= tl.load(floors + place), values, float("-inf"))
    if MIN_P:
        lowest = _row_best(best, place, BLOCKS)[0] + tl.log(tl.load(state.numbers + 4))
        values = tl.where(values < lowest, float("-inf"), values)
    # The noise depends on the row and on the token's place in the text, so drafts change nothing that is drawn.
    position = tl.load(state.produced + row) + place % TOKENS
    uniform = tl.rand(tl.load(state.integers) + (row << 32) + position, ids) + 2.0**-32
    exponential = tl.where(uniform < 1e-3, uniform * (1 + 0.5 * uniform), -tl.log(1 - uniform))
    _store_best(noisy_best, values - tl.log(exponential), ids, V)


@triton.jit
def _pick(best: tl.tensor, chosen: tl.tensor, BLOCKS: tl.constexpr, PDL: tl.constexpr) -> None:
    await_inputs(PDL)
    score, token = _row_best(best, tl.program_id(0), BLOCKS)
    tl.store(chosen + tl.program_id(0), tl.where(tl.abs(score) < float("inf"), token, -1))


def _threshold(scores: Tensor, best: Tensor, state: DecodeState, floors: Tensor | None, by_mass: bool) -> Tensor:
    (places, vocabulary), blocks = scores.shape, best.shape[1]
    # As in Transformers, top-k keeps all tokens tied at its edge, and top-p only as many as it needs.
    levels = (KEY_BITS.value - (0 if by_mass else INDEX_BITS.value)) // DIGIT_BITS.value
    prefixes, wanted = best.new_empty(2, places), scores.new_empty(2, places)
    tallies = scores.new_empty(2, places, blocks, DIGITS.value)
    for level in range(levels + 1):
        launch(
            _select, (blocks if level < levels else 1, places), scores.device,
            scores, best, state.numbers, floors, prefixes, wanted, tallies, level, levels,
            vocabulary, blocks, by_mass, BLOCK,
        )  # fmt: skip
    return prefixes[levels % 2]


def choose_tokens_triton(logits: Tensor, plan: SamplingPlan, state: DecodeState) -> Tensor:
    logits = logits if logits.stride(2) == 1 else logits.contiguous()
    (rows, tokens, vocabulary), device = logits.shape, logits.device
    grid = blocks, places = ceil_div(vocabulary, BLOCK), rows * tokens
    best = torch.empty(places, blocks, dtype=torch.int64, device=device)
    scores = torch.empty(places, vocabulary, dtype=torch.float32, device=device) if plan.sample else None
    launch(
        _score, grid, device,
        logits, state, scores, best, logits.stride(0) if rows > 1 else 0, logits.stride(1) if tokens > 1 else 0,
        tokens, state.tokens.shape[1], vocabulary, plan.penalize, plan.hold_stop, BLOCK,
    )  # fmt: skip
    if scores is not None:
        floors = _threshold(scores, best, state, None, by_mass=False) if plan.top_k else None
        floors = _threshold(scores, best, state, floors, by_mass=True) if plan.top_p else floors
        plain_best, best = best, torch.empty_like(best)
        arguments = (scores, plain_best, floors, state, best, tokens, vocabulary, blocks, plan.min_p, BLOCK)
        launch(_perturb, grid, device, *arguments)
    chosen = torch.empty(rows, tokens, dtype=torch.int64, device=device)
    launch(_pick, (places,), device, best, chosen, blocks, num_warps=1)
    return chosen


@triton.jit
def _commit(
    chosen: tl.tensor,
    state: tl.tuple,
    TOKENS: tl.constexpr,
    MOST_TOKENS: tl.constexpr,
    V: tl.constexpr,
    SLOTS: tl.constexpr,
    BT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, BT)
    await_inputs(PDL)
    tokens = tl.load(chosen + row * TOKENS + offsets, offsets < TOKENS, 0)
    drafts = tl.load(state.tokens + row * MOST_TOKENS + 1 + offsets, offsets < TOKENS - 1, -2)
    produced, was_finished, rounds = (
        tl.load(state.produced + row),
        tl.load(state.is_finished + row),
        tl.load(state.rounds + row),
    )
    valid = tl.maximum(tokens, 0)
    ends_row = (tokens < 0) | tl.load(state.is_stop + valid) | (produced + offsets + 1 >= tl.load(state.integers + 2))
    accepted = tl.where(was_finished, 0, 1 + tl.min(tl.where(ends_row | (tokens != drafts), offsets, TOKENS)))
    is_last = offsets == accepted - 1
    latest = tl.where(was_finished, tl.load(state.integers + 3), tl.sum(tl.where(is_last, valid, 0)))
    is_finished = was_finished | (tl.sum((is_last & ends_row).to(tl.int32)) > 0)
    tl.debug_barrier()  # Every thread has read the state before one overwrites it.
    tl.store(state.is_seen + row * V + valid, True, offsets < accepted)
    tl.store(state.tokens + row * MOST_TOKENS, latest)
    tl.store(state.produced + row, produced + accepted)
    tl.store(state.is_finished + row, is_finished)
    tl.store(state.accepted + row, accepted)
    tl.store(state.rounds + row, rounds + 1)
    message = state.outbox + (rounds % SLOTS * tl.num_programs(0) + row) * (1 + MOST_TOKENS)
    tl.store(message, accepted)
    tl.store(message + 1 + offsets, tokens, offsets < accepted)


def commit_tokens_triton(chosen: Tensor, state: DecodeState) -> None:
    rows, tokens = chosen.shape
    sizes = (tokens, state.tokens.shape[1], len(state.is_stop), OUTBOX_SLOTS, power_of_two(tokens))
    launch(_commit, (rows,), chosen.device, chosen.contiguous(), state, *sizes, num_warps=1)
