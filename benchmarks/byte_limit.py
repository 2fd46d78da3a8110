"""The bytes that a decode step has to move."""

from typing import Any

import torch

from fleetlm.modeling.layers.cache import KeyValueLayer
from fleetlm.modeling.layers.experts import StackedExperts

BANDWIDTH = 3.1e12  # bytes per second that an H100 80GB reads


def step_bytes(model: Any, sequences: torch.Tensor, context: int) -> tuple[int, float]:
    """(bytes, distinct experts per expert layer) for the last token of `sequences`, with `context` tokens cached."""
    stack, rows = model.text_stack, len(sequences)
    with torch.no_grad():
        cache = model(sequences[:, :-1], logits_to_keep=1).cache
        routed = model(sequences[:, -1:], cache=cache, output_router_logits=True).router_logits or ()
    distinct = [logits.topk(stack.config.num_experts_per_tok).indices.unique().numel() for logits in routed]

    def size(module: torch.nn.Module) -> int:
        return sum(parameter.nbytes for parameter in module.parameters())

    blocks = stack.layers[: stack.depth]
    experts = [module for module in blocks.modules() if isinstance(module, StackedExperts)]
    total = size(blocks) + size(model.lm_head) - sum(map(size, experts))
    if banks := getattr(stack, "meta_mlp", None):
        experts, total = [banks[0].experts], total + len(blocks) * size(banks[0].gate)
    if distinct:
        total += sum(distinct) * size(experts[0]) // routed[0].shape[-1]
    for layer in cache.layers:
        if isinstance(layer, KeyValueLayer):
            visible = min(context, layer.window or context)
            total += sum(buffer[:, :, 0].nbytes for buffer in layer.buffers().values()) * visible
        else:
            total += 2 * rows * layer.states[0, 0].nbytes  # read and written
    return total, sum(distinct) / len(distinct) if distinct else 0.0
