"""Tensor, expert and FSDP plans in Transformers' terms, read off a model's modules."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.distributed.tensor_parallel import TensorParallelLayer

from ..layers.attention import GroupedQueryAttention
from ..layers.block import Block
from ..layers.experts import StackedExperts
from ..layers.mlp import GatedMLP

Plan = dict[str, str]

SHARED_BY_HEADS = "fleetlm_shared_by_heads"
MIXER_INPUTS = ("q_proj", "k_proj", "v_proj", "qkv_proj", "q_b_proj", "kv_b_proj", "in_proj_qkv", "in_proj_z")
MIXER_OUTPUTS = ("o_proj", "out_proj")


class SharedByHeads(TensorParallelLayer):
    """A norm that every process applies to its own heads, so that its gradient is the sum of theirs.

    Transformers' style for this sums `.grad`, which counts accumulated gradients again at every backward pass.
    """

    @contextlib.contextmanager
    def context_around_forward(self, module: Any, mesh: Any) -> Iterator[None]:
        from torch.distributed.tensor import DTensor, Partial, Replicate

        weight = module._parameters["weight"]
        replicated = DTensor.from_local(weight, mesh, [Replicate()], run_check=False)
        module._parameters["weight"] = replicated.to_local(grad_placements=[Partial()])
        try:
            yield
        finally:
            module._parameters["weight"] = weight


def _rule(*names: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", ".".join(filter(None, names)))


def _mixer_rules(mixer: Any, config: Any, processes: int) -> Plan:
    """Each process takes some heads if it can. Else it holds a part of each matrix, and mixes all heads."""
    is_latent = hasattr(mixer, "kv_b_proj")
    groups = config.num_attention_heads if is_latent else config.key_value_heads
    if (is_latent or isinstance(mixer, GroupedQueryAttention)) and groups % processes == 0:
        rules = dict.fromkeys(MIXER_INPUTS, "colwise") | dict.fromkeys(MIXER_OUTPUTS, "rowwise")
        rules |= {"q_norm": SHARED_BY_HEADS, "k_norm": SHARED_BY_HEADS, "kv_a_proj_with_mqa": "mla_kv_a_proj"}
        if "sinks" in mixer._parameters:
            rules |= {"": "local_params", "sinks": "colwise"}
    else:
        rules = dict.fromkeys(MIXER_INPUTS, "colwise_gather_output")
        rules |= dict.fromkeys(MIXER_OUTPUTS, "rowwise_split_input")
    return {name: style for name, style in rules.items() if not name or hasattr(mixer, name)}


def tensor_plan(model: Any, processes: int) -> Plan:
    config = model.config.get_text_config()
    plan: Plan = {}
    for name, module in model.named_modules():
        if isinstance(module, Block):
            rules = _mixer_rules(module.mixer, config, processes)
            plan |= {_rule(name, module.mixer_name, part): style for part, style in rules.items()}
        elif isinstance(module, GatedMLP):
            plan |= {_rule(name, "gate_proj"): "colwise", _rule(name, "up_proj"): "colwise"}
            plan[_rule(name, "down_proj")] = "rowwise"
        elif module is model.get_input_embeddings():
            plan[name] = "embedding_rowwise"
        elif name == "lm_head":
            plan[name] = "colwise_gather_output"
    # A packed projection cannot be split, since its blocks of scales do not follow the heads, nor can its partners.
    for name, module in model.named_modules():
        if plan.get(_rule(name), "").startswith(("colwise", "rowwise")) and type(module) is not nn.Linear:
            owner = _rule(name.rpartition(".")[0]) or name
            plan = {rule: style for rule, style in plan.items() if not f"{rule}.".startswith(f"{owner}.")}
    return plan


def expert_plan(model: nn.Module) -> Plan:
    plan: Plan = {}
    for name, module in model.named_modules():
        if isinstance(module, StackedExperts):
            plan |= {_rule(name, part): "grouped_gemm" for part, _ in module.named_parameters(recurse=False)}
            plan[_rule(name)] = "ep_dispatch_experts"
    return plan


def fsdp_plan(model: nn.Module, is_expert_parallel: bool) -> Plan:
    """Blocks, banks and vision parts are gathered while they run. The rest stays with the root, for fused ops."""

    def units(module: nn.Module, name: str) -> Iterator[str]:
        if isinstance(module, StackedExperts) and is_expert_parallel:
            return  # Transformers wraps these itself.
        if isinstance(module, Block | StackedExperts) or type(module).__module__.startswith("transformers.models."):
            yield _rule(name)
            return
        for child_name, child in module.named_children():
            yield from units(child, _rule(name, child_name))

    return dict.fromkeys(units(model, ""), "free_full_weight")
