"""Refuses the adapters that PEFT attaches without complaint, but that would give wrong results or damage files."""

from typing import Any

from accelerate.utils import has_offloaded_params
from transformers.utils import is_peft_available, logging

from ..layers.experts import StackedExperts
from ..layers.fp8 import is_fp8
from .expert_lora import MERGE_REFUSAL, ExpertLora

# The guard tells Transformers' remote-code loader that PEFT is optional.
if is_peft_available():
    from peft import LoraConfig
    from peft.tuners.lora import Linear as LinearLora
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

logger = logging.get_logger("transformers.fleetlm")

WEIGHT_FREE_INITS = (True, False, "gaussian", "eva", "nora")
UNPACK_FIRST = "Load the model again and call `model.dequantize()` first."


def check_fp8_options(config: "LoraConfig") -> None:
    """The other initialisations take FP8 numbers for the weights' values, or round the factors to FP8."""
    is_replaced_by_saved = config.init_lora_weights == "orthogonal" and config.inference_mode
    if config.init_lora_weights not in WEIGHT_FREE_INITS and not is_replaced_by_saved:
        raise ValueError(f"FP8 weights cannot take `init_lora_weights={config.init_lora_weights!r}`. {UNPACK_FIRST}")
    if config.kasa_config is not None:
        raise ValueError(f"FP8 weights cannot take `kasa_config`. {UNPACK_FIRST}")


class Fp8Lora(LinearLora):
    """PEFT's own layer, with a reason for what it cannot do to FP8 weights."""

    def update_layer(self, adapter_name: str, r: int, lora_alpha: int, config: "LoraConfig", **kwargs: Any) -> None:
        if is_fp8(self.get_base_layer()):
            check_fp8_options(config)
        super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if is_fp8(self.get_base_layer()):
            raise ValueError(MERGE_REFUSAL)
        super().merge(safe_merge, adapter_names)


def check_adapters(model: Any, configs: dict[str, Any]) -> None:
    """Runs when PEFT has wrapped the modules, and before it loads any saved values into them."""
    kinds = (BaseTunerLayer, AuxiliaryTrainingWrapper)
    wrappers = {path: module for path, module in model.named_modules() if isinstance(module, kinds)}
    _check_placement(model, list(wrappers.values()))
    for config in configs.values():
        if isinstance(config, LoraConfig):
            _check_experts(model, config)
    for path, wrapper in wrappers.items():
        if not any(map(is_fp8, wrapper.modules())):
            continue
        if type(wrapper) is LinearLora:
            wrapper.__class__ = Fp8Lora
            for adapter in wrapper.lora_A:
                check_fp8_options(configs[adapter])
        elif not isinstance(wrapper, Fp8Lora | ExpertLora):
            raise ValueError(f"`{path}` is in FP8, which takes no adapter but LoRA. {UNPACK_FIRST}")


def _check_placement(model: Any, wrappers: list[Any]) -> None:
    # `PeftModel.from_pretrained` has removed the hooks. It would next write the checkpoint's files again under its
    # own names, and over the originals if their path is relative.
    rewrites_files = "disk" in (getattr(model, "hf_device_map", None) or {}).values() and not hasattr(model, "_hf_hook")
    # Beside an offloaded weight, an adapter is made on the meta device, and loading it does nothing.
    if rewrites_files or any(has_offloaded_params(module) for wrapper in wrappers for module in wrapper.modules()):
        raise ValueError(
            "An adapter cannot be added to offloaded weights. Load the model again without offloading and add the "
            "adapter; then either merge and save it, or offload the result with `accelerate.cpu_offload`."
        )


def _check_experts(model: Any, config: "LoraConfig") -> None:
    stacks = {path: module for path, module in model.named_modules() if isinstance(module, StackedExperts)}
    for target in config.target_parameters or ():
        # PEFT skips a name that packed experts lack, if it finds any other target.
        owner, _, matrix = f".{target}".rpartition(".")
        named = (stack for path, stack in stacks.items() if f".{path}".replace(".base_layer", "").endswith(owner))
        if matrix in StackedExperts.matrices and any(stack.operand().down.format != "dense" for stack in named):
            raise ValueError(
                f"`target_parameters` names {target!r}, which is packed. Use `model.lora_config()`, or load the model "
                "again and call `model.dequantize()` first."
            )
    is_plain_config = config._custom_modules is None and not config.target_parameters
    if stacks and is_plain_config and not config.inference_mode:
        logger.warning_once(
            "This `LoraConfig` leaves the routed experts as they are, even with `all-linear`. `model.lora_config()` "
            "adapts them too; with `expert_rank=0` it leaves them out without this warning."
        )
