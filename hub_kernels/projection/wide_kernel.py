"""Products of many tokens, as fast as cuBLAS's, with the activation or the residual that it would need a pass for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..activation.kernel import gated
from ..descriptors import are_describable, describe
from ..launch import await_inputs, dot, hardware, launch, tl, triton
from ..norm.kernel import as_rows
from ..operands import Activation, Weight
from ..products import load_residual
from ..rounding import ceil_div

TOKENS, ROWS, DEPTH = 128, 256, 64  # of a tile; gate and up share its rows
BAND = 16  # tiles of tokens that run side by side, and so share the weights in L2
# cuBLAS fits its tiles to the GPU, which pays where these would leave processors idle in the last wave.
MIN_WAVES, MIN_FILL = 3, 0.92


@triton.jit(do_not_specialize=["token_count"])
def _project_wide(
    x: tl.tensor_descriptor,
    matrix: tl.tensor_descriptor,
    up: tl.tensor_descriptor,
    residual: tl.tensor,
    out: tl.tensor,
    token_count: int,
    scale: float,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BAND: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BM: tl.constexpr = x.block_shape[0]
    BN: tl.constexpr = matrix.block_shape[0]
    per_band: tl.constexpr = BAND * ((WIDTH + BN - 1) // BN)
    band, place = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(token_count, BM) - band, BAND)
    token, row = (band + place % height) * BM, place // height * BN
    result, ups = tl.zeros([BM, BN], tl.float32), tl.zeros([BM, BN], tl.float32)
    await_inputs(PDL)
    for start in range(0, K, x.block_shape[1]):
        tile = x.load([token, start])
        result = dot(tile, matrix.load([row, start]).T, result)
        if up is not None:
            ups = dot(tile, up.load([row, start]).T, ups)
    tokens, columns = (token + tl.arange(0, BM))[:, None], (row + tl.arange(0, BN))[None, :]
    places, inside = tokens.to(tl.int64) * WIDTH + columns, (tokens < token_count) & (columns < WIDTH)
    if up is None:
        result = result * scale + load_residual(residual, places, inside)
    else:
        result = gated(result, ups, tl.constexpr(ACTIVATION[0]), ACTIVATION[1], ACTIVATION[2])
    tl.store(out + places, result, inside)


def _programs(x: Tensor, weights: Sequence[Weight]) -> int:
    return ceil_div(x.numel() // x.shape[-1], TOKENS) * ceil_div(weights[0].rows, ROWS // len(weights))


def suits_wide(x: Tensor, weights: Sequence[Weight]) -> bool:
    if not all(w.bias is None and w.scales is None and w.columns == x.shape[-1] for w in weights):
        return False
    tokens, processors = x.numel() // x.shape[-1], hardware(x.device).processors
    waves = ceil_div(_programs(x, weights), processors)
    is_full = tokens * weights[0].rows * len(weights) >= MIN_FILL * waves * processors * TOKENS * ROWS
    is_suited = waves >= MIN_WAVES and is_full and x.is_contiguous()
    return is_suited and are_describable(as_rows(x), *(weight.data for weight in weights))


def project_wide_triton(
    x: Tensor,
    weights: Sequence[Weight],
    activation: Activation | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The gated product of two matrices, or residual + scale * the product of one."""
    rows, first = as_rows(x), weights[0]
    out = torch.empty(*x.shape[:-1], first.rows, dtype=(x if residual is None else residual).dtype, device=x.device)
    matrix, up, *_ = *(describe(weight.data, ROWS // len(weights), DEPTH) for weight in weights), None
    launch(
        _project_wide, (_programs(x, weights),), x.device,
        describe(rows, TOKENS, DEPTH), matrix, up, None if residual is None else residual.contiguous(), out, len(rows),
        float(scale), first.rows, first.columns, activation and tuple(activation), BAND, num_warps=8, num_stages=4,
    )  # fmt: skip
    return out
