import torch
from torch import Tensor

from ..norm.reference import rms_norm_reference
from ..operands import Norm, Rotation


def rotary_tables_reference(positions: Tensor, frequencies: Tensor, magnitude: float) -> tuple[Tensor, Tensor]:
    angles = positions.float() * frequencies
    return angles.cos() * magnitude, angles.sin() * magnitude


def rotate_reference(heads: Tensor, rotation: Rotation, norm: Norm | None) -> Tensor:
    if norm is not None:
        heads = rms_norm_reference(heads, norm)
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]  # [N, 1, pairs]
    end = rotation.start + 2 * cos.shape[-1]
    is_whole = end - rotation.start == heads.shape[-1]
    turned = heads if is_whole else heads[..., rotation.start : end]
    turned = turned.to(torch.promote_types(heads.dtype, cos.dtype))  # Once, not in each of the four products.
    a, b = (turned[..., 0::2], turned[..., 1::2]) if rotation.interleaved else turned.chunk(2, dim=-1)
    pair = (torch.addcmul(a * cos, b, sin, value=-1), torch.addcmul(b * cos, a, sin))
    turned = (torch.stack(pair, dim=-1).flatten(-2) if rotation.interleaved else torch.cat(pair, -1)).to(heads.dtype)
    return turned if is_whole else torch.cat([heads[..., : rotation.start], turned, heads[..., end:]], dim=-1)
