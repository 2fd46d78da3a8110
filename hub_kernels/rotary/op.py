from torch import Tensor

from ..backend import use_triton
from ..operands import Norm, Rotation
from .reference import rotary_tables_reference, rotate_reference


def rotary_tables(positions: Tensor, frequencies: Tensor, magnitude: float) -> tuple[Tensor, Tensor]:
    """Float32 (cos, sin) [N, pairs] times `magnitude`, for integer `positions` [N, 1] or [N, pairs]."""
    if use_triton("rotary", frequencies):
        from .kernel import rotary_tables_triton

        return rotary_tables_triton(positions, frequencies, magnitude)
    return rotary_tables_reference(positions, frequencies, magnitude)


def rotate(heads: Tensor, rotation: Rotation, norm: Norm | None = None) -> Tensor:
    """Normalises each head of `heads` [N, H, d] and rotates it, into a new tensor."""
    if use_triton("rotary", heads, norm):
        from .kernel import rotate_triton

        return rotate_triton(heads, rotation, norm)
    return rotate_reference(heads, rotation, norm)
