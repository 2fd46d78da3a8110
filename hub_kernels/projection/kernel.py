"""One launch for up to four matrices that share their input, for a few tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..activation.kernel import gated_pairs
from ..launch import await_inputs, ceil_div, hardware, launch, power_of_two, prefetch_rows, tl, triton
from ..norm.kernel import as_rows, rms_norm_triton
from ..operands import Activation, Norm, Weight
from ..products import format_of, rows_per_scale, tile_product, vector_product
from .tiling import tile_tiling, vector_tiling

NO_ACTIVATION = (None, 0.0, 0.0)


@triton.jit
def _locate(ROWS: tl.constexpr, BN: tl.constexpr, IS_GATED: tl.constexpr) -> tl.tuple:
    """This program's (matrix, rows in it, that matrix's size, where its results start)."""
    block, lanes = tl.program_id(0), tl.arange(0, BN)
    if IS_GATED:
        return lanes % 2, block * (BN // 2) + lanes // 2, block * 0 + ROWS[0], block * 0
    else:
        matrix, size, start = block * 0, block * 0 + ROWS[0], block * 0
        for index in tl.static_range(1, len(ROWS)):
            blocks = (ROWS[index - 1] + BN - 1) // BN
            is_later = (matrix == index - 1) & (block >= blocks)
            matrix, size = tl.where(is_later, index, matrix), tl.where(is_later, ROWS[index], size)
            block, start = block - is_later * blocks, start + is_later * ROWS[index - 1]
        return matrix, block * BN + lanes, size, start


@triton.jit
def _pick(pointers: tl.tuple, matrix: tl.tensor) -> tl.tensor:
    picked = pointers[0] + matrix * 0
    for index in tl.static_range(1, len(pointers)):
        picked = tl.where(matrix == index, pointers[index], picked)
    return picked


@triton.jit
def _finish(
    result: tl.tensor,
    tokens: tl.tensor,
    token_count: int,
    columns: tl.tensor,
    inside: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    scale: float,
    WIDTH: tl.constexpr,
) -> None:
    places = tokens[:, None] * WIDTH + columns[None, :]
    inside = (tokens < token_count)[:, None] & inside[None, :]
    result *= scale
    if residual is not None:
        result += tl.load(residual + places, inside).to(tl.float32)
    tl.store(out + places, result, inside)


@triton.jit(do_not_specialize=["token_count"])
def _project(
    x: tl.tensor,
    weights: tl.tuple,
    scales: tl.tuple,
    biases: tl.tuple,
    norm: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    token_count: int,
    x_stride: int,
    eps: float,
    scale: float,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    ROWS_PER_SCALE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPAN: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    is_gated: tl.constexpr = ACTIVATION[0] is not None
    matrix, wanted, size, start = _locate(ROWS, BN, is_gated)
    rows = tl.minimum(wanted, size - 1)
    pointers = _pick(weights, matrix) + rows.to(tl.int64) * K
    scale_pointers = pointers
    if scales is not None:
        scale_pointers = _pick(scales, matrix) + rows // ROWS_PER_SCALE * ((K + FORMAT[1] - 1) // FORMAT[1])
    bias = tl.zeros([BN], tl.float32)
    for index in tl.static_range(len(ROWS)):
        if biases[index] is not None:
            bias += tl.load(biases[index] + rows, (matrix == index) & (tl.program_id(1) == 0), 0.0).to(tl.float32)

    tokens = tl.arange(0, BM)
    if BM == 1:
        result = vector_product(x, pointers, scale_pointers, norm, eps, OFFSET, K, BK, FORMAT, PREFETCH, PDL)[None, :]
    else:
        first = tl.program_id(1) * SPAN
        prefetch_rows(pointers + first, PREFETCH, PDL)
        await_inputs(PDL)
        x_rows = x + tl.minimum(tokens, token_count - 1) * x_stride
        result = tile_product(x_rows, pointers, scale_pointers, 1, first, SPAN, K, BK, FORMAT)
        out += tl.program_id(1) * token_count * WIDTH
    result += bias[None, :]
    if is_gated:
        result = gated_pairs(result, ACTIVATION)
        units = tl.program_id(0) * (BN // 2) + tl.arange(0, BN // 2)
        _finish(result, tokens, token_count, units, units < size, residual, out, scale, WIDTH)
    else:
        _finish(result, tokens, token_count, start + wanted, wanted < size, residual, out, scale, WIDTH)


@triton.jit(do_not_specialize=["token_count"])
def _add_splits(
    parts: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    token_count: int,
    scale: float,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """In a fixed order, where atomics would make results vary from run to run."""
    token, columns = tl.program_id(1) + tl.arange(0, 1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    total = tl.zeros([1, BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + (split * token_count + token[:, None]) * WIDTH + columns, columns[None, :] < WIDTH)
    _finish(total, token, token_count, columns, columns < WIDTH, residual, out, scale, WIDTH)


def project_triton(
    x: Tensor,
    weights: Sequence[Weight],
    norm: Norm | None,
    dtype: torch.dtype,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The products side by side, [..., all rows]; or, with an activation, the gated product of two matrices."""
    first, device, leading = weights[0], x.device, x.shape[:-1]
    sizes, columns = tuple(weight.rows for weight in weights), x.shape[-1]
    width, tokens = sum(sizes) if activation is None else sizes[0], x.numel() // columns
    weight_format = format_of(first)
    if tokens == 1:
        block_tokens, tiling = 1, vector_tiling(sum(sizes), columns, first.data.element_size(), hardware(device))
        if activation is not None:
            tiling = tiling._replace(rows=max(tiling.rows, 2))  # a gate row and its up row
    else:
        x, norm = x if norm is None else rms_norm_triton(x, norm), None
        block_tokens = power_of_two(tokens, 16)
        tiling = tile_tiling(block_tokens, sum(sizes), columns, x.element_size(), activation is None, hardware(device))
        if first.block is not None:
            tiling = tiling._replace(depth=min(tiling.depth, first.block[1]))
    x, residual = as_rows(x), None if residual is None else residual.contiguous()
    span = ceil_div(columns, tiling.splits * tiling.depth) * tiling.depth
    splits = ceil_div(columns, span)
    out = torch.empty(*leading, width, dtype=dtype, device=device)
    parts = out if splits == 1 else torch.empty(splits, tokens, width, dtype=torch.float32, device=device)
    if activation is None:
        blocks = sum(ceil_div(size, tiling.rows) for size in sizes)
    else:
        blocks = ceil_div(width, tiling.rows // 2)
    prefetch = min(tiling.prefetch, (columns - (splits - 1) * span) * first.data.element_size())
    launch(
        _project, (blocks, splits), device,
        x, tuple(weight.data for weight in weights),
        None if first.scales is None else tuple(weight.scales for weight in weights),
        tuple(weight.bias for weight in weights), None if norm is None else norm.weight,
        residual if splits == 1 else None, parts, tokens, x.stride(0) if tokens > 1 else 0,
        0.0 if norm is None else norm.eps, float(scale) if splits == 1 else 1.0, 0.0 if norm is None else norm.offset,
        sizes, width, columns, weight_format, rows_per_scale(first), tuple(activation or NO_ACTIVATION),
        block_tokens, tiling.rows, tiling.depth, span, prefetch,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if splits > 1:
        grid = (ceil_div(width, 512), tokens)
        launch(_add_splits, grid, device, parts, residual, out, tokens, float(scale), width, splits, 512)
    return out
