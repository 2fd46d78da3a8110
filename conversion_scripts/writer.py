"""Writes safetensors shards row by row, into a folder that gets its name only when it is whole."""

import contextlib
import json
import os
import secrets
import shutil
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from tqdm.auto import tqdm
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from .tensors import SAFETENSORS_DTYPES, Tensors

SHARD_BYTES = 5 * 10**9
DTYPE_CODES = {dtype: code for code, dtype in SAFETENSORS_DTYPES.items()}


def check_destination(destination: Path, sources: Iterable[Path], overwrite: bool) -> None:
    for source in sources:
        files = (path.resolve() for path in source.iterdir())
        if destination.is_relative_to(source) or any(path.is_relative_to(destination) for path in (source, *files)):
            raise ValueError(f"{destination} overlaps the source {source}, which is never changed. Write elsewhere.")
    if not destination.exists():
        return
    if not destination.is_dir():
        raise FileExistsError(f"{destination} is a file; the destination must be a folder.")
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise ValueError(f"{destination} is in use as a mount point or working folder. Name a new folder inside it.")
    if any(destination.iterdir()):
        if not (destination / CONFIG_NAME).exists():
            raise FileExistsError(f"{destination} holds files but no model, so even `--overwrite` leaves it alone.")
        if not overwrite:
            raise FileExistsError(f"{destination} already holds a model. Pass `--overwrite` to replace it.")


@contextlib.contextmanager
def staged(destination: Path, needed_bytes: int, overwrite: bool) -> Iterator[Path]:
    """An empty folder beside `destination`, which takes its place if the block succeeds and vanishes otherwise."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(destination.parent).free) < needed_bytes:
        raise OSError(f"The weights need {needed_bytes:,} bytes, but the disk of {destination} has {free:,} free.")
    mark = secrets.token_hex(4)
    folder, previous = (destination.with_name(f"{destination.name}.{kind}-{mark}") for kind in ("partial", "previous"))
    folder.mkdir()
    try:
        yield folder
        for path in folder.rglob("*"):
            if path.is_file():
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
        if overwrite and destination.exists():
            destination.rename(previous)
        folder.rename(destination)  # Fails if files have appeared there in the meantime.
    except OSError as error:
        raise OSError(f"Could not write {destination}: {error}") from error
    finally:
        if previous.exists() and not destination.exists():
            previous.rename(destination)
        elif not folder.exists():
            shutil.rmtree(previous, ignore_errors=True)
        shutil.rmtree(folder, ignore_errors=True)


def _split_into_shards(tensors: Tensors, shard_bytes: int) -> list[Tensors]:
    shards: list[Tensors] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > shard_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def _write_shard(path: Path, tensors: Tensors, progress: tqdm) -> None:
    """The library's own writer wants all tensors in memory at once."""
    # Wider types first, so that every tensor starts at a multiple of its item size.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in ordered:
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        offset = span[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, tensor in ordered:
            for chunk in tensor.chunks():
                progress.update(file.write(chunk.contiguous().view(-1).view(torch.uint8).numpy().data))


def write_weights(folder: Path, tensors: Tensors, shard_bytes: int = SHARD_BYTES) -> None:
    shards = _split_into_shards(tensors, shard_bytes)
    total = sum(tensor.nbytes for tensor in tensors.values())
    weight_map: dict[str, str] = {}
    with tqdm(total=total, desc="Writing weights", unit="B", unit_scale=True, leave=False) as progress:
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else SAFE_WEIGHTS_NAME
            _write_shard(folder / name, shard, progress)
            weight_map |= dict.fromkeys(shard, name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
