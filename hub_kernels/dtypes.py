import torch
from torch import Tensor

from .backend import needs_gradient


def is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def is_inference(x: Tensor, *operands: object) -> bool:
    """Whether an op may compute in the dtype of `x`, with nothing kept for a backward pass."""
    return not (is_autocast(x) or needs_gradient(x, *operands))


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would multiply `x` here and now."""
    return torch.get_autocast_dtype(x.device.type) if is_autocast(x) and x.dtype != torch.float64 else x.dtype
