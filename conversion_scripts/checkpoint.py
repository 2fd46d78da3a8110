"""A checkpoint in any supported layout, seen as the published one: its checked config and its lazy tensors."""

import copy
from typing import Any

from ..configuration.packing import read_packing
from ..configuration.validation import check_choice
from .blueprint import Blueprint
from .layouts.gpt_oss_original import GPT_OSS_ORIGINAL, MXFP4_CONFIG, is_gpt_oss_original
from .layouts.layout import Layout, Values
from .layouts.llama import TARGETS, is_llama, llama_layout
from .layouts.mistral_consolidated import MISTRAL_CONSOLIDATED, is_consolidated
from .layouts.published import FAMILIES, PUBLISHED, config_class_of, model_class_of
from .reader import list_tensors
from .source import Source
from .tensors import Tensors

FAULTS_SHOWN = 8


def recognise(source: Source, to: str | None = None) -> Layout:
    """`to` is the family that a Llama checkpoint becomes."""
    check_choice("--to", to, [None, *TARGETS])
    if is_consolidated(source):
        return MISTRAL_CONSOLIDATED
    if not source.has("config.json"):
        raise FileNotFoundError(f"{source.folder} has neither config.json nor params.json, so it is no checkpoint.")
    values = source.read_json("config.json")
    if not is_llama(values):
        return GPT_OSS_ORIGINAL if is_gpt_oss_original(values) else PUBLISHED
    if to is None:
        raise ValueError(
            f"{source.name} is a Llama checkpoint. Import it with `fleetlm convert --to minicpm` or `--to openpangu`."
        )
    return llama_layout(to)


def build_config(values: Values) -> Any:
    return config_class_of(values)(**copy.deepcopy(values))


def raise_faults(source: Source, faults: list[str]) -> None:
    if len(faults) > FAULTS_SHOWN:
        faults = [*faults[:FAULTS_SHOWN], f"... and {len(faults) - FAULTS_SHOWN} more, which `fleetlm inspect` lists."]
    if faults:
        raise ValueError("\n  ".join([f"{source.name} cannot be used:", *faults]))


class Checkpoint:
    """`values` is the published config.json; `config` is built from it, and the `blueprint` sets FP8 aside."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self.source, self.layout = source, layout
        stored = source.read_json(layout.config_file)
        try:
            self.values = layout.config_values(stored)
            self.fp8_block, self.has_mxfp4 = read_packing(self.values.get("quantization_config"))
            self.config = build_config(self.values)
            plain = {key: value for key, value in self.values.items() if key != "quantization_config"}
            if self.has_mxfp4:
                check_choice("model_type", plain["model_type"], ["gpt_oss"])
                plain["quantization_config"] = MXFP4_CONFIG
            self.blueprint = Blueprint(model_class_of(self.config), build_config(plain))
        except Exception as error:  # Transformers' own config classes fail in ways of every kind.
            raise ValueError(f"{source.folder / layout.config_file}: {' '.join(str(error).split())}") from error
        self.family = FAMILIES[type(self.config)]

    def read_tensors(self, faults: list[str]) -> Tensors:
        """Adds to `faults` every file and tensor that is wrong."""
        known = len(faults)
        tensors = self.layout.tensors(list_tensors(self.source, self.layout.weight_files, faults), self.config)
        # What an unreadable shard holds is not known, so nothing is then called missing.
        faults.extend(self.blueprint.faults(tensors, self.fp8_block, complete=len(faults) == known))
        return tensors
