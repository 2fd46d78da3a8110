from torch import Tensor

from ..backend import needs_gradient, use_triton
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
    declined = "its kernel gives the tables no gradient" if needs_gradient(rotation) else None
    if use_triton("rotary", heads, norm, declined=declined, backward=True):
        from .backward import DifferentiableRotation
        from .kernel import rotate_triton

        if needs_gradient(heads, norm):
            return DifferentiableRotation.apply(heads, rotation, *norm or ())
        return rotate_triton(heads, rotation, norm)
    return rotate_reference(heads, rotation, norm)
