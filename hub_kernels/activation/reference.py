import torch
import torch.nn.functional as F
from torch import Tensor

from ..operands import Activation


def activate_reference(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    kind, limit, alpha = activation
    if kind == "clamped_swiglu":
        gate = gate.clamp(max=limit)  # The gate has no lower clamp, and `up` gains 1.
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
    if kind == "fatrelu":
        return torch.where(gate >= limit, gate, 0) * up
    active = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu}[kind](gate)  # type: ignore[operator]
    return active * up if torch.is_grad_enabled() or active.dtype != up.dtype else active.mul_(up)


def activate_joined(both: Tensor, activation: Activation, interleaved: bool) -> Tensor:
    """The same for `both` [..., 2I]: the gate and then the up columns, or the two in turns."""
    gate, up = (both[..., 0::2], both[..., 1::2]) if interleaved else both.chunk(2, dim=-1)
    return activate_reference(gate, up, activation)
