"""Show a checkpoint's family, sizes, memory needs and faults, without loading its weights."""

import argparse
import codecs
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ..configuration.export import missing_code
from ..conversion_scripts.blueprint import IGNORED, Blueprint
from ..conversion_scripts.checkpoint import Checkpoint, recognise
from ..conversion_scripts.companions import Files, has_chat_template, has_tokenizer, read_companions
from ..conversion_scripts.layouts.llama import LLAMA
from ..conversion_scripts.layouts.published import PUBLISHED
from ..conversion_scripts.precision import describe_formats, main_dtype
from ..conversion_scripts.source import Source
from ..conversion_scripts.tensors import Tensors, dtype_name
from ..modeling.placement.device_plan import describe_placement, parse_devices
from .arguments import add_checkpoint, positive_integer
from .sizes import cache_size, weight_bytes

DEFAULT_CONTEXT = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser)
    parser.add_argument(
        "--context", type=positive_integer, default=DEFAULT_CONTEXT, help="tokens to plan for (default: %(default)s)"
    )
    parser.add_argument("--devices", help="show how the model would be spread, such as over 0=24GB,1=24GB,cpu=120GB")


def _size(count: int) -> str:
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / scale:,.2f} {unit}"


def _size_rows(checkpoint: Checkpoint, tensors: Tensors, dtype: torch.dtype, context: int) -> Iterator[tuple[str, str]]:
    text, model = checkpoint.config.get_text_config(), checkpoint.blueprint.model
    yield "Family", f"{checkpoint.family} ({type(model).__name__})"
    yield "Layout", checkpoint.layout.name
    yield "Parameters", f"{model.num_parameters():,}"
    yield "Layers", f"{text.num_hidden_layers} of width {text.hidden_size}, with {text.num_attention_heads} heads"
    fields = ("num_experts", "num_local_experts", "num_routed_experts")
    if experts := next((getattr(text, field) for field in fields if getattr(text, field, 0)), 0):
        yield "Experts", f"{text.num_experts_per_tok} of {experts:,} for each token"
    yield "Vocabulary", f"{text.vocab_size:,} tokens"
    yield "Context", f"{text.max_position_embeddings:,} tokens"

    weights = weight_bytes(checkpoint.blueprint, dtype)
    if tensors:
        stored = sum(tensor.nbytes for name, tensor in tensors.items() if not IGNORED.search(name))
        yield "Stored", f"{_size(stored)} in {len(tensors):,} tensors, as {describe_formats(tensors)}"
        weights = stored if checkpoint.fp8_block else weights
    cache, tokens = cache_size(text, dtype), min(context, text.max_position_embeddings)
    fixed = cache.total(text.max_position_embeddings) - cache.token_bytes * text.max_position_embeddings
    yield "Cache", f"{cache.token_bytes:,} bytes a token" + (f", and up to {_size(fixed)} a sequence" if fixed else "")
    parts = f"{_size(weights)} of weights and {_size(cache.total(tokens))} of cache for {tokens:,} tokens"
    yield "Memory", f"{_size(weights + cache.total(tokens))} in {dtype_name(dtype)}: {parts}"


def _token_faults(config: Any, files: Files) -> Iterator[str]:
    """Ids that the model can neither read nor produce."""
    text = config.get_text_config()
    for file, values in (
        ("config.json", vars(text)),
        ("generation_config.json", files.get("generation_config.json", {})),
    ):
        for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
            ids = values[key] if isinstance(values.get(key), list) else [values.get(key)]
            if any(isinstance(token, int) and token >= text.vocab_size for token in ids):
                yield f"`{key}` in {file} is {values[key]}, outside the vocabulary of {text.vocab_size}."
    if vocabulary := files.get("tokenizer.json", {}).get("model", {}).get("vocab"):
        if len(vocabulary) > text.vocab_size:
            yield f"tokenizer.json has {len(vocabulary):,} tokens, but `vocab_size` is {text.vocab_size:,}."


def run(arguments: argparse.Namespace) -> int:
    devices = None if arguments.devices is None else parse_devices(arguments.devices)
    source = Source(arguments.source, arguments.revision, download_weights=False)
    checkpoint = Checkpoint(source, recognise(source, to="openpangu"))  # The wider of Llama's two targets.
    faults: list[str] = []
    files = read_companions(checkpoint, faults)
    faults.extend(_token_faults(checkpoint.config, files))
    is_remote = source.repo_id and not any(source.folder.glob("*.safetensors")) and not any(source.folder.glob("*.bin"))
    tensors = {} if is_remote else checkpoint.read_tensors(faults)
    if checkpoint.layout is PUBLISHED and not source.repo_id:
        faults.extend(missing_code(source.folder, source.read_json("config.json").get("auto_map")))
    if checkpoint.layout is PUBLISHED and source.path("config.json").read_bytes().startswith(codecs.BOM_UTF8):
        message = "config.json has a byte-order mark, so the Auto classes call it invalid. Converting removes it."
        warnings.warn(message, stacklevel=1)

    dtype = main_dtype(tensors)
    rows = dict(_size_rows(checkpoint, tensors, dtype, arguments.context))
    if is_remote:
        rows["Weights"] = "not downloaded, so not checked"
    if checkpoint.layout.name == LLAMA:
        rows |= {"Family": "Llama, which `fleetlm convert --to` imports", "Layout": PUBLISHED.name}
    elif checkpoint.layout is not PUBLISHED:
        rows["Layout"] += ", which `fleetlm convert` makes loadable"
    template = "with" if has_chat_template(files) else "without"
    rows["Tokenizer"] = f"present, {template} a chat template" if has_tokenizer(files) else "none"
    rows["Faults"] = f"{len(faults):,}" if faults else "none"
    print("\n".join([*(f"{label:<12}{value}" for label, value in rows.items()), *(f"  {fault}" for fault in faults)]))
    if devices:
        # The blueprint's own model sets FP8 aside.
        model = Blueprint(type(checkpoint.blueprint.model), checkpoint.config).model
        print("", *describe_placement(model.to(dtype), devices), sep="\n")
    return 1 if faults else 0
