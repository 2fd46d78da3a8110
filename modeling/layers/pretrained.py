"""The base of every model class: initialisation and strict loading."""

import os
from typing import Any, Self

from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from ..transformers_fp8_hooks import Fp8Hooks
from ..transformers_hooks import CheckpointNames
from ..transformers_placement_hooks import PlacementHooks
from .strict_loading import check_loaded_tensors, naming_damaged_files


class FleetPreTrainedModel(Fp8Hooks, PlacementHooks, CheckpointNames, PreTrainedModel):
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block"]
    _skip_keys_device_placement = ["cache"]
    _keys_to_ignore_on_load_unexpected = [r"rotary_emb\."]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "peft_config" and isinstance(value, dict):  # PEFT's only word to a model that it has adapted.
            from ..training.peft_checks import check_adapters

            check_adapters(self, value)
        super().__setattr__(name, value)

    def _init_weights(self, module: nn.Module) -> None:
        """Matrices are random, vectors zero, and a module's `initial_values` take precedence."""
        if type(module).__module__.startswith(("torch.", "transformers.")):
            super()._init_weights(module)
            return
        constants = module.initial_values() if hasattr(module, "initial_values") else {}  # type: ignore[operator]
        for name, parameter in module.named_parameters(recurse=False):
            if name in constants or parameter.ndim == 1 or name.endswith("bias") or not parameter.is_floating_point():
                init.constant_(parameter, constants.get(name, 0))
            else:
                init.normal_(parameter, std=self.config.get_text_config().initializer_range)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any
    ) -> Self | tuple[Self, dict[str, Any]]:
        """As in Transformers, but a missing or unexplained tensor raises, and no Hub kernel is fetched unasked."""
        wants_report = kwargs.pop("output_loading_info", False)
        kwargs.setdefault("use_kernels", kwargs.get("kernel_config") is not None)
        with naming_damaged_files(pretrained_model_name_or_path, kwargs):
            model, report = super().from_pretrained(
                pretrained_model_name_or_path, *args, output_loading_info=True, **cls.with_published_names(kwargs)
            )
        check_loaded_tensors(model, report, pretrained_model_name_or_path, kwargs)
        return (model, report) if wants_report else model
