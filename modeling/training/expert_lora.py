"""A PEFT LoRA layer for stacked experts. It hands its factors to the experts op and never forms their product."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.utils import is_peft_available

from ...hub_kernels.operands import ExpertAdapters, LowRank, Weight
from ..layers.plain import weights_at_hand

# The guard tells Transformers' remote-code loader that PEFT is optional.
if is_peft_available():
    from peft import LoraConfig
    from peft.tuners.lora import LoraLayer
    from peft.tuners.tuners_utils import check_adapters_to_merge

MATRICES = ("gate_up", "down")
MERGED_VALUES = 1 << 26  # An update is formed this many weights at a time.
MERGE_REFUSAL = (
    "An adapter cannot be merged into packed weights, whose rounding would lose it. Call `model.dequantize()` first "
    "(for MXFP4 alone, `unpack_experts()` will do), or keep the adapter unmerged."
)


def check_expert_options(config: "LoraConfig") -> None:
    """LoRA's variants all work on one whole matrix."""
    variants = ("use_dora", "lora_bias", "alora_invocation_tokens", "arrow_config", "velora_config", "kasa_config")
    refused = [name for name in variants if getattr(config, name, None)]
    if config.init_lora_weights not in (True, False, "gaussian"):
        refused.append("init_lora_weights")
    if refused:
        raise ValueError(
            f"Expert adapters do not support `{refused[0]}={getattr(config, refused[0])!r}`. "
            "Pass `expert_rank=0` to leave the experts out."
        )


class ExpertLora(nn.Module, LoraLayer):
    """Each expert's matrices gain scaling * B @ A, with A [E, r, in] and B [E, out, r]. Dropout does not apply."""

    if TYPE_CHECKING:  # `LoraLayer`'s attributes would all pass for tensors or modules.

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, base_layer: nn.Module, adapter_name: str, config: "LoraConfig", **options: Any) -> None:
        super().__init__()
        LoraLayer.__init__(self, base_layer)
        self._active_adapter = adapter_name
        self.update_layer(adapter_name, options["r"], options["lora_alpha"], config)

    def _get_in_out_features(self, module: Any) -> tuple[int, int]:
        width = module.operand().down.rows
        return width, width

    def _weights(self) -> dict[str, Weight]:
        operand = self.get_base_layer().operand()
        return {name: getattr(operand, name) for name in MATRICES}

    def update_layer(self, adapter_name: str, r: int, lora_alpha: float, config: "LoraConfig", **kwargs: Any) -> None:
        check_expert_options(config)
        base = self.get_base_layer()
        if base._is_expert_parallel or any(type(parameter) is not nn.Parameter for parameter in base.parameters()):
            raise ValueError("Experts that are split across processes cannot take adapters. Pass `expert_rank=0`.")
        self.r[adapter_name], self.lora_alpha[adapter_name] = r, lora_alpha
        self.use_rslora[adapter_name] = config.use_rslora
        self.scaling[adapter_name] = lora_alpha / (math.sqrt(r) if config.use_rslora else r)
        narrow, widen = nn.ParameterDict(), nn.ParameterDict()
        for name, weight in self._weights().items():
            a = weight.data.new_empty(len(weight.data), r, weight.columns, dtype=torch.float32)
            b = a.new_zeros(len(weight.data), weight.rows, r)
            # As PEFT initialises a linear module's factors.
            if config.init_lora_weights == "gaussian":
                a.normal_(std=1 / r)
            else:
                a.uniform_(-(weight.columns**-0.5), weight.columns**-0.5)
            if config.init_lora_weights is False:
                b.uniform_(-(r**-0.5), r**-0.5)
            narrow[name], widen[name] = nn.Parameter(a), nn.Parameter(b)
        self.lora_A[adapter_name], self.lora_B[adapter_name] = narrow, widen
        self.set_adapter(self.active_adapters, inference_mode=config.inference_mode)

    def _move_adapter_to_device_of_base_layer(self, adapter_name: str, device: torch.device | None = None) -> None:
        device = device or self._weights()["down"].data.device
        if adapter_name in self.lora_A and device.type != "meta":
            self.lora_A[adapter_name].to(device)
            self.lora_B[adapter_name].to(device)

    def _factors(self, adapter: str, matrix: str, device: torch.device) -> LowRank:
        narrow, widen = self.lora_A[adapter], self.lora_B[adapter]
        with weights_at_hand(narrow, widen):
            return LowRank(narrow[matrix].to(device), widen[matrix].to(device), self.scaling[adapter])

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **kwargs: Any) -> Tensor:
        if kwargs.pop("adapter_names", None) is not None:
            raise ValueError("Expert adapters cannot differ between the rows of a batch; use `set_adapter`.")
        if self.disable_adapters and self.merged:
            self.unmerge()
        names = [] if self.disable_adapters or self.merged else self.active_adapters
        adapters = tuple(
            ExpertAdapters(*(self._factors(name, matrix, hidden_states.device) for matrix in MATRICES))
            for name in names
            if name in self.lora_A
        )
        return self.base_layer(hidden_states, top_k_index, top_k_weights, adapters=adapters)

    @torch.no_grad()
    def _add_update(self, adapter: str, sign: int) -> None:
        for name, weight in self._weights().items():
            if weight.data.is_meta:
                raise ValueError("An adapter cannot be merged into offloaded experts. Load the model on the CPU.")
            a, b, scale = self._factors(adapter, name, weight.data.device)
            step = max(1, MERGED_VALUES // (weight.rows * weight.columns))
            for start in range(0, len(a), step):
                part = slice(start, start + step)
                weight.data[part].add_(b[part].float() @ a[part].float(), alpha=sign * scale)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        for adapter in check_adapters_to_merge(self, adapter_names):
            if adapter not in self.lora_A:
                continue
            if self._weights()["down"].scales is not None:
                raise ValueError(MERGE_REFUSAL)
            factors = (*self.lora_A[adapter].values(), *self.lora_B[adapter].values())
            if safe_merge and not all(factor.isfinite().all() for factor in factors):
                raise ValueError(f"The adapter {adapter!r} holds values that are not finite, so it was not merged.")
            self._add_update(adapter, 1)
            self.merged_adapters.append(adapter)

    def unmerge(self) -> None:
        while self.merged_adapters:
            self._add_update(self.merged_adapters.pop(), -1)
