import torch
from torch import Tensor


def cross_entropy_reference(logits: Tensor, targets: Tensor, scale: float) -> Tensor:
    """Each row's float32 loss under softmax(scale * logits). Overwrites `logits` [N, V] with softmax - one-hot."""
    log_probabilities = (logits.to(torch.promote_types(logits.dtype, torch.float32)) * scale).log_softmax(-1)
    rows = torch.arange(len(targets), device=logits.device)
    losses = -log_probabilities[rows, targets]
    errors = log_probabilities.exp_()
    errors[rows, targets] -= 1
    logits.copy_(errors)
    return losses
