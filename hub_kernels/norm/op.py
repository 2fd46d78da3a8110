from torch import Tensor

from ..backend import needs_gradient, use_triton
from ..operands import Norm
from .reference import rms_norm_reference

MAX_WIDTH = 1 << 15  # A program holds one whole row.


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    """Normalises the last axis of `x`, keeping its dtype. Without a norm, returns `x`."""
    if norm is None:
        return x
    declined = f"rows are wider than {MAX_WIDTH}" if x.shape[-1] > MAX_WIDTH else None
    if use_triton("norm", x, norm, declined=declined, backward=True):
        from .backward import DifferentiableNorm
        from .kernel import rms_norm_triton

        return DifferentiableNorm.apply(x, *norm) if needs_gradient(x, norm.weight) else rms_norm_triton(x, norm)
    return rms_norm_reference(x, norm)
