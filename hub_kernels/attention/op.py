import torch
from torch import Tensor

from ..backend import needs_gradient, tensors_in, use_triton
from ..dtypes import product_dtype
from ..operands import NO_SINKS, Sinks
from .ranges import KeyRanges
from .reference import Keys, attention_reference, joined_keys

MAX_HEAD_SIZE = 256


@torch.compiler.disable
def attention(
    q: Tensor, k: Keys, v: Tensor, ranges: KeyRanges, scale: float, sinks: Sinks = NO_SINKS, dropout: float = 0.0
) -> Tensor:
    """Attention of q [N, H, d] over k [M, G, d] and v [M, G, value size]; returns [N, H, value size].

    A query that sees neither a key nor a sink key gives zero.
    """
    dtype = product_dtype(q)
    if any(x.dtype != dtype for x in tensors_in((q, k, v))):
        q, k, v = q.to(dtype), joined_keys(k).to(dtype), v.to(dtype)
    trains = needs_gradient(q, k, v, sinks)
    declined = None
    if dropout:
        declined = "the kernel has no dropout"
    elif max(q.shape[-1], v.shape[-1]) > MAX_HEAD_SIZE:
        declined = f"heads are larger than {MAX_HEAD_SIZE}"
    if use_triton("attention", q, k, v, sinks, declined=declined, backward=True):
        from .backward import DifferentiableAttention
        from .kernel import attention_triton

        if trains:
            return DifferentiableAttention.apply(q, joined_keys(k), v, *sinks, ranges, scale)
        return attention_triton(q, k, v, ranges, scale, sinks)
    return attention_reference(q, joined_keys(k), v, ranges, scale, sinks, dropout)
