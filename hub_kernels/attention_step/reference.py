import torch
from torch import Tensor

from ..attention.reference import masked_attention
from ..rotary.reference import rotate_reference
from .inputs import AttentionStep


def attention_step_reference(step: AttentionStep) -> Tensor:
    rows, _, capacity, _ = step.keys.shape
    q = rotate_reference(step.q, step.rotation, step.q_norm).unflatten(0, (rows, -1))
    k = rotate_reference(step.k, step.rotation, step.k_norm).unflatten(0, (rows, -1))
    tokens, device = q.shape[1], q.device
    values = step.keys[..., : step.value_size] if step.values is None else step.values

    lengths = step.lengths.tolist()
    used = min(max(lengths) + tokens, capacity)
    visible = None
    if tokens == 1 and min(lengths) == max(lengths) and lengths[0] < (step.window or capacity):
        # Every row sees every used slot, which is the usual case and needs no mask.
        slots: tuple = (slice(None), slice(None), lengths[0])
        new: tuple = (slice(None), 0)
    else:
        query_index = step.lengths[:, None] + torch.arange(tokens, device=device)  # [B, T]
        slots, new = (torch.arange(rows, device=device)[:, None], slice(None), query_index % capacity), (...,)
        newest = query_index[:, -1:]
        key_index = (newest - (newest - torch.arange(used, device=device)) % capacity)[:, None]  # [B, 1, used]
        distance = query_index[..., None] - key_index
        visible = ((key_index >= 0) & (distance >= 0) & (distance < (step.window or capacity)))[:, None]
    step.keys[slots] = k[new].to(step.keys.dtype)
    if step.v is not None:
        values[slots] = step.v.unflatten(0, (rows, -1))[new].to(values.dtype)

    keys, values = step.keys[:, :, :used], values[:, :, :used]
    out = masked_attention(q.transpose(1, 2), keys, values, visible, step.scale, step.sinks)
    out = out.transpose(1, 2).flatten(0, 1)
    return out if step.gate is None else out * torch.sigmoid(step.gate)
