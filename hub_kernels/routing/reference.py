import torch
from torch import Tensor

from ..operands import Routing


def route_reference(logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if not routing.sigmoid:
        chosen, ids = logits.topk(routing.top_k)
        return ids, chosen.softmax(-1) * routing.scale
    scores = logits.sigmoid()
    ids = (scores if choice_bias is None else scores + choice_bias.detach()).topk(routing.top_k).indices
    weights = scores.gather(-1, ids)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids, weights * routing.scale
