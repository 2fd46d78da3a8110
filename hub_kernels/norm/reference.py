import torch
from torch import Tensor

from ..operands import Norm


def rms_norm_reference(x: Tensor, norm: Norm) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + norm.eps)
    if norm.cast_first:
        return (unit.to(x.dtype) * norm.weight).to(x.dtype)
    weight = norm.weight.to(wide.dtype)
    return (unit * (weight + norm.offset if norm.offset else weight)).to(x.dtype)
