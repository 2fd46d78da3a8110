"""Turns what Transformers only logs about a checkpoint into errors that name the file or tensor."""

import codecs
import contextlib
import os
import pickle
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME, cached_file

from ...configuration.packing import fp8_section
from ...configuration.validation import read_config_file
from .fp8 import SCALE_SUFFIX

Source = str | os.PathLike[str] | None

HUB_ARGUMENTS = ("cache_dir", "revision", "subfolder", "token")
READ_ERRORS = (SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError, OSError)
# Heads of other tasks, and the draft head, which only models with a language head have.
OPTIONAL_HEADS = re.compile(r"(^|\.)(lm_head|score|mtp)\.")
NEW_TASK_HEAD = re.compile(r"^score\.")
STORED_EXPERT = re.compile(r"(?P<stack>.*\.experts\.)(?P<matrix>(?P<expert>\d+)\.(?P<part>\w+)\.weight)")
NAMES_SHOWN = 8


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(sorted(names)[:NAMES_SHOWN]) + more


def _stored_config(source: Source, arguments: dict[str, Any]) -> Path | None:
    """The checkpoint's own config file, which loading has already fetched."""
    if source is None:
        return None
    options = {name: arguments[name] for name in HUB_ARGUMENTS if name in arguments}
    with contextlib.suppress(OSError):
        if path := cached_file(source, CONFIG_NAME, local_files_only=True, **options):
            return Path(path)
    return None


def marked_generation_config(folder: Path) -> GenerationConfig | None:
    """A local folder's generation settings if a byte-order mark hides them from Transformers, else None.

    Transformers passes over a generation config that it cannot parse, and with it the stop tokens. This raises.
    """
    path = next((folder / name for name in (GENERATION_CONFIG_NAME, CONFIG_NAME) if (folder / name).is_file()), None)
    if path is None:
        return None
    values = read_config_file(path)
    if not path.read_bytes().startswith(codecs.BOM_UTF8):
        return None
    return (GenerationConfig.from_model_config if path.name == CONFIG_NAME else GenerationConfig.from_dict)(values)


def stored_tensors(files: Iterable[str | Path]) -> dict[str, Tensor]:
    """The names and shapes in the weight files, as tensors without data."""
    tensors: dict[str, Tensor] = {}
    for path in files:
        try:
            # Pickles are mapped rather than read, which their loader does only for the CPU.
            tensors |= load_state_dict(path, map_location="meta" if str(path).endswith(".safetensors") else "cpu")
        except pickle.UnpicklingError as error:
            raise OSError(f"{path} is damaged, or holds more than weights; its code is never run.") from error
        except READ_ERRORS as error:
            raise OSError(f"{path} is damaged or cut short: {error}") from error
    return tensors


@contextlib.contextmanager
def naming_damaged_files(source: Source, arguments: dict[str, Any]) -> Iterator[None]:
    """The readers' own errors do not say which file they were given."""
    try:
        yield
    except READ_ERRORS:
        if config_file := _stored_config(source, arguments):
            folder = config_file.parent
            stored_tensors(sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")))
        raise


def check_shapes(mismatched: Collection[tuple[str, Any, Any]]) -> None:
    """Names the tensors for which Transformers' own errors only point to its log."""
    if mismatched:
        shapes = [f"{name} is {list(found)}, not {list(wanted)}" for name, found, wanted in mismatched]
        raise ValueError(f"The checkpoint's tensors do not fit its config: {listed(shapes)}.")


def check_stored_experts(model: PreTrainedModel, stored: Mapping[str, Tensor], parts: tuple[str, str, str]) -> None:
    """Experts stored one by one are stacked in the order found, so a gap in their numbers would go unnoticed."""
    prefix = f"{model.base_model_prefix}."
    found: dict[str, dict[str, str]] = defaultdict(dict)  # By stack: the end of each name, and the whole name.
    for name in stored:
        if match := STORED_EXPERT.fullmatch(name):
            found[match["stack"].removeprefix(prefix)][match["matrix"]] = name
    for path, down in model.named_parameters():
        names = found.get(path.removeprefix(prefix).removesuffix("down_proj"))
        if not names or down.ndim != 3:
            continue
        count, width, inner = down.shape
        shapes = dict(zip(parts, [(inner, width), (inner, width), (width, inner)], strict=True))
        wanted = {f"{expert}.{part}.weight": shape for expert in range(count) for part, shape in shapes.items()}
        end, name = next(iter(names.items()))
        if missing := [name.removesuffix(end) + matrix for matrix in wanted.keys() - names]:
            raise ValueError(f"The checkpoint lacks tensors that its config calls for: {listed(missing)}.")
        if extra := [names[matrix] for matrix in names.keys() - wanted]:
            raise ValueError(f"The checkpoint has tensors that its config does not explain: {listed(extra)}.")
        compared = [(names[matrix], stored[names[matrix]].shape, shape) for matrix, shape in wanted.items()]
        check_shapes([entry for entry in compared if entry[1] != entry[2]])


def report_unquantised_experts(model: PreTrainedModel, quantizer: Any) -> None:
    """Most quantisers replace only `nn.Linear`, and so save little on a model that is mostly experts."""
    skipped = sum(
        parameter.numel()
        for name, parameter in model.named_parameters()
        if name.endswith(("experts.gate_up_proj", "experts.down_proj"))
        and parameter.element_size() > 1
        and not quantizer.param_needs_quantization(model, name)
    )
    if skipped:
        warnings.warn(
            f"{type(quantizer).__name__} does not quantise stacked experts: {skipped:,} of the model's "
            f"{model.num_parameters():,} parameters stay at full size.",
            stacklevel=2,
        )


def check_missing(model: PreTrainedModel, names: Iterable[str], source: Source) -> None:
    if missing := [name for name in names if not NEW_TASK_HEAD.search(name)]:
        raise ValueError(
            f"The checkpoint {source} lacks tensors that its config calls for: {listed(missing)}."
            + _draft_head_hint(model.config.get_text_config(), missing)
        )


def check_loaded_tensors(model: PreTrainedModel, report: dict[str, Any], source: Source, arguments: dict) -> None:
    check_missing(model, report["missing_keys"], source)
    own_heads = {name for name, _ in model.named_children()}
    unexplained = {
        name for name in report["unexpected_keys"] if not (head := OPTIONAL_HEADS.search(name)) or head[2] in own_heads
    }
    if unexplained and (config_file := _stored_config(source, arguments)):
        unexplained = _not_in_stored_model(unexplained, model, config_file)
    if unexplained:
        raise ValueError(
            f"The checkpoint {source} has tensors that its config does not explain: {listed(unexplained)}."
        )


def _draft_head_hint(config: Any, missing: list[str]) -> str:
    """Other tools drop the draft head when they save, but leave it in the config."""
    places = {"mtp_num_hidden_layers": "mtp.", "num_mtp_layers": f"layers.{config.num_hidden_layers}."}
    for key, place in places.items():
        if getattr(config, key, 0) and all(place in name for name in missing):
            return f" They all belong to the draft head; to do without it, pass `{key}=0`."
    return ""


def _not_in_stored_model(names: set[str], model: PreTrainedModel, config_file: Path) -> set[str]:
    """Tensors that the stored config calls for were left out on purpose, as with `num_hidden_layers=2`."""
    with torch.device("meta"):
        whole = type(model)(type(model.config).from_json_file(config_file))
    prefix = f"{model.base_model_prefix}."
    expected = {name.removeprefix(prefix) for name in whole.state_dict()}
    if fp8_section(whole.config):  # Any matrix may have scales, whatever the config's skip list says.
        expected |= {name + SCALE_SUFFIX for name in expected}
    return {name for name in names if name.removeprefix(prefix) not in expected}
