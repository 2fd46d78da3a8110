"""The entry points of the kernel repository: the experts op for Transformers' own expert modules."""

from typing import Any

import torch
from torch import Tensor, nn

from ..activation.reference import activate_joined
from ..experts.op import routed_experts
from ..operands import Activation, ExpertWeights, Weight


def _identify_gate(module: Any) -> tuple[Activation, bool]:
    """(the activation, whether gate and up are interleaved), found by trying the module's own gate.

    Models override that method freely, so no attribute says what it computes.
    """
    candidates = [Activation("silu"), Activation("gelu"), Activation("relu")]
    if getattr(module, "limit", None) is not None:
        candidates.append(Activation("clamped_swiglu", float(module.limit), float(getattr(module, "alpha", 1))))
    magnitudes = torch.logspace(-2, 3, 64, device=module.down_proj.device, dtype=torch.float32)
    both = torch.stack([magnitudes, -magnitudes, -magnitudes.flip(0), magnitudes.flip(0)], dim=-1).view(1, -1)
    both = torch.cat([both, both.roll(1), both.flip(1), -both])
    expected = module._apply_gate(both)
    for activation in candidates:
        for interleaved in (False, True):
            if torch.allclose(activate_joined(both, activation, interleaved), expected, rtol=1e-5, atol=1e-5):
                return activation, interleaved
    raise ValueError(f"The fleetlm kernels do not implement the activation of {type(module).__name__}.")


def _operand(module: Any) -> ExpertWeights:
    if "_fleetlm_gate" not in module.__dict__:
        if not module.has_gate or module.has_post_expert_norm or module.gate_up_proj.element_size() == 1:
            raise ValueError(
                f"The fleetlm kernels need gated, unquantised experts without a norm, unlike {type(module).__name__}."
            )
        module._fleetlm_gate = _identify_gate(module)

    def weight(name: str) -> Weight:
        data, bias = getattr(module, name), getattr(module, f"{name}_bias") if module.has_bias else None
        return Weight(data.mT if module.is_transposed else data, bias)

    return ExpertWeights(weight("gate_up_proj"), weight("down_proj"), *module._fleetlm_gate)


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: tuple = ()
) -> Tensor:
    """A function for Transformers' `ALL_EXPERTS_FUNCTIONS`."""
    experts = module.operand() if hasattr(module, "operand") else _operand(module)
    if module._is_expert_parallel:  # Experts of other processes have an id past the last, and no weight.
        top_k_index = top_k_index.clamp(max=module.num_experts - 1)
    ids, weights = top_k_index.long().contiguous(), top_k_weights.float().contiguous()
    return routed_experts(hidden_states.contiguous(), ids, weights, experts._replace(adapters=adapters))


class Experts(nn.Module):
    """The same as a layer, for a `kernel_config` of this package's models."""

    has_backward = True
    can_torch_compile = False

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: tuple = ()
    ) -> Tensor:
        return experts_forward(self, hidden_states, top_k_index, top_k_weights, adapters)
