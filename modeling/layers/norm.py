import torch
from torch import Tensor, nn

from ...hub_kernels.norm.op import rms_norm
from ...hub_kernels.operands import Norm
from .plain import is_plain


class RMSNorm(nn.Module):
    """x / rms(x) * (weight + offset). See `Norm` for `cast_first`."""

    def __init__(self, size: int, eps: float, offset: float = 0.0, cast_first: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.eps, self.offset, self.cast_first = eps, offset, cast_first

    def initial_values(self) -> dict[str, float]:
        return {"weight": 1 - self.offset}

    def operand(self) -> Norm:
        return Norm(self.weight, self.eps, self.offset, self.cast_first)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.operand())

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


def defer_norm(x: Tensor, module: RMSNorm | None) -> tuple[Tensor, Norm | None]:
    """(x, the norm for the next op to fuse) if the module is plain, else (normalised x, None)."""
    if module is None:
        return x, None
    return (x, module.operand()) if is_plain(module, RMSNorm) else (module(x), None)
