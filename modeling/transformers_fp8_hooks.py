"""The hooks of Transformers' models that keep FP8 weights packed, with no quantiser. Some are private."""

import contextvars
import functools
import os
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ..configuration.packing import fp8_section
from .layers.fp8 import SCALE_SUFFIX, is_fp8
from .layers.fp8_layout import declare_configured, declare_stored
from .layers.plain import check_unpackable
from .layers.strict_loading import stored_tensors

_is_building = contextvars.ContextVar("is_building", default=False)


def _packed_from_the_start(construct: Callable[..., None]) -> Callable[..., None]:
    """Runs the outermost constructor of an FP8 model on the meta device, so that its wide weights never exist."""

    @functools.wraps(construct)
    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        if _is_building.get() or fp8_section(args[0] if args else kwargs.get("config")) is None:
            construct(self, *args, **kwargs)
            return
        device = nn.LayerNorm(1).weight.device  # Where parameters go, under accelerate's contexts too.
        token = _is_building.set(True)
        try:
            with torch.device("meta"):
                construct(self, *args, **kwargs)
        finally:
            _is_building.reset(token)
        declare_configured(self)
        _check_experts_kernel(self)
        if device.type != "meta":
            _fill(self.to_empty(device=device))

    return build


def _check_experts_kernel(model: Any) -> None:
    """Again, since the experts were not packed yet when the constructor asked."""
    model.get_correct_experts_implementation(model.config.get_text_config()._experts_implementation)


def _fill(model: Any) -> None:
    for module in filter(is_fp8, model.modules()):
        module.randomize_fp8(model.config.get_text_config().initializer_range)
        for name in module.matrices:
            for suffix in ("", SCALE_SUFFIX):
                getattr(module, name + suffix)._is_hf_initialized = True
    model.init_weights()


class Fp8Hooks(PreTrainedModel):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _packed_from_the_start(cls.__init__)  # type: ignore[method-assign]

    @property
    def dtype(self) -> torch.dtype:
        """The type of the activations. Transformers would take that of the first float parameter, packed or not."""
        floats = (p for name, p in self.named_parameters() if p.is_floating_point() and not name.endswith(SCALE_SUFFIX))
        return next(parameter.dtype for parameter in floats if parameter.element_size() > 1)

    def dequantize(self, dtype: torch.dtype | None = None) -> Self:
        """Expands FP8 weights in place to the model's dtype, which makes them trainable and lets adapters merge."""
        if getattr(self, "hf_quantizer", None) is not None:
            return super().dequantize(dtype)
        packed: list[Any] = list(filter(is_fp8, self.modules()))
        check_unpackable(packed)
        for owner in self.modules():
            if hasattr(owner, "block_graphs"):
                owner.block_graphs.clear()  # They would keep the packed weights alive.
        if dtype is not None:
            self.to(dtype)
        dtype = self.dtype
        for module in packed:
            module.unpack_fp8(dtype)
        while section := fp8_section(self.config):
            section.packed_weights = {"quant_method": "mxfp4"} if section.packing.has_mxfp4 else None
        return self

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Also takes `quantization_config=FineGrainedFP8Config(dequantize=True)` as a request to unpack."""
        request = quantization_request(kwargs, "fp8")
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if request.get("dequantize"):
            model.dequantize()
        elif request and fp8_section(model.config) is None:
            raise ValueError("This checkpoint is not in FP8. `fleetlm convert --quantize fp8` makes one that is.")
        return loaded

    @classmethod
    def _load_pretrained_model(
        cls, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **kwargs: Any
    ) -> Any:
        # An adapter is loaded through this hook too, into a model that already has its weights.
        if fp8_section(model.config) is not None and not getattr(model, "_hf_peft_config_loaded", False):
            if load_config.hf_quantizer is not None:
                raise ValueError("FP8 weights cannot be quantised again. `fleetlm convert --unpack` expands them.")
            rules, own = load_config.weight_mapping or [], model.state_dict()
            kinds = [[rule for rule in rules if isinstance(rule, kind)] for kind in (WeightRenaming, WeightConverter)]

            def parameter_of(name: str) -> str:
                renamed = rename_source_key(name, kinds[0], kinds[1], model.base_model_prefix, own)[0]
                return name if renamed not in own else renamed

            declare_stored(model, state_dict or stored_tensors(checkpoint_files or []), parameter_of)
            _check_experts_kernel(model)
        return super()._load_pretrained_model(model, state_dict, checkpoint_files, load_config, **kwargs)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        stacks = (module for module in self.modules() if getattr(module, "has_partial_halves", False))
        if not kwargs.get("save_original_format", True) and any(stack.has_split_scales for stack in stacks):
            raise ValueError("These experts' partial FP8 blocks would be misread if stacked: save the original format.")
        super().save_pretrained(*args, **kwargs)


def quantization_request(load_arguments: dict[str, Any], method: str) -> dict[str, Any]:
    """Takes a `quantization_config` of this method out of the arguments, so that no stock quantiser starts."""
    request: Any = load_arguments.get("quantization_config")
    options = request.to_dict() | vars(request) if hasattr(request, "to_dict") else request or {}
    if options.get("quant_method") != method:
        return {}
    del load_arguments["quantization_config"]
    return options
