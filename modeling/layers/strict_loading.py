"""Turns what Transformers only logs about a checkpoint into errors that name the file or tensor."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME, cached_file

Source = str | os.PathLike[str] | None

HUB_ARGUMENTS = ("cache_dir", "revision", "subfolder", "token")
# Heads of other tasks, and the draft head, which only models with a language head have.
OPTIONAL_HEADS = re.compile(r"(^|\.)(lm_head|score|mtp)\.")
NEW_TASK_HEAD = re.compile(r"^score\.")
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


@contextlib.contextmanager
def naming_damaged_files(source: Source, arguments: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except SafetensorError:
        config_file = _stored_config(source, arguments)
        for path in sorted(config_file.parent.glob("*.safetensors")) if config_file else []:
            try:
                safe_open(path, framework="pt")
            except SafetensorError as error:
                raise OSError(f"{path} is damaged or cut short: {error}") from error
        raise


def check_shapes(mismatched: Collection[tuple[str, Any, Any]], unmerged: Collection[str]) -> None:
    """Names the tensors for which Transformers' own errors only point to its log."""
    if mismatched:
        shapes = [f"{name} is {list(found)}, not {list(wanted)}" for name, found, wanted in mismatched]
        raise ValueError(f"The checkpoint's tensors do not fit its config: {listed(shapes)}.")
    if unmerged:
        raise ValueError(f"The checkpoint lacks some expert, or has a misshapen one, for {listed(unmerged)}.")


def check_loaded_tensors(model: PreTrainedModel, report: dict[str, Any], source: Source, arguments: dict) -> None:
    missing = [name for name in report["missing_keys"] if not NEW_TASK_HEAD.search(name)]
    if missing:
        raise ValueError(f"The checkpoint {source} lacks tensors that its config calls for: {listed(missing)}.")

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


def _not_in_stored_model(names: set[str], model: PreTrainedModel, config_file: Path) -> set[str]:
    """Tensors that the stored config calls for were left out on purpose, as with `num_hidden_layers=2`."""
    with torch.device("meta"):
        whole = type(model)(type(model.config).from_json_file(config_file))
    prefix = f"{model.base_model_prefix}."
    expected = {name.removeprefix(prefix) for name in whole.state_dict()}
    return {name for name in names if name.removeprefix(prefix) not in expected}
