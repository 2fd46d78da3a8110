"""The loss that spreads tokens over the experts."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.utils import logging

from ...hub_kernels.operands import Routing

logger = logging.get_logger("transformers.fleetlm")

HEAVY_COEFFICIENT = 0.1  # Ten times the largest that is commonly trained with.


def warn_of_heavy_balancing(coefficient: float) -> None:
    """For a training step that returns router logits, which TRL's trainers ask for by default."""
    if coefficient > HEAVY_COEFFICIENT:
        logger.warning_once(
            f"The config's `router_aux_loss_coef` is {coefficient}, at which the balancing loss can outweigh the "
            "language loss. Unless the trainer has its own value, pass a smaller one to `from_pretrained`."
        )


def balancing_loss(router_logits: Sequence[Tensor], routing: Routing, attention_mask: Tensor | None) -> Tensor:
    """E * sum over e of f_e * P_e, which is top-k when the load is even.

    Over the real tokens of all layers, f_e is the share that has expert e among its top k, and P_e is the
    expert's mean probability. `router_logits` are [B * T, E]; the mask's last T columns are these tokens'.
    """
    first = router_logits[0]
    real = first.new_ones(len(first), 1, dtype=torch.float32)
    if attention_mask is not None:
        real = (attention_mask[:, -(len(first) // len(attention_mask)) :] != 0).reshape(-1, 1).to(real)
    choices, probability = real.new_zeros(first.shape[-1]), real.new_zeros(first.shape[-1])
    real_choices = real.expand(-1, routing.top_k).flatten()
    for logits in router_logits:
        logits = logits.to(real)
        choices.index_add_(0, logits.topk(routing.top_k).indices.flatten(), real_choices)
        # A sigmoid router's probabilities are its scores divided by their sum.
        shares = (torch.nn.functional.logsigmoid(logits) if routing.sigmoid else logits).softmax(-1)
        probability = probability + (shares * real).sum(0)
    rows = real.sum().clamp(min=1) * len(router_logits)
    return len(choices) * (choices / rows * probability / rows).sum()
