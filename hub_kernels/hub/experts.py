"""Routed experts through Transformers' own `experts_implementation` functions, two of which use Hub kernels."""

from types import SimpleNamespace

from torch import Tensor
from transformers.integrations.deepgemm import load_deepgemm_kernel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.integrations.sonicmoe import load_sonicmoe_kernel

from ..activation.reference import activate_joined
from ..backend import needs_gradient, record_choice
from ..experts.reference import routed_experts_reference
from ..operands import ExpertWeights
from .table import EXPERTS_KERNELS

LOADERS = {"sonicmoe": load_sonicmoe_kernel, "deepgemm": load_deepgemm_kernel}


def load_experts_kernel(name: str, experts: ExpertWeights) -> None:
    """Fetches nothing if the kernel would compute something other than these experts do."""
    kernel, lack = EXPERTS_KERNELS.get(name), None
    if name != "eager" and experts.gate_up.format != "dense":
        lack = f"{experts.gate_up.format} weights"
    elif kernel is not None and kernel.activations and experts.activation.kind not in kernel.activations:
        lack = f"{experts.activation.kind} activation"
    if lack is not None:
        source = name if kernel is None else f"{name} ({kernel.repository})"
        raise ValueError(f"{source} does not support this model's {lack}. Use the default `experts_implementation`.")
    if kernel is not None:
        LOADERS[name]()


def _as_stock_module(experts: ExpertWeights) -> SimpleNamespace:
    """The attributes that Transformers' functions read from its own expert modules."""
    is_transposed = not experts.down.data.is_contiguous()
    gate_up, down = (weight.data.mT if is_transposed else weight.data for weight in (experts.gate_up, experts.down))
    return SimpleNamespace(
        gate_up_proj=gate_up,
        down_proj=down,
        gate_up_proj_bias=experts.gate_up.bias,
        down_proj_bias=experts.down.bias,
        num_experts=len(down),
        config=SimpleNamespace(hidden_act=experts.activation.kind),
        has_gate=True,
        has_bias=experts.down.bias is not None,
        has_post_expert_norm=False,
        is_transposed=is_transposed,
        is_concatenated=not experts.interleaved,
        _is_expert_parallel=False,
        _apply_gate=lambda both: activate_joined(both, experts.activation, experts.interleaved),
    )


def hub_experts(name: str, x: Tensor, ids: Tensor, weights: Tensor, experts: ExpertWeights) -> Tensor:
    """`routed_experts` by the named `experts_implementation`."""
    kernel = EXPERTS_KERNELS.get(name)
    record_choice("experts", f"torch: experts_implementation is {name}" if kernel is None else kernel.repository)
    if name == "eager":
        return routed_experts_reference(x, ids, weights, experts)
    if kernel is not None and not kernel.has_backward and needs_gradient(x, weights, experts):
        raise ValueError(
            f"{kernel.repository} gives no gradient. Train with the default `experts_implementation`, or run under "
            "`torch.no_grad()`."
        )
    return ALL_EXPERTS_FUNCTIONS[name](_as_stock_module(experts), x, ids, weights)
