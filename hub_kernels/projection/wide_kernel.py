"""The gated product for many tokens. It multiplies as fast as cuBLAS, and never stores the gate and up values."""

import torch
from torch import Tensor

from ..activation.kernel import gated
from ..descriptors import are_describable, describe
from ..launch import await_inputs, ceil_div, dot, hardware, launch, tl, triton
from ..norm.kernel import as_rows
from ..operands import Activation, Weight

TILE, DEPTH = 128, 64
BAND = 8  # tiles of tokens that run side by side, and so share the weights in L2
MIN_WAVES = 5  # cuBLAS fits its tiles to the GPU, which pays while a last, partly filled wave matters.
STAGES = 4


@triton.jit(do_not_specialize=["token_count"])
def _project_wide(
    x: tl.tensor_descriptor,
    gate: tl.tensor_descriptor,
    up: tl.tensor_descriptor,
    out: tl.tensor,
    token_count: int,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BAND: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BM: tl.constexpr = x.block_shape[0]
    BN: tl.constexpr = gate.block_shape[0]
    per_band: tl.constexpr = BAND * ((WIDTH + BN - 1) // BN)
    band, place = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(token_count, BM) - band, BAND)
    token, row = (band + place % height) * BM, place // height * BN
    gates, ups = tl.zeros([BM, BN], tl.float32), tl.zeros([BM, BN], tl.float32)
    await_inputs(PDL)
    for start in range(0, K, x.block_shape[1]):
        tile = x.load([token, start])
        gates = dot(tile, gate.load([row, start]).T, gates)
        ups = dot(tile, up.load([row, start]).T, ups)
    tokens, columns = (token + tl.arange(0, BM))[:, None], (row + tl.arange(0, BN))[None, :]
    places, inside = tokens.to(tl.int64) * WIDTH + columns, (tokens < token_count) & (columns < WIDTH)
    tl.store(out + places, gated(gates, ups, tl.constexpr(ACTIVATION[0]), ACTIVATION[1], ACTIVATION[2]), inside)


def _programs(x: Tensor, gate: Weight) -> int:
    return ceil_div(x.numel() // x.shape[-1], TILE) * ceil_div(gate.rows, TILE)


def suits_wide(x: Tensor, gate: Weight, up: Weight) -> bool:
    is_plain = all(w.bias is None and w.scales is None and w.columns == x.shape[-1] for w in (gate, up))
    is_large = _programs(x, gate) >= MIN_WAVES * hardware(x.device).processors and x.numel() >= 2 * TILE * x.shape[-1]
    return is_plain and is_large and x.is_contiguous() and are_describable(as_rows(x), gate.data, up.data)


def project_wide_triton(x: Tensor, gate: Weight, up: Weight, activation: Activation) -> Tensor:
    out, rows = torch.empty(*x.shape[:-1], gate.rows, dtype=x.dtype, device=x.device), as_rows(x)
    launch(
        _project_wide, (_programs(x, gate),), x.device,
        *(describe(matrix, TILE, DEPTH) for matrix in (rows, gate.data, up.data)), out, len(rows),
        gate.rows, gate.columns, tuple(activation), BAND, num_warps=8, num_stages=STAGES,
    )  # fmt: skip
    return out
