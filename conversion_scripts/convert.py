"""Turns a checkpoint in any supported layout into a folder that stands alone."""

import os
import warnings
from pathlib import Path

import torch

from ..configuration.validation import check_choice
from . import precision
from .blueprint import IGNORED, Blueprint
from .checkpoint import Checkpoint, build_config, raise_faults, recognise
from .companions import companion_source, has_chat_template, has_tokenizer, read_companions, write_companions
from .layouts.layout import Values
from .model_card import model_card
from .source import Source
from .tensors import Tensors, are_equal, dtype_name
from .writer import SHARD_BYTES, check_destination, staged, write_weights


def _as_published(stored: Tensors, blueprint: Blueprint) -> Tensors:
    """Under the publisher's names, without rotary tables or a second copy of tied weights."""
    tensors = {blueprint.published_name(name): tensor for name, tensor in stored.items() if not IGNORED.search(name)}
    for pair in blueprint.ties.items():
        tied, original = map(blueprint.published_name, pair)
        if tied not in tensors:
            continue
        if original in tensors and not are_equal(tensors[tied], tensors[original]):
            raise ValueError(
                f"{tied} differs from {original}, but the config ties them. To keep both, "
                "set `tie_word_embeddings` to false."
            )
        tensors.setdefault(original, tensors.pop(tied))
    return tensors


def _with_dtype(values: Values, dtype: torch.dtype) -> Values:
    sections = {key: _with_dtype(values[key], dtype) for key in ("text_config", "vision_config") if values.get(key)}
    return (
        {key: value for key, value in values.items() if key != "torch_dtype"} | sections | {"dtype": dtype_name(dtype)}
    )


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: str | None = None,
    dtype: str | None = None,
    unpack: bool = False,
    quantize: str | None = None,
    overwrite: bool = False,
    revision: str | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> Path:
    """The arguments are the options of `fleetlm convert`. Returns the new folder."""
    check_choice("--dtype", dtype, [None, *precision.DTYPES])
    check_choice("--quantize", quantize, [None, "fp8"])
    origin = Source(source, revision)
    checkpoint = Checkpoint(origin, recognise(origin, to))
    if to not in (None, checkpoint.family.lower()):
        raise ValueError(f"`--to {to}` imports Llama checkpoints, but {origin.name} is {checkpoint.family}.")
    if quantize and checkpoint.fp8_block and not unpack:
        raise ValueError(f"{origin.name} is already in FP8; leave out `--quantize`.")
    folder = Path(destination).expanduser().resolve()
    check_destination(folder, {origin.folder, companion_source(checkpoint).folder}, overwrite)

    faults: list[str] = []
    files, stored = read_companions(checkpoint, faults), checkpoint.read_tensors(faults)
    raise_faults(origin, faults)
    if not has_tokenizer(files):
        warnings.warn(f"{origin.name} has no tokenizer to bring along; the folder takes token ids.", stacklevel=2)
    elif not has_chat_template(files):
        warnings.warn(f"{origin.name} has no chat template; for chat, add a chat_template.jinja.", stacklevel=2)

    tensors = _as_published(stored, checkpoint.blueprint)
    float_type = precision.DTYPES[dtype] if dtype else precision.main_dtype(tensors)
    values = _with_dtype(checkpoint.values, float_type)
    if unpack:
        tensors = precision.unpack(tensors, checkpoint.fp8_block, float_type)
        values.pop("quantization_config", None)
    if quantize:  # Before the cast, so that nothing is rounded twice.
        blueprint = checkpoint.blueprint
        if unpack:
            blueprint = Blueprint(type(blueprint.model), build_config(values))
        tensors, values["quantization_config"] = precision.quantize_fp8(tensors, blueprint)
    if dtype:
        tensors = precision.cast(tensors, float_type)

    config = build_config(values)
    files["README.md"] = model_card(checkpoint, precision.describe_formats(tensors))
    with staged(folder, sum(tensor.nbytes for tensor in tensors.values()), overwrite) as partial:
        write_weights(partial, tensors, shard_bytes)
        write_companions(partial, files)
        config.save_pretrained(partial)  # Last: without config.json, what a killed run leaves is no model.
    return folder
