"""The base of every model class: initialisation, strict loading and the attention backends on offer."""

import os
from typing import Any, Self

from torch import nn
from transformers import PreTrainedModel
from transformers import initialization as init

from ..transformers_hooks import CheckpointNames
from .strict_loading import check_loaded_tensors, naming_damaged_files

ATTENTION_BACKENDS = ("sdpa", "eager")


class FleetPreTrainedModel(CheckpointNames, PreTrainedModel):
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["Block"]
    _skip_keys_device_placement = ["cache"]
    _keys_to_ignore_on_load_unexpected = [r"rotary_emb\."]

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

    def get_correct_attn_implementation(self, requested_attention: str | None, is_init_check: bool = False) -> str:
        if requested_attention not in (None, *ATTENTION_BACKENDS):
            raise ValueError(
                f"`attn_implementation` is {requested_attention!r}; allowed values are {', '.join(ATTENTION_BACKENDS)}."
            )
        return requested_attention or "sdpa"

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
