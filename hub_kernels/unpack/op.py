import functools

import torch
from torch import Tensor

from ..backend import meant_device, use_triton
from ..dequantize import dequantize
from ..operands import Weight


@functools.cache
def _converts_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def format_obstacle(weight: Weight) -> str | None:
    """Why no kernel can read this weight, or None."""
    if weight.block is None:
        return None
    if weight.block[1] not in (16, 32, 64, 128):
        return "FP8 blocks must be 16, 32, 64 or 128 columns wide"
    return (
        None if _converts_fp8(meant_device(weight.data.device)) else "FP8 kernels need compute capability 8.9 or later"
    )


def unpack(weight: Weight, x: Tensor) -> Tensor:
    """The values [out, in] of a matrix in any format. Packed ones come in the dtype of `x`, their other factor."""
    if weight.scales is None:
        return weight.data
    if not use_triton("unpack", x, declined=format_obstacle(weight), backward=True):
        return dequantize(weight, x.dtype)
    from .kernel import unpack_triton

    return unpack_triton(Weight(weight.data[None], None, weight.scales[None], weight.block), x.dtype)[0]
