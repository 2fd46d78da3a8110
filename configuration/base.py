"""What the configs of all families share."""

import dataclasses
import os
from typing import Any, ClassVar, Self

import torch
from transformers import PreTrainedConfig

from .export import export_code, flat_name
from .packing import Packing, read_packing
from .validation import (
    MAX_LAYERS,
    MAX_SIZE,
    check_annotated,
    check_choice,
    check_integer,
    check_multiple,
    check_number,
    check_rope,
    check_section,
    read_config_file,
    report_near_misses,
)

ACTIVATIONS = ("silu", "fatrelu", "gelu", "relu")
DTYPES = ("bfloat16", "float16", "float32", "float64")
STOCK_FIELDS = frozenset(field.name for field in dataclasses.fields(PreTrainedConfig))


class FleetConfig(PreTrainedConfig):
    """A config that checks its values and saves the code of its models beside itself."""

    # Dotted paths inside the package, and the class that each Auto class builds.
    config_module: ClassVar[str] = ""
    modeling_module: ClassVar[str] = ""
    auto_classes: ClassVar[dict[str, str]] = {}
    # Numeric fields must be positive, except these.
    may_be_zero: ClassVar[frozenset[str]] = frozenset()
    may_be_negative: ClassVar[frozenset[str]] = frozenset({"pad_token_id"})  # Some checkpoints write -1 for "none".
    # Keys that have an effect without being fields.
    other_keys: ClassVar[tuple[str, ...]] = ()
    # Quantised formats that the family keeps packed in memory.
    packed_formats: ClassVar[tuple[str, ...]] = ("fp8",)

    def __post_init__(self, **kwargs: Any) -> None:
        # Held under another name, because `quantization_config` would start a stock quantiser.
        self.packed_weights: dict[str, Any] | None = None
        for key in ("quantization_config", "packed_weights"):
            if isinstance(kwargs.get(key), dict) and kwargs[key].get("quant_method") in self.packed_formats:
                self.packed_weights = kwargs.pop(key)
        if self.packing.has_mxfp4 and "mxfp4" not in self.packed_formats:
            raise ValueError("`expert_dtype` is 'mxfp4', which only gpt-oss has.")
        self._take_aliases(kwargs)
        self._check_keys(kwargs)

        for field in dataclasses.fields(self):
            if field.name not in STOCK_FIELDS | self.may_be_negative:
                may_be_zero = field.name in self.may_be_zero or field.name.endswith(("_token_id", "_token_index"))
                check_annotated(field.name, getattr(self, field.name), field.type, may_be_zero=may_be_zero)
        self.complete(kwargs)
        super().__post_init__(**kwargs)
        self.check()

    @property
    def packing(self) -> Packing:
        return read_packing(self.packed_weights)

    def complete(self, extra: dict[str, Any]) -> None:
        """Fills in fields that follow from others. May take keys out of `extra`, the undeclared ones."""

    def check(self) -> None:
        """Raises if the fields do not describe a model that this code can run."""

    def take_edits(self) -> None:
        """Runs when a model is built, since fields may have been assigned after the config was made."""
        self.check()

    def validate(self) -> None:
        """Runs on saving, in place of Transformers' checks, which warn about LongRoPE as it is published."""
        self.check()

    def _check_keys(self, extra: dict[str, Any]) -> None:
        check_section(extra)
        fields = {field.name for field in dataclasses.fields(self)} - STOCK_FIELDS
        report_near_misses(extra, [*fields, *self.attribute_map, *self.other_keys])
        for key in extra:
            if key == "packed_weights" or (hasattr(type(self), key) and not hasattr(PreTrainedConfig, key)):
                raise ValueError(f"The config key `{key}` cannot be set: this code works it out itself. Remove it.")
        for section in self.sub_configs:
            if isinstance(values := getattr(self, section), dict):
                check_section(values)
            elif not isinstance(values, PreTrainedConfig | None):
                raise ValueError(f"`{section}` is {values!r}; it must be an object.")
        dtype = self.dtype or extra.get("torch_dtype")
        if isinstance(dtype, str) and not isinstance(getattr(torch, dtype, None), torch.dtype):
            check_choice("dtype", dtype, DTYPES)

    def _take_aliases(self, extra: dict[str, Any]) -> None:
        for alias, name in self.attribute_map.items():
            if alias not in extra:
                continue
            value = extra.pop(alias)
            if getattr(self, name) not in (value, getattr(type(self), name)):
                raise ValueError(f"`{alias}` is {value!r}, but its other spelling `{name}` is {getattr(self, name)!r}.")
            setattr(self, name, value)

    @classmethod
    def _dict_from_json_file(cls, json_file: str | os.PathLike[str]) -> dict[str, Any]:
        return read_config_file(json_file)

    @classmethod
    def apply_overrides(cls, stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        """Returns `stored` with the overrides that this class knows, which it takes out of `overrides`."""
        known = {field.name for field in dataclasses.fields(cls)} | {*stored, *cls.attribute_map, *cls.other_keys}
        known -= STOCK_FIELDS | {"torch_dtype", "quantization_config", *cls.sub_configs}
        values = dict(stored)
        for key in known & set(overrides):
            name = cls.attribute_map.get(key, key)
            for spelling in (key, *(alias for alias, target in cls.attribute_map.items() if target == name)):
                values.pop(spelling, None)
            values[name] = overrides.pop(key)
        if isinstance(values.get("text_config"), dict):
            nested = dict(overrides.pop("text_config")) if isinstance(overrides.get("text_config"), dict) else {}
            text_class = cls.sub_configs["text_config"]
            text = text_class.apply_overrides(values["text_config"], overrides)
            values["text_config"] = text_class.apply_overrides(text, nested) | nested
        return values

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Self:
        # Transformers only warns, and the families share enough tensor names to load and compute nonsense.
        stored_type, names = config_dict.get("model_type"), config_dict.get("architectures") or []
        is_ours = any(name in names for name in cls.auto_classes.values())
        if cls.auto_classes and stored_type and stored_type != cls.model_type and not is_ours:
            raise ValueError(
                f"`model_type` is {stored_type!r}, but {cls.__name__} is for {cls.model_type!r}. Use that type's "
                "own class, or import a Llama checkpoint with `fleetlm convert --to`."
            )
        # Transformers would set overrides after construction, where nothing checks them.
        return super().from_dict(cls.apply_overrides(config_dict, kwargs), **kwargs)

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        if packed := values.pop("packed_weights", None):
            # A stock quantiser may be at work on the other layers.
            values["packed_weights" if values.get("quantization_config") else "quantization_config"] = packed
        # Other engines each read one of the spellings.
        return values | {alias: values[name] for alias, name in self.attribute_map.items()}

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        if self.auto_classes:
            os.makedirs(save_directory, exist_ok=True)
            export_code(self.modeling_module, save_directory)
            self.auto_map = {"AutoConfig": f"{flat_name(self.config_module)}.{type(self).__name__}"}
            for auto_class, name in self.auto_classes.items():
                self.auto_map[auto_class] = f"{flat_name(self.modeling_module)}.{name}"
        super().save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)


class DecoderConfig(FleetConfig):
    """The fields of every text stack."""

    keys_to_ignore_at_inference = ["cache", "aux_loss", "router_logits"]
    may_be_zero = frozenset({"attention_dropout", "initializer_range", "router_aux_loss_coef"})
    other_keys: ClassVar[tuple[str, ...]] = ("rope_theta", "rope_scaling")
    # Whether the publisher writes `rope_theta` and `rope_scaling` rather than `rope_parameters`.
    has_legacy_rope_keys: ClassVar[bool] = True

    vocab_size: int = 32000
    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-5
    max_position_embeddings: int = 32768
    rope_parameters: dict[str, Any] | None = None
    attention_dropout: float = 0.0
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None

    @property
    def head_size(self) -> int:
        """Channels of one query or key head."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def key_value_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        """`rope_parameters`, which construction always fills in."""
        return self.rope_parameters or {}

    @property
    def rotary_dim(self) -> int:
        """Channels of a head that are rotated."""
        return int(self.head_size * self.rope.get("partial_rotary_factor", 1.0))

    def complete(self, extra: dict[str, Any]) -> None:
        check_integer("num_hidden_layers", self.num_hidden_layers, 1, MAX_LAYERS)
        self.num_key_value_heads = self.key_value_heads
        self.head_dim = self.head_size
        rope, scaling = self.rope_parameters or {}, extra.pop("rope_scaling", None) or {}
        for key, value in (("rope_parameters", rope), ("rope_scaling", scaling)):
            if not isinstance(value, dict):
                raise ValueError(f"`{key}` is {value!r}; it must be an object with a `rope_type`.")
        if scaling:  # It replaces the other's scaling, but not its base or its channels.
            rope = {key: rope[key] for key in rope if key.startswith(("rope_theta", "mrope_", "partial_"))} | scaling
        kind = rope.get("rope_type", rope.get("type", "default"))
        self.rope_parameters = {**rope, "rope_type": "longrope" if kind == "su" else kind}
        check_number("partial_rotary_factor", rope.get("partial_rotary_factor", extra.get("partial_rotary_factor", 1)))

    def check(self) -> None:
        check_integer("pad_token_id", self.pad_token_id or 0, -MAX_SIZE)
        check_choice("hidden_act", self.hidden_act, ACTIVATIONS)
        check_multiple("num_attention_heads", self.num_attention_heads, "`num_key_value_heads`", self.key_value_heads)
        check_rope(self.rope, self.head_size, self.rotary_dim)

    def take_edits(self) -> None:
        if "rope_theta" in vars(self):
            self.rope_parameters = self.rope | {"rope_theta": self.__dict__.pop("rope_theta")}
        if layer_types := getattr(self, "layer_types", None):
            self.layer_types: list[str] | None = layer_types[: self.num_hidden_layers]
        super().take_edits()

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        values.pop("ignore_keys_at_rope_validation", None)
        if self.has_legacy_rope_keys:
            rope = values.pop("rope_parameters")
            values["rope_theta"] = rope.pop("rope_theta")
            values["rope_scaling"] = None if rope == {"rope_type": "default"} else rope
        return values

    @classmethod
    def apply_overrides(cls, stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        if "rope_parameters" in overrides:
            stored = {key: value for key, value in stored.items() if key != "rope_scaling"}
        if "rope_scaling" in overrides and overrides["rope_scaling"] is None:
            overrides["rope_scaling"] = {"rope_type": "default"}
        changed = set(overrides)
        values = super().apply_overrides(stored, overrides)
        for key in changed & {"rope_theta", "partial_rotary_factor"} & set(values):
            if isinstance(values.get("rope_parameters"), dict):  # Transformers lets the nested value win.
                values["rope_parameters"] = values["rope_parameters"] | {key: values[key]}
        if "num_hidden_layers" in changed and "layer_types" not in changed and values.get("layer_types"):
            check_integer("num_hidden_layers", values["num_hidden_layers"], 1, MAX_LAYERS)
            values["layer_types"] = values["layer_types"][: values["num_hidden_layers"]]
        return values
