"""One launch for all the matrices that share their input, for a few tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..activation.kernel import gated_pairs
from ..launch import await_inputs, hardware, launch, prefetch_rows, tl, triton
from ..norm.kernel import as_rows, norm_operands, rms_norm_triton
from ..operands import Activation, Norm, Weight
from ..products import first_strip, format_of, load_residual, rows_per_scale, tile_product, vector_product
from ..rounding import ceil_div, power_of_two
from .plan import plan_projection


@triton.jit
def _locate(block: int, RUN: tl.constexpr, BN: tl.constexpr, IS_GATED: tl.constexpr) -> tl.tuple:
    """This program's (matrix, rows in it, that matrix's size, where its results start)."""
    lanes = tl.arange(0, BN)
    if IS_GATED:
        return lanes % 2, block * (BN // 2) + lanes // 2, block * 0 + RUN.sizes[0], block * 0
    else:
        matrix, size, start = block * 0, block * 0 + RUN.sizes[0], block * 0
        for index in tl.static_range(1, len(RUN.sizes)):
            blocks = (RUN.sizes[index - 1] + BN - 1) // BN
            is_later = (matrix == index - 1) & (block >= blocks)
            matrix, size = tl.where(is_later, index, matrix), tl.where(is_later, RUN.sizes[index], size)
            block, start = block - is_later * blocks, start + is_later * RUN.sizes[index - 1]
        return matrix, block * BN + lanes, size, start


@triton.jit
def _pick(pointers: tl.tuple, matrix: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    picked = pointers[RUN.first_matrix] + matrix * 0
    for index in tl.static_range(1, len(RUN.sizes)):
        picked = tl.where(matrix == index, pointers[RUN.first_matrix + index], picked)
    return picked


@triton.jit
def _project_run(
    x: tl.tensor,
    weights: tl.tuple,
    scales: tl.tuple,
    biases: tl.tuple,
    norm: tl.tuple,
    residual: tl.tensor,
    out: tl.tensor,
    token_count: int,
    x_stride: int,
    scale: float,
    INDEX: tl.constexpr,
    S: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    RUN: tl.constexpr = S.runs[INDEX]
    FORMAT: tl.constexpr = RUN.format
    block = tl.program_id(0) - RUN.first_block
    matrix, wanted, size, start = _locate(block, RUN, S.rows, S.activation is not None)
    rows = tl.minimum(wanted, size - 1)
    pointers = _pick(weights, matrix, RUN) + rows.to(tl.int64) * S.columns
    scale_pointers = pointers
    if FORMAT[0] != "dense":
        scale_pointers = _pick(scales, matrix, RUN) + rows // RUN.rows_per_scale * tl.cdiv(S.columns, FORMAT[1])
    bias = tl.zeros(rows.shape, tl.float32)
    for index in tl.static_range(len(RUN.sizes)):
        if biases[RUN.first_matrix + index] is not None:
            is_here = (matrix == index) & (tl.program_id(1) == 0)
            bias += tl.load(biases[RUN.first_matrix + index] + rows, is_here, 0.0).to(tl.float32)

    if S.activation is not None:
        wanted = block * (S.rows // 2) + tl.arange(0, S.rows // 2)
    tokens, first = tl.arange(0, S.tokens), tl.program_id(1) * S.span
    places = tokens[:, None] * S.width + (RUN.first_result + start + wanted)[None, :]
    inside = (tokens < token_count)[:, None] & (wanted < size)[None, :]
    if S.tokens == 1:
        strip = first_strip(pointers, scale_pointers, norm, S.columns, S.depth, FORMAT)
    prefetch_rows(pointers + first, RUN.prefetch, PDL)

    await_inputs(PDL)
    before = load_residual(residual, places, inside)
    if S.tokens == 1:
        result = vector_product(x, strip, pointers, scale_pointers, norm, S.columns, S.depth, FORMAT)[None, :]
    else:
        x_rows = x + tl.minimum(tokens, token_count - 1) * x_stride
        result = tile_product(x_rows, pointers, scale_pointers, 1, first, S.span, S.columns, S.depth, FORMAT)
        out += tl.program_id(1) * token_count * S.width
    result += bias[None, :]
    if S.activation is not None:
        result = gated_pairs(result, tl.constexpr(S.activation))
    tl.store(out + places, before + result * scale, inside)


@triton.jit(do_not_specialize=["token_count"])
def _project(
    x: tl.tensor,
    weights: tl.tuple,
    scales: tl.tuple,
    biases: tl.tuple,
    norm: tl.tuple,
    residual: tl.tensor,
    out: tl.tensor,
    token_count: int,
    x_stride: int,
    scale: float,
    S: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    for index in tl.static_range(len(S.runs)):
        if len(S.runs) == 1 or (block >= S.runs[index].first_block and block < S.runs[index].end_block):
            _project_run(x, weights, scales, biases, norm, residual, out, token_count, x_stride, scale, index, S, PDL)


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
    columns = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places, inside = tl.program_id(1) * WIDTH + columns, columns < WIDTH
    await_inputs(PDL)
    total = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * token_count * WIDTH + places, inside)
    tl.store(out + places, load_residual(residual, places, inside) + total * scale, inside)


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
    device, columns = x.device, x.shape[-1]
    matrices = tuple((w.rows, w.data.element_size(), format_of(w), rows_per_scale(w)) for w in weights)
    tokens = x.numel() // columns
    height = 1 if tokens == 1 else power_of_two(tokens, 16)
    if norm is not None and tokens > 1:
        x, norm = rms_norm_triton(x, norm), None
    plan = plan_projection(height, matrices, columns, x.element_size(), activation, hardware(device))
    width, splits = plan.sizes.width, plan.grid[1]
    out = torch.empty(*x.shape[:-1], width, dtype=dtype, device=device)
    parts = out if splits == 1 else torch.empty(splits, tokens, width, dtype=torch.float32, device=device)
    x, residual = as_rows(x), None if residual is None else residual.contiguous()
    data, biases, scales, _ = zip(*weights, strict=True)
    launch(
        _project, plan.grid, device,
        x, data, scales, biases, norm_operands(norm), residual if splits == 1 else None, parts,
        tokens, x.stride(0) if tokens > 1 else 0, float(scale) if splits == 1 else 1.0, plan.sizes,
        num_warps=plan.tiling.warps, num_stages=plan.tiling.stages, maxnreg=plan.tiling.registers,
    )  # fmt: skip
    if splits > 1:
        grid = (ceil_div(width, 512), tokens)
        launch(_add_splits, grid, device, parts, residual, out, tokens, float(scale), width, splits, 512)
    return out
