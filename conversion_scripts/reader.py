"""Lists a checkpoint's tensors from the headers of its files. Values are read only when rows are asked for."""

import contextlib
import functools
import math
import pickle
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .source import MAX_TABLE_BYTES, Source
from .tensors import SAFETENSORS_DTYPES, LazyTensor, Tensors

PickleLoader = Callable[[Path], dict[str, Tensor]]


@contextlib.contextmanager
def noting_faults(faults: list[str]) -> Iterator[None]:
    """Records what is wrong with one file, so that the others are still looked at."""
    try:
        yield
    except (OSError, ValueError) as error:
        faults.append(str(error))


def _stored_tensor(path: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> LazyTensor:
    row_values = math.prod(shape[1:])

    def rows(start: int, stop: int) -> Tensor:
        # Read, not mapped: mapped pages stay in the process's memory until the file is closed.
        values = torch.empty(stop - start, *shape[1:], dtype=dtype)
        with path.open("rb") as file:
            file.seek(offset + start * row_values * dtype.itemsize)
            if file.readinto(values.view(-1).view(torch.uint8).numpy().data) != values.nbytes:
                raise OSError(f"{path} was cut short while it was being read.")
        return values

    return LazyTensor(shape, dtype, rows, row_values)


def _list_safetensors(path: Path) -> Tensors:
    try:
        with safe_open(path, framework="pt", backend="pread") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            entries = [(name, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()]
    except SafetensorError as error:
        raise OSError(f"{path} is damaged, cut short or a Git LFS pointer: {error}") from error
    # The library has checked that the tensors follow each other without gaps up to the file's end.
    tensors, offset = {}, path.stat().st_size
    for name, shape, code in reversed(entries):
        if code not in SAFETENSORS_DTYPES:
            raise ValueError(f"{name} in {path} has the type {code}, which no supported checkpoint uses.")
        offset -= math.prod(shape) * SAFETENSORS_DTYPES[code].itemsize
        tensors[name] = _stored_tensor(path, offset, shape, SAFETENSORS_DTYPES[code])
    return dict(reversed(tensors.items()))


def _load_pickle(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        raise ValueError(f"{path} is damaged or holds more than weights; loading it could run code.") from error
    except Exception as error:  # A damaged pickle fails in ways of every kind.
        raise OSError(f"{path} is damaged or cut short: {error}") from error
    if not isinstance(tensors, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta
        for name, value in tensors.items()
    ):
        raise ValueError(f"{path} holds more than weights; it must be one dictionary from names to tensors.")
    return tensors


def _list_pickle(path: Path, load: PickleLoader) -> Tensors:
    def lazy(name: str, tensor: Tensor) -> LazyTensor:
        def rows(start: int, stop: int) -> Tensor:
            return load(path)[name].detach()[start:stop]

        return LazyTensor(tuple(tensor.shape), tensor.dtype, rows, math.prod(tensor.shape[1:]))

    return {name: lazy(name, tensor) for name, tensor in load(path).items()}


def _weight_files(source: Source, candidates: Sequence[str]) -> list[str]:
    for name in candidates:
        if source.has(index := f"{name}.index.json") and not source.has(name):
            files = source.read_json(index, MAX_TABLE_BYTES).get("weight_map")
            if not isinstance(files, dict) or not files or not all(isinstance(file, str) for file in files.values()):
                raise ValueError(f"{source.folder / index} needs a `weight_map` from tensor names to file names.")
            source.fetch(shards := sorted(set(files.values())))
            return shards
        source.fetch([name])
        if found := sorted(path.name for path in source.folder.glob(name)):
            return found
    raise FileNotFoundError(f"{source.folder} has no weights: looked for {' and '.join(candidates)}, or an index.")


def list_tensors(source: Source, candidates: Sequence[str], faults: list[str]) -> Tensors:
    """The tensors of the first candidate file that exists, whole or in shards. Unreadable files go to `faults`."""
    tensors: Tensors = {}
    load = functools.lru_cache(maxsize=1)(_load_pickle)  # One shard at a time stays mapped.
    with noting_faults(faults):
        for name in _weight_files(source, candidates):
            with noting_faults(faults):
                path = source.path(name)
                shard = _list_safetensors(path) if name.endswith(".safetensors") else _list_pickle(path, load)
                faults.extend(f"{key} is stored twice, the second time in {path}." for key in shard if key in tensors)
                tensors |= shard
    return tensors
