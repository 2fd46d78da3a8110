"""Experts for a few tokens: every (token, expert) pair reads its own weights, so nothing is sorted.

Two launches: gate and up with the activation, then down with the weighted sum. A shared expert of the
same shape is one more pair of each token.
"""

import torch
from torch import Tensor

from ..activation.kernel import gated_pairs
from ..launch import await_inputs, ceil_div, hardware, launch, prefetch_rows, tl, triton
from ..norm.kernel import as_rows, norm_operands
from ..operands import ExpertWeights, Norm, SharedExpert
from ..products import add_strip, empty_sums, format_of, load_strip, load_vector, vector_product
from .addressing import block_rows, expert_bias, expert_rows, gate_up_rows, stack_operands
from .combine_kernel import shared_share, store_sum
from .tiling import is_sparse, pair_tiling

MAX_SHARED_REREADS = 8  # Each token reads the shared expert again, from L2.


def suits_pairs(ids: Tensor, experts: ExpertWeights) -> bool:
    """Unpacking MXFP4 leaves no time to multiply without the tensor cores, so it always goes by tiles."""
    has_contiguous_rows = experts.gate_up.data.stride(-1) == experts.down.data.stride(-1) == 1
    return has_contiguous_rows and experts.down.format != "mxfp4" and is_sparse(ids, len(experts.down.data))


def absorbs_shared(ids: Tensor, experts: ExpertWeights, shared: SharedExpert) -> bool:
    down = experts.down
    is_alike = all(
        weight.bias is None and weight.block == down.block and weight.data.dtype == down.data.dtype
        and weight.data.is_contiguous() and (weight.scales is None or weight.scales.dtype == down.scales.dtype)  # type: ignore[union-attr]
        for weight in (shared.gate, shared.up, shared.down, experts.gate_up, down)
    )  # fmt: skip
    return is_alike and shared.down.data.shape == down.data.shape[1:] and len(ids) <= MAX_SHARED_REREADS


@triton.jit
def _or_shared(
    pointers: tl.tuple, is_shared: int, shared: tl.tuple, MATRIX: tl.constexpr, rows: tl.tensor, STRIDES: tl.constexpr
) -> tl.tuple:
    """`shared` has the data and then the scales of gate, up and down, laid out as one expert's are."""
    data = shared[2 * MATRIX] + rows * STRIDES[1]
    scales = shared[2 * MATRIX + 1] + rows // STRIDES[5] * STRIDES[4]
    return tl.where(is_shared, data, pointers[0]), tl.where(is_shared, scales, pointers[1])


@triton.jit
def _gate_up(
    x: tl.tensor,
    ids: tl.tensor,
    stack: tl.tuple,
    shared: tl.tuple,
    norm: tl.tuple,
    inner: tl.tensor,
    x_stride: int,
    STRIDES: tl.constexpr,
    TOP_K: tl.constexpr,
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
    block, token, slot = tl.program_id(0), tl.program_id(1) // SLOTS, tl.program_id(1) % SLOTS
    rows = gate_up_rows(block, INNER, INTERLEAVED, False, BN)
    both = block_rows(block, 2 * INNER, BN)
    if shared is not None:
        if tl.program_id(1) == 0:  # Memory is idle while the router chooses, and the shared expert is sure to be read.
            early = tl.where(both % 2 == 0, shared[0], shared[2]) + both // 2 * STRIDES[1]
            prefetch_rows(early, K * early.dtype.element_ty.primitive_bitwidth // 8, PDL)
    await_inputs(PDL)
    expert = tl.load(ids + token * TOP_K + tl.minimum(slot, TOP_K - 1))
    pointers = expert_rows(stack, expert, rows, STRIDES)
    if shared is not None:
        pointers = _or_shared(pointers, (slot == TOP_K) & (both % 2 == 0), shared, 0, both // 2, STRIDES)
        pointers = _or_shared(pointers, (slot == TOP_K) & (both % 2 == 1), shared, 1, both // 2, STRIDES)
    bias = expert_bias(stack, expert, rows, STRIDES)
    x += token * x_stride
    result = vector_product(x, pointers[0], pointers[1], norm, K, BK, FORMAT, 0, False) + bias
    units = block * (BN // 2) + tl.arange(0, BN // 2)[None, :]
    activated = gated_pairs(result[None, :], ACTIVATION)
    tl.store(inner + tl.program_id(1) * INNER + units, activated, units < INNER)


@triton.jit
def _down_rows(
    ids: tl.tensor,
    slot: int,
    stack: tl.tuple,
    shared: tl.tuple,
    rows: tl.tensor,
    STRIDES: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tuple:
    pointers = expert_rows(stack, tl.load(ids + tl.minimum(slot, TOP_K - 1)), rows, STRIDES)
    if shared is not None:
        pointers = _or_shared(pointers, slot >= TOP_K, shared, 2, rows, STRIDES)
    return pointers


@triton.jit
def _down(
    inner: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    stack: tl.tuple,
    shared: tl.tuple,
    extra: tl.tensor,
    logit: tl.tuple,
    residual: tl.tensor,
    out: tl.tensor,
    scale: float,
    STRIDES: tl.constexpr,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    FORMAT: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, rows = tl.program_id(1), block_rows(tl.program_id(0), WIDTH, BN)
    ids, weights = ids + token * TOP_K, weights + token * TOP_K
    strips: tl.constexpr = (K + BK - 1) // BK
    # The routing is two kernels old, so the weights can be on their way while gate and up still run.
    pointers = _down_rows(ids, 0, stack, shared, rows, STRIDES, TOP_K)
    strip, scales = load_strip(pointers[0], pointers[1], 0, K, BK, FORMAT)
    bias = tl.zeros([BN], tl.float32)
    for slot in tl.static_range(SLOTS):
        prefetch_rows(_down_rows(ids, slot, stack, shared, rows, STRIDES, TOP_K)[0], PREFETCH, PDL)
        if stack[2] is not None:
            bias += tl.load(weights + slot) * expert_bias(stack, tl.load(ids + slot), rows, STRIDES)
    last_weight = shared_share(logit, token)

    await_inputs(PDL)
    sums = empty_sums(BN, BK, FORMAT)
    for index in tl.range(SLOTS * strips, num_stages=1):
        pair = index // strips
        values = load_vector(inner + (token * SLOTS + pair) * K, index % strips * BK, K, BK, FORMAT).to(tl.float32)
        values *= tl.load(weights + pair, pair < TOP_K, last_weight)
        current, current_scales = strip, scales
        following = _down_rows(ids, (index + 1) // strips, stack, shared, rows, STRIDES, TOP_K)
        start = tl.where(index + 1 < SLOTS * strips, (index + 1) % strips, strips) * BK
        strip, scales = load_strip(following[0], following[1], start, K, BK, FORMAT)
        sums = add_strip(sums, current, current_scales, values, FORMAT)
    wanted = tl.program_id(0) * BN + tl.arange(0, BN)
    store_sum(tl.sum(sums, 1) + bias, token, wanted, extra, logit, residual, out, scale, WIDTH)


def pair_experts_triton(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: ExpertWeights,
    shared: SharedExpert | None,
    extra: Tensor | None,
    norm: Norm | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    """`extra` is the shared expert's output, if it has been computed apart."""
    x, ids, weights, device = as_rows(x), ids.contiguous(), weights.float().contiguous(), x.device
    (tokens, top_k), width, inner_size = ids.shape, x.shape[1], experts.down.columns
    absorbed = None
    if shared is not None and extra is None:
        absorbed = tuple(part for w in shared[:3] for part in (w.data, w.data if w.scales is None else w.scales))
    logit = None if shared is None or shared.logit is None else (shared.logit, shared.logit.stride(0))
    residual = None if residual is None else residual.contiguous()
    slots = top_k + (absorbed is not None)
    inner = torch.empty(tokens, slots, inner_size, dtype=x.dtype, device=device)
    out = torch.empty(tokens, width, dtype=x.dtype if residual is None else residual.dtype, device=device)

    stack, strides = stack_operands(experts.gate_up)
    tiling = pair_tiling(experts.gate_up.format, width, False, tokens == 1, hardware(device))
    launch(
        _gate_up, (ceil_div(2 * inner_size, tiling.rows), tokens * slots), device,
        x, ids, stack, absorbed, norm_operands(norm), inner, x.stride(0), strides, top_k, slots, width, inner_size,
        experts.interleaved, tuple(experts.activation), format_of(experts.gate_up), tiling.rows, tiling.depth,
        num_warps=tiling.warps,
    )  # fmt: skip
    stack, strides = stack_operands(experts.down)
    tiling = pair_tiling(experts.down.format, inner_size, True, tokens == 1, hardware(device))
    launch(
        _down, (ceil_div(width, tiling.rows), tokens), device,
        inner, ids, weights, stack, absorbed, extra, logit, residual, out, float(scale),
        strides, top_k, slots, inner_size, width, format_of(experts.down), tiling.rows, tiling.depth,
        min(tiling.prefetch, inner_size * experts.down.data.element_size()) if tokens == 1 else 0,
        num_warps=tiling.warps,
    )  # fmt: skip
    return out
