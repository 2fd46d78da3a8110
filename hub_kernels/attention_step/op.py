import torch
from torch import Tensor

from ..backend import use_triton
from .inputs import AttentionStep
from .reference import attention_step_reference

MAX_KEY_BYTES = 1536  # Tiles of larger keys would not fit in shared memory.


@torch.compiler.disable
def attention_step(step: AttentionStep) -> Tensor:
    """Normalises and rotates the new queries and keys, caches keys and values, and attends.

    Returns [B * T, H, value size]. The kernel reads the lengths on the device, so one graph serves any context.
    """
    too_large = max(step.q.shape[-1], step.value_size) * step.q.element_size() > MAX_KEY_BYTES
    declined = f"a head takes more than {MAX_KEY_BYTES} bytes" if too_large else None
    if use_triton("attention_step", step.q, declined=declined):
        from .kernel import attention_step_triton

        return attention_step_triton(step)
    return attention_step_reference(step)
