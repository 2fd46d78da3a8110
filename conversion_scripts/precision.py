"""Changes how weights are stored: another float type, unpacked, or block FP8."""

import functools
import math
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..hub_kernels.dequantize import dequantize
from ..hub_kernels.operands import Weight
from ..modeling.layers.experts import Router, StackedExperts
from ..modeling.layers.fp8 import FP8, SCALE_SUFFIX
from ..modeling.layers.fp8_layout import NEVER_FP8
from .blueprint import Blueprint
from .tensors import LazyTensor, Tensors, derive, dtype_name

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
# Scales, and small vectors that models use in float32.
NEVER_NARROWED = (SCALE_SUFFIX, ".e_score_correction_bias", ".A_log", ".dt_bias")

FP8_BLOCKS = (128, 64, 32, 16)
# A config has one block size, and larger ones are faster. A few odd matrices do not force a smaller one on all.
FP8_COVERAGE = 0.95


def main_dtype(tensors: Tensors) -> torch.dtype:
    """The float type that most of the unpacked weights have."""
    sizes: Counter[torch.dtype] = Counter()
    for name, tensor in tensors.items():
        if tensor.is_plain_float and not name.endswith(NEVER_NARROWED):
            sizes[tensor.dtype] += tensor.nbytes
    return sizes.most_common(1)[0][0] if sizes else torch.bfloat16


def describe_formats(tensors: Tensors) -> str:
    names = {torch.uint8: "MXFP4", FP8: "FP8"}
    packed = sorted({names[tensor.dtype] for tensor in tensors.values() if tensor.dtype in names})
    return " and ".join([*packed, dtype_name(main_dtype(tensors))])


def _checked_cast(values: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    result = values.to(dtype)
    if result.isinf().any() and not torch.equal(result.isinf(), values.isinf()):
        raise ValueError(f"{name} has values up to {values.abs().max():.3g}, too large for {dtype_name(dtype)}.")
    return result


def cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    """Packed weights stay as they are."""
    return {
        name: derive(functools.partial(_checked_cast, dtype=dtype, name=name), [tensor], dtype=dtype)
        if tensor.is_plain_float and tensor.dtype != dtype and not name.endswith(NEVER_NARROWED)
        else tensor
        for name, tensor in tensors.items()
    }


def _unpack_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    return dequantize(Weight(blocks.flatten(-2), scales=scales), torch.float32).mT


def _unpacked_fp8(data: LazyTensor, scales: LazyTensor, block: tuple[int, int]) -> LazyTensor:
    def values(data: Tensor, scales: Tensor) -> Tensor:
        return dequantize(Weight(data.view(torch.uint8), scales=scales, block=block), torch.float32)

    has_partial_rows = len(data.shape) == 2 and data.shape[0] % block[0]
    return derive(values, [data, scales], dtype=torch.float32, groups=1 if has_partial_rows else scales.shape[0])


def unpack(tensors: Tensors, fp8_block: tuple[int, int] | None, dtype: torch.dtype) -> Tensors:
    """Expands MXFP4 and FP8 weights to `dtype`."""
    result: Tensors = {}
    for name, tensor in tensors.items():
        if name.endswith("_proj_blocks"):
            stem, (experts, rows, blocks, block_bytes) = name.removesuffix("_blocks"), tensor.shape
            shape = experts, 2 * blocks * block_bytes, rows  # Unpacked experts are stored [in, out].
            values = derive(_unpack_mxfp4, [tensor, tensors[f"{stem}_scales"]], shape, torch.float32)
            result |= cast({stem: values}, dtype)
        elif fp8_block and tensor.dtype == FP8:
            result |= cast({name: _unpacked_fp8(tensor, tensors[name + SCALE_SUFFIX], fp8_block)}, dtype)
        elif not name.endswith(("_proj_scales", SCALE_SUFFIX)):
            result[name] = tensor
    return result


def _quantized(name: str, tensor: LazyTensor, block: int) -> Tensors:
    """value = FP8 number * its block's scale, where the largest value of a block becomes the largest FP8 number."""

    def tiled(values: Tensor) -> Tensor:
        return values.unflatten(-1, (-1, block)).unflatten(-3, (-1, block))  # [..., down, block, across, block]

    def scales(values: Tensor) -> Tensor:
        largest = tiled(values).abs().amax(dim=(-3, -1)).float()
        if not largest.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity, so it cannot be quantised.")
        return (largest / torch.finfo(FP8).max).clamp_min(torch.finfo(torch.float32).tiny)

    def numbers(values: Tensor) -> Tensor:
        return (tiled(values) / scales(values)[..., None, :, None]).to(FP8).reshape(values.shape)

    grid = (*tensor.shape[:-2], tensor.shape[-2] // block, tensor.shape[-1] // block)
    return {
        name: derive(numbers, [tensor], dtype=FP8, groups=grid[0]),
        name + SCALE_SUFFIX: derive(scales, [tensor], grid, torch.float32),
    }


def _choose_block(modules: dict[str, Tensors]) -> tuple[int, list[str]]:
    """A block size and the modules that it divides. Stock Transformers misreads partial blocks."""

    def divided_by(block: int) -> list[str]:
        widths = {
            path: [size for part in parts.values() for size in part.shape[-2:]] for path, parts in modules.items()
        }
        return [path for path, sizes in widths.items() if math.gcd(*sizes) % block == 0]

    def values_in(paths: list[str]) -> int:
        return sum(math.prod(tensor.shape) for path in paths for tensor in modules[path].values())

    if not (most := values_in(divided_by(FP8_BLOCKS[-1]))):
        raise ValueError(f"FP8 needs matrices whose widths are multiples of {FP8_BLOCKS[-1]}, and this model has none.")
    block = next(block for block in FP8_BLOCKS if values_in(divided_by(block)) >= FP8_COVERAGE * most)
    return block, divided_by(block)


def quantize_fp8(tensors: Tensors, blueprint: Blueprint) -> tuple[Tensors, dict[str, Any]]:
    """The tensors in Transformers' fine-grained FP8 format, and their `quantization_config`."""
    linear = {
        path: module
        for path, module in blueprint.model.named_modules()
        if isinstance(module, nn.Linear | Router | StackedExperts)
    }
    # A module is quantised whole or not at all, however many tensors it is stored in.
    candidates: dict[str, Tensors] = defaultdict(dict)
    for name, tensor in tensors.items():
        if (place := blueprint.place_of(name)) and tensor.is_plain_float and not name.endswith("bias"):
            path = place.parameter.rpartition(".")[0]
            if path in linear and not isinstance(linear[path], Router) and not NEVER_FP8.search(path):
                candidates[path][name] = tensor
    block, paths = _choose_block(candidates)
    chosen = {name for path in paths for name in candidates[path]}
    result: Tensors = {}
    for name, tensor in tensors.items():
        result |= _quantized(name, tensor, block) if name in chosen else {name: tensor}

    skipped = (blueprint.published_name(f"{path}.").removesuffix(".") for path in linear.keys() - set(paths))
    config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [block, block],
        "modules_to_not_convert": sorted(skipped),
    }
    if any(name.endswith("_proj_blocks") for name in tensors):
        # Stock Transformers refuses this value, which is better than its filling the experts at random.
        config["expert_dtype"] = "mxfp4"
        warnings.warn(
            "The experts stay in MXFP4, which is half the size of FP8, and attention becomes FP8. "
            "Only this folder's own code reads that mixture; `--unpack` makes the experts FP8 too.",
            stacklevel=2,
        )
    return result, config
