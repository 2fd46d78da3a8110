"""Keeps memory busy during the steps of a layer that read next to nothing, such as routing.

Their kernels ask L2 for weights that a later product will read.
"""

from collections.abc import Sequence

from torch import Tensor

from .launch import PREFETCH_ROW, hardware, tl, triton

LANES = tl.constexpr(32)


def prefetch_spans(matrices: Sequence[Tensor], budget: int) -> tuple[tuple, ...]:
    """(matrix, first byte, bytes) within `budget`. A product asks for its first rows itself, so these are the last."""
    spans = []
    for matrix in matrices:
        size = min(matrix.nbytes, budget)
        if size and matrix.is_contiguous() and hardware(matrix.device).is_hopper:
            spans.append((matrix, matrix.nbytes - size, size))
            budget -= size
    return tuple(spans)


@triton.jit
def prefetch_share(spans: tl.tuple, program: int, programs: int) -> None:
    for index in tl.static_range(len(spans)):
        matrix, first, size = spans[index]
        piece = size // (LANES * programs) // 16 * 16
        if piece > 0:
            starts = matrix.to(tl.int64) + first + (program * LANES + tl.arange(0, LANES)) * piece
            tl.inline_asm_elementwise(PREFETCH_ROW, "=r,l,r,r", [starts & -16, LANES, piece], tl.int32, False, 1)
