"""Experts for a few tokens: every (token, expert) pair reads its own weights, so nothing is sorted.

Two launches: gate and up with the activation, then down with the weighted sum. A shared expert of the
same shape is one more pair of each token.
"""

import torch
from torch import Tensor

from ..activation.kernel import gated_pairs
from ..launch import await_inputs, hardware, launch, prefetch_rows, tl, triton
from ..norm.kernel import as_rows, norm_operands
from ..operands import ExpertWeights, Norm, SharedExpert
from ..products import add_strip, empty_sums, first_strip, format_of, load_strip, load_vector, vector_product
from ..rounding import ceil_div
from .addressing import block_rows, expert_bias, expert_rows, gate_up_rows, stack_operands
from .choice import Choice, expert_and_weight, find_choice
from .combine_kernel import load_unrouted, shared_share
from .tiling import down_tiling, gate_up_tiling, is_sparse

MAX_SHARED_REREADS = 8  # Each token reads the shared expert again, from L2: the grids keep tokens together.


def suits_pairs(choice: Choice, experts: ExpertWeights) -> bool:
    """Unpacking MXFP4 leaves no time to multiply without the tensor cores, so it always goes by tiles."""
    return experts.has_contiguous_rows and experts.down.format != "mxfp4" and is_sparse(choice, len(experts.down.data))


def absorbs_shared(choice: Choice, experts: ExpertWeights, shared: SharedExpert) -> bool:
    down = experts.down
    is_alike = all(
        weight.bias is None and weight.block == down.block and weight.data.dtype == down.data.dtype
        and weight.data.is_contiguous() and (weight.scales is None or weight.scales.dtype == down.scales.dtype)  # type: ignore[union-attr]
        for weight in (shared.gate, shared.up, shared.down, experts.gate_up, down)
    )  # fmt: skip
    return is_alike and shared.down.data.shape == down.data.shape[1:] and choice.tokens <= MAX_SHARED_REREADS


@triton.jit
def _shared_rows(shared: tl.tuple, MATRIX: tl.constexpr, rows: tl.tensor, STRIDES: tl.constexpr) -> tl.tuple:
    """`shared` has the data and then the scales of gate, up and down, laid out as one expert's are."""
    return shared[2 * MATRIX] + rows * STRIDES[1], shared[2 * MATRIX + 1] + rows // STRIDES[5] * STRIDES[4]


@triton.jit
def _choose(condition: tl.tensor, pointers: tl.tuple, others: tl.tuple) -> tl.tuple:
    return tl.where(condition, pointers[0], others[0]), tl.where(condition, pointers[1], others[1])


@triton.jit
def _gate_up(
    x: tl.tensor,
    choice: tl.tuple,
    stack: tl.tuple,
    shared: tl.tuple,
    norm: tl.tuple,
    inner: tl.tensor,
    x_stride: int,
    STRIDES: tl.constexpr,
    RULE: tl.constexpr,
    SLOTS: tl.constexpr,
    K: tl.constexpr,
    INNER: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FORMAT: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    block, token, slot = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    rows = gate_up_rows(block, INNER, INTERLEAVED, False, BN)
    if shared is not None:
        both = block_rows(block, 2 * INNER, BN)
        own = _choose(
            both % 2 == 0, _shared_rows(shared, 0, both // 2, STRIDES), _shared_rows(shared, 1, both // 2, STRIDES)
        )
        if token + slot == 0:  # Memory is idle while the router chooses, and the shared expert is sure to be read.
            prefetch_rows(own[0], K * own[0].dtype.element_ty.primitive_bitwidth // 8, PDL)
    await_inputs(PDL)
    expert, _ = expert_and_weight(find_choice(choice, token, RULE), tl.minimum(slot, RULE.top_k - 1), RULE)
    pointers = expert_rows(stack, expert, rows, STRIDES)
    if shared is not None:
        pointers = _choose(slot == RULE.top_k, own, pointers)
    bias = expert_bias(stack, expert, rows, STRIDES)
    strip = first_strip(pointers[0], pointers[1], norm, K, BK, FORMAT)
    result = vector_product(x + token * x_stride, strip, pointers[0], pointers[1], norm, K, BK, FORMAT) + bias
    units = block * (BN // 2) + tl.arange(0, BN // 2)[None, :]
    activated = gated_pairs(result[None, :], ACTIVATION)
    tl.store(inner + (token * SLOTS + slot) * INNER + units, activated, units < INNER)


@triton.jit
def _down(
    inner: tl.tensor,
    choice: tl.tuple,
    stack: tl.tuple,
    shared: tl.tuple,
    extra: tl.tensor,
    logit: tl.tuple,
    residual: tl.tensor,
    out: tl.tensor,
    scale: float,
    STRIDES: tl.constexpr,
    RULE: tl.constexpr,
    SLOTS: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, block = tl.program_id(0), tl.program_id(1)
    rows, bias = block_rows(block, WIDTH, BN), tl.zeros([BN], tl.float32)
    # The routing is two kernels old, so a strip of every expert can be on its way while gate and up still run.
    matrices: tl.tuple = ()
    strips: tl.tuple = ()
    shares: tl.tuple = ()
    found = find_choice(choice, token, RULE)
    for slot in tl.static_range(SLOTS):
        if slot < RULE.top_k:
            expert, share = expert_and_weight(found, slot, RULE)
            pointers = expert_rows(stack, expert, rows, STRIDES)
            bias += share * expert_bias(stack, expert, rows, STRIDES)
        else:
            pointers, share = _shared_rows(shared, 2, rows, STRIDES), shared_share(logit, token)
        matrices += (pointers,)
        shares += (share,)
        strips += (load_strip(pointers[0], pointers[1], 0, K, BK, FORMAT),)

    await_inputs(PDL)
    wanted = block * BN + tl.arange(0, BN)
    places, inside = token * WIDTH + wanted, wanted < WIDTH
    before = load_unrouted(token, places, inside, extra, logit, residual, scale)
    sums = empty_sums(BN, BK, FORMAT)
    for start in tl.range(0, K, BK, num_stages=1):
        vectors: tl.tuple = ()
        following: tl.tuple = ()
        for slot in tl.static_range(SLOTS):
            vectors += (load_vector(inner + (token * SLOTS + slot) * K, start, K, BK, FORMAT),)
        for slot in tl.static_range(SLOTS):
            sums = add_strip(
                sums, strips[slot][0], strips[slot][1], vectors[slot].to(tl.float32) * shares[slot], FORMAT
            )
            if K > BK:
                following += (load_strip(matrices[slot][0], matrices[slot][1], start + BK, K, BK, FORMAT),)
        if K > BK:
            strips = following
    tl.store(out + places, before + (tl.sum(sums, 1) + bias) * scale, inside)


def pair_experts_triton(
    x: Tensor,
    choice: Choice,
    experts: ExpertWeights,
    shared: SharedExpert | None,
    extra: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    """`extra` is the shared expert's output, if it has been computed apart."""
    x, (chosen, rule), device = as_rows(x), choice, x.device
    (tokens, width), inner_size = x.shape, experts.down.columns
    absorbed = None
    if shared is not None and extra is None:
        absorbed = tuple(part for w in shared[:3] for part in (w.data, w.data if w.scales is None else w.scales))
    logit = None if shared is None or shared.logit is None else (shared.logit, shared.logit.stride(0))
    residual = None if residual is None else residual.contiguous()
    slots = rule.top_k + (absorbed is not None)
    inner = torch.empty(tokens, slots, inner_size, dtype=x.dtype, device=device)
    out = torch.empty(tokens, width, dtype=x.dtype if residual is None else residual.dtype, device=device)

    stack, strides = stack_operands(experts.gate_up)
    tiling = gate_up_tiling(experts.gate_up.format, width, tokens == 1, hardware(device))
    launch(
        _gate_up, (ceil_div(2 * inner_size, tiling.rows), tokens, slots), device,
        x, chosen, stack, absorbed, norm_operands(norm), inner, x.stride(0), strides, rule, slots, width, inner_size,
        experts.interleaved, tuple(experts.activation), format_of(experts.gate_up), tiling.rows, tiling.depth,
        num_warps=tiling.warps,
    )  # fmt: skip
    stack, strides = stack_operands(experts.down)
    tiling = down_tiling(experts.down.format, inner_size, slots, hardware(device))
    launch(
        _down, (tokens, ceil_div(width, tiling.rows)), device,
        inner, chosen, stack, absorbed, extra, logit, residual, out, float(scale),
        strides, rule, slots, inner_size, width, format_of(experts.down), tiling.rows, tiling.depth,
        num_warps=tiling.warps,
    )  # fmt: skip
    return out
