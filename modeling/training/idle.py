"""Keeps `DistributedDataParallel` going when a step leaves out a vision tower or a draft head."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel
from transformers.utils import logging

logger = logging.get_logger("transformers.fleetlm")

ALWAYS_USED = ("model", "language_model", "lm_head", "score")


class ZeroGradients(torch.autograd.Function):
    """A zero that gives each of its parameters a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return like.new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *map(torch.zeros_like, ctx.parameters)


def idle_modules(root: nn.Module, stack: Any, is_text_only: bool, trains_draft_head: bool) -> list[nn.Module]:
    """The parts of `root` that a step does not run: a draft head without a loss, and on text the vision parts."""
    path = next((name for name, module in root.named_modules() if module is stack), None)
    if path is None:
        return []
    idle = [] if trains_draft_head else list(stack.layers[stack.depth :])
    for step in path.split(".") if path else ():
        is_idle = is_text_only if step == "language_model" else not trains_draft_head
        if is_idle and isinstance(root, PreTrainedModel) and step in ALWAYS_USED:
            idle += [child for name, child in root.named_children() if name not in ALWAYS_USED]
        root = root.get_submodule(step)
    return idle


@torch.compiler.disable
def with_idle_gradients(hidden: Tensor, stack: Any, is_text_only: bool, trains_draft_head: bool) -> Tensor:
    """The text stack's output, tied to the trainable parameters that this step does not use.

    The wrapper waits for every gradient, unless it searches for unused parameters, which `Trainer` turns off
    with checkpointing. This sits in the text stack because TRL and PEFT bypass the outer model's call.
    """
    if getattr(stack.config, "mtp_loss_coef", 0) and not trains_draft_head:
        logger.warning_once(
            "`mtp_loss_coef` is set, but the draft head is not being trained: its loss needs a forward with `labels`. "
            "TRL's `SFTTrainer` computes a loss of its own; use `Trainer`."
        )
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or wrapper.find_unused_parameters:
        return hidden
    modules = idle_modules(wrapper.module, stack, is_text_only, trains_draft_head)
    parameters = [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]
    return hidden + ZeroGradients.apply(hidden.detach(), *parameters) if parameters else hidden
