"""The LoRA config that reaches the experts."""

import os
import re
from typing import Any

from torch import nn
from transformers.utils import is_peft_available

from ..layers.experts import StackedExperts
from ..layers.fp8 import Fp8Linear
from .expert_lora import ExpertLora, check_expert_options
from .idle import idle_modules
from .peft_checks import Fp8Lora

# The guard tells Transformers' remote-code loader that PEFT is optional.
if is_peft_available():
    from peft import LoraConfig

EXPERTS = "experts"
MAX_DEFAULT_EXPERT_VALUES = 1 << 28  # 4 GiB with float32 gradients and AdamW's two moments


def default_expert_rank(stacks: list[StackedExperts], rank: int) -> int:
    """`rank`, halved until the adapters of all the experts fit."""
    weights = [weight for stack in stacks for weight in (stack.operand().gate_up, stack.operand().down)]
    values_per_rank = sum(len(weight.data) * (weight.rows + weight.columns) for weight in weights)
    while rank > 1 and rank * values_per_rank > MAX_DEFAULT_EXPERT_VALUES:
        rank //= 2
    return rank


def _idle_paths(model: Any, includes_vision: bool) -> list[str]:
    idle = idle_modules(model, model.text_stack, includes_vision, getattr(model, "draft_loss_weight", 0) > 0)
    return [name for name, module in model.named_modules() if any(module is part for part in idle)]


def _as_pattern(names: Any) -> str:
    """PEFT takes a regular expression for the whole path, or a list of its possible endings."""
    return names if isinstance(names, str) else rf"(.*\.)?({'|'.join(map(re.escape, sorted(names)))})"


def _exclude(config: "LoraConfig", pattern: str) -> None:
    earlier = config.exclude_modules
    config.exclude_modules = f"(?:{_as_pattern(earlier)})|{pattern}" if earlier else pattern


def _add_experts(config: "LoraConfig", rank: int) -> None:
    check_expert_options(config)
    targets = config.target_modules
    is_pattern = isinstance(targets, str)
    config.target_modules = f"(?:{targets})|{_as_pattern([EXPERTS])}" if is_pattern else {*targets, EXPERTS}
    if rank != config.r and EXPERTS not in config.rank_pattern:
        # The update keeps the scale that `lora_alpha` gives it in the other modules.
        alpha = config.lora_alpha * (rank / config.r) ** (0.5 if config.use_rslora else 1)
        config.rank_pattern = config.rank_pattern | {EXPERTS: rank}
        config.alpha_pattern = {EXPERTS: alpha} | config.alpha_pattern


def new_lora_config(model: Any, expert_rank: int | None, options: dict[str, Any]) -> "LoraConfig":
    if expert_rank is not None and (type(expert_rank) is not int or expert_rank < 0):
        raise ValueError(f"`expert_rank` is {expert_rank!r}; it must be a positive integer, or 0 for none.")
    config = LoraConfig(**options)
    has_default_targets = config.target_modules in (None, "all-linear")
    idle = _idle_paths(model, includes_vision=has_default_targets)
    prefixes = tuple(f"{path}." for path in idle)
    used = {name: module for name, module in model.named_modules() if not name.startswith(prefixes)}
    stacks = [module for module in used.values() if isinstance(module, StackedExperts)]

    if has_default_targets:
        linears = (name for name, module in used.items() if isinstance(module, nn.Linear) and module.out_features > 1)
        # A module that already has an adapter is known by its wrapper's name.
        paths = (name.removesuffix(".base_layer") for name in linears if ".layers." in name and ".lora_" not in name)
        config.target_modules = {path.rpartition(".")[2] for path in paths}
    if idle:
        _exclude(config, rf"{_as_pattern(idle)}\..*")
    if stacks and expert_rank != 0 and not config.target_parameters:
        _add_experts(config, expert_rank or default_expert_rank(stacks, config.r))
    return with_expert_layer(config)


def saved_lora_config(adapter: str | os.PathLike[str], options: dict[str, Any]) -> "LoraConfig":
    return with_expert_layer(LoraConfig.from_pretrained(os.fspath(adapter), **options))


def with_expert_layer(config: "LoraConfig") -> "LoraConfig":
    if not config.target_parameters:  # PEFT's own layer serves those.
        config._register_custom_module({StackedExperts: ExpertLora, Fp8Linear: Fp8Lora})
    return config
