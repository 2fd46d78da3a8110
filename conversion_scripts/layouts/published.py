"""The five families in Transformers' layout, as their publishers release them and as `save_pretrained` writes them."""

from importlib import import_module
from typing import Any

from ...configuration.base import FleetConfig
from ...configuration.gpt_oss import GptOssConfig
from ...configuration.minicpm import MiniCPMConfig
from ...configuration.mistral3 import Mistral3Config
from ...configuration.mobius import InternS2MobiusConfig
from ...configuration.openpangu import PanguEmbeddedConfig, PanguProMoEConfig, PanguUltraMoEConfig
from .layout import Layout, Values

FAMILIES: dict[type[FleetConfig], str] = {
    InternS2MobiusConfig: "Intern-S2-Mobius",
    MiniCPMConfig: "MiniCPM",
    GptOssConfig: "gpt-oss",
    Mistral3Config: "Mistral3",
    PanguEmbeddedConfig: "openPangu",
    PanguUltraMoEConfig: "openPangu",
    PanguProMoEConfig: "openPangu",
}
# These name code or files of the source, and so do the keys that start with an underscore.
SOURCE_KEYS = {
    "attn_implementation",
    "auto_map",
    "configuration_files",
    "custom_pipelines",
    "experts_implementation",
    "transformers_weights",
}


def architecture_of(values: Values) -> str | None:
    names = values.get("architectures") or [None]
    if not isinstance(names, list) or not isinstance(names[0], str | None):
        raise ValueError(f"`architectures` is {names!r}; it must be a list of class names.")
    return names[0]


def config_class_of(values: Values) -> type[FleetConfig]:
    model_type, architecture = values.get("model_type"), architecture_of(values)
    for config_class in FAMILIES:
        if model_type == config_class.model_type or (
            not model_type and architecture in config_class.auto_classes.values()
        ):
            return config_class
    raise ValueError(
        f"`model_type` is {model_type!r} and the architecture is {architecture!r}; supported types are "
        f"{', '.join(config_class.model_type for config_class in FAMILIES)}, and llama for `fleetlm convert --to`."
    )


def model_class_of(config: FleetConfig) -> Any:
    family, name = type(config), config.architectures[0]
    module = import_module(f"...{family.modeling_module}", __package__)
    if getattr(module, name, None) not in [getattr(module, known) for known in family.auto_classes.values()]:
        allowed = ", ".join(sorted(set(family.auto_classes.values())))
        raise ValueError(f"`architectures` names {name!r}; for {family.model_type} it must be one of {allowed}.")
    return getattr(module, name)


def _without_source_keys(values: Values) -> Values:
    return {
        key: _without_source_keys(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in values.items()
        if key not in SOURCE_KEYS and not key.startswith("_")
    }


def _config_values(values: Values) -> Values:
    config_class = config_class_of(values)
    architecture = architecture_of(values) or config_class.auto_classes["AutoModelForCausalLM"]
    return _without_source_keys(values) | {"model_type": config_class.model_type, "architectures": [architecture]}


PUBLISHED = Layout("Transformers", _config_values)
