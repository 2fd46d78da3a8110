"""The tensors that a config calls for, taken from its model on the meta device, and the check against them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..modeling.layers.fp8 import SCALE_SUFFIX, scale_grid
from .tensors import LazyTensor, Tensors, dtype_name

# Rotary tables that some checkpoints store. They follow from the config.
IGNORED = re.compile(r"rotary_emb\.")
ONE_EXPERT = re.compile(r"(?P<module>.*mlp\.experts)\.(?P<index>0|[1-9]\d{0,8})\.(?P<matrix>\w+)\.weight")
EXPERTS_NAMED = 3


@dataclass(frozen=True)
class Place:
    """Where a stored tensor belongs: all of a parameter, or one matrix of one expert in a stacked parameter."""

    parameter: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class Blueprint:
    def __init__(self, model_class: Any, config: Any) -> None:
        with torch.device("meta"):
            self.model = model_class(config)
        self.parameters = self.model.state_dict()
        # Each tied parameter, and the one whose values it shares.
        self.ties: dict[str, str] = dict(self.model.all_tied_weights_keys)

    def published_name(self, name: str) -> str:
        name = self.model.module_path(name)
        for stored, path in self.model.stored_prefixes.items():
            if name.startswith(path):
                return stored + name.removeprefix(path)
        return name

    def _expert_matrices(self, stack: str) -> tuple[str, ...]:
        """The names under which each expert's share of a stacked parameter may be stored."""
        names = self.model.stored_expert_names
        if names is None or not stack.endswith(("mlp.experts.gate_up_proj", "mlp.experts.down_proj")):
            return ()
        return tuple(names[:2] if stack.endswith("gate_up_proj") else names[2:])

    def place_of(self, name: str) -> Place | None:
        path = self.model.module_path(name)
        if (whole := self.parameters.get(path)) is not None:
            return Place(path, tuple(whole.shape), whole.dtype)
        if expert := ONE_EXPERT.fullmatch(path):
            for stack in (f"{expert['module']}.gate_up_proj", f"{expert['module']}.down_proj"):
                if stack in self.parameters and expert["matrix"] in (matrices := self._expert_matrices(stack)):
                    count, rows, columns = self.parameters[stack].shape
                    if int(expert["index"]) < count:
                        return Place(stack, (rows // len(matrices), columns), self.parameters[stack].dtype)
        return None

    def faults(self, tensors: Tensors, fp8_block: tuple[int, int] | None, complete: bool = True) -> Iterator[str]:
        """Names each misshapen or unexplained tensor, and each missing one if the listing is `complete`."""
        found: dict[str, set[str]] = defaultdict(set)
        for name, tensor in tensors.items():
            scaled = tensors.get(name.removesuffix(SCALE_SUFFIX)) if name.endswith(SCALE_SUFFIX) else None
            if IGNORED.search(name) or (fp8_block and scaled and scaled.dtype == torch.float8_e4m3fn):
                continue
            if (place := self.place_of(name)) is None:
                yield f"{name} is not explained by the config."
                continue
            path, earlier = self.model.module_path(name), found[place.parameter]
            if earlier and (path in earlier or place.parameter in earlier or path == place.parameter):
                yield f"{name} is also stored under another name."
            earlier.add(path)
            if tensor.shape != place.shape:
                yield f"{name} has the shape {list(tensor.shape)}; the config calls for {list(place.shape)}."
            elif fp8_block and tensor.dtype == torch.float8_e4m3fn and len(tensor.shape) > 1:
                yield from _scale_faults(name, tensor, tensors.get(name + SCALE_SUFFIX), fp8_block, complete)
            elif not (tensor.is_plain_float if place.dtype.is_floating_point else tensor.dtype == place.dtype):
                wanted = "16 or 32-bit floats" if place.dtype.is_floating_point else dtype_name(place.dtype)
                yield f"{name} has the type {dtype_name(tensor.dtype)}; the config calls for {wanted}."
        if complete:
            yield from self._missing(found)

    def _missing(self, found: dict[str, set[str]]) -> Iterator[str]:
        partners = self.ties | {source: tied for tied, source in self.ties.items()}
        for parameter, whole in self.parameters.items():
            paths = found.get(parameter, set())
            if parameter in paths or partners.get(parameter) in found or (not paths and parameter in self.ties):
                continue
            matrices, module = self._expert_matrices(parameter), parameter.rpartition(".")[0]
            if not matrices:
                yield f"{self.published_name(parameter)} is missing."
            elif absent := len(whole) * len(matrices) - len(paths):
                # Lazily: a wrong config may call for millions of experts.
                wanted = (f"{module}.{index}.{matrix}.weight" for index in range(len(whole)) for matrix in matrices)
                names = (self.published_name(path) for path in wanted if path not in paths)
                yield from (f"{next(names)} is missing." for _ in range(min(absent, EXPERTS_NAMED)))
                if absent > EXPERTS_NAMED:
                    yield f"{absent - EXPERTS_NAMED} more matrices of {self.published_name(module)} are missing."


def _scale_faults(
    name: str, tensor: LazyTensor, scales: LazyTensor | None, block: tuple[int, int], complete: bool
) -> Iterator[str]:
    grid = list(scale_grid(tensor.shape, block))
    if scales is None and complete:
        yield f"{name}{SCALE_SUFFIX} is missing."
    elif scales is not None and (list(scales.shape) != grid or not scales.is_plain_float):
        yield (
            f"{name}{SCALE_SUFFIX} is {dtype_name(scales.dtype)} of the shape {list(scales.shape)}; "
            f"blocks of {block[0]}x{block[1]} call for floats of the shape {grid}."
        )
