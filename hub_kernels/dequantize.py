"""Packed weights as ordinary tensors."""

import torch
from torch import Tensor

from .operands import Weight

MXFP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The values [..., out, in] of a weight in any format."""
    data, scales = weight.data, weight.scales
    if scales is None:
        return data
    if weight.block is None:
        codes = torch.tensor([*MXFP4_MAGNITUDES, *(-value for value in MXFP4_MAGNITUDES)], device=data.device)
        byte_values = torch.stack([codes.repeat(16), codes.repeat_interleave(16)], dim=-1)  # [256, (low, high)]
        values = torch.nn.functional.embedding(data.int(), byte_values).view(*scales.shape, 32)
        return values.mul_(torch.exp2(scales.float() - 127)[..., None]).flatten(-2).to(dtype)
    # The last block of a row or column may be partial.
    rows, columns = weight.block
    scales = scales.float().repeat_interleave(rows, dim=-2)[..., : weight.rows, :]
    scales = scales.repeat_interleave(columns, dim=-1)[..., : weight.columns]
    return data.view(torch.float8_e4m3fn).float().mul_(scales).to(dtype)
