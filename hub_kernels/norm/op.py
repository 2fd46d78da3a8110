from torch import Tensor

from ..backend import use_triton
from ..operands import Norm
from .reference import rms_norm_reference

MAX_WIDTH = 1 << 15  # A program holds one whole row.


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    """Normalises the last axis of `x`, keeping its dtype. Without a norm, returns `x`."""
    if norm is None:
        return x
    if use_triton("norm", x, norm, declined=f"rows are wider than {MAX_WIDTH}" if x.shape[-1] > MAX_WIDTH else None):
        from .kernel import rms_norm_triton

        return rms_norm_triton(x, norm)
    return rms_norm_reference(x, norm)
