"""Modules whose matrices are in block FP8: value = E4M3 number * the scale of its block."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...hub_kernels.dequantize import dequantize
from ...hub_kernels.operands import Weight
from ...hub_kernels.rounding import ceil_div
from .linear import Projection

FP8 = torch.float8_e4m3fn
SCALE_SUFFIX = "_scale_inv"
WIDE_VALUES = 1 << 26  # A stack is never held in a wider type more than this many weights at a time.
RANDOM_DEVIATION = 64.0  # of random FP8 numbers, whose largest is 448


def scale_grid(shape: Sequence[int], block: tuple[int, int]) -> tuple[int, ...]:
    """The last block of a row or column may be partial."""
    return (*shape[:-2], *(ceil_div(size, step) for size, step in zip(shape[-2:], block, strict=True)))


class Fp8Holder(nn.Module):
    """Its `matrices` are frozen FP8 parameters, each beside its scales, whenever it has an `fp8_block`."""

    matrices: tuple[str, ...]
    fp8_block: tuple[int, int] | None = None

    def stored_weight(self, name: str, bias: Tensor | None = None) -> Weight:
        data = getattr(self, name)
        if self.fp8_block is None:
            return Weight(data, bias)
        if "parametrizations" in self._modules:
            raise ValueError(
                "FP8 weights cannot be parametrised, as PEFT's `target_parameters` does. Use `model.lora_config()`."
            )
        return Weight(data.view(torch.uint8), bias, getattr(self, name + SCALE_SUFFIX), self.fp8_block)

    def scale_shape(self, name: str, block: tuple[int, int]) -> tuple[int, ...]:
        return scale_grid(getattr(self, name).shape, block)

    def declare_fp8(self, block: tuple[int, int], scale_dtype: torch.dtype) -> None:
        """Changes the format of a module on the meta device."""
        for name in self.matrices:
            data = torch.empty_like(getattr(self, name), dtype=FP8)
            scales = data.new_empty(self.scale_shape(name, block), dtype=scale_dtype)
            setattr(self, name, nn.Parameter(data, requires_grad=False))
            setattr(self, name + SCALE_SUFFIX, nn.Parameter(scales, requires_grad=False))
        self.fp8_block = block

    def randomize_fp8(self, deviation: float) -> None:
        for name in self.matrices:
            rows = getattr(self, name).flatten(0, -2)
            for part in rows.split(max(1, WIDE_VALUES // rows.shape[1])):
                numbers = torch.empty_like(part, dtype=torch.float16).normal_(std=RANDOM_DEVIATION)
                part.copy_(numbers.clamp_(torch.finfo(FP8).min, torch.finfo(FP8).max))
            getattr(self, name + SCALE_SUFFIX).fill_(deviation / RANDOM_DEVIATION)

    def unpack_fp8(self, dtype: torch.dtype) -> None:
        for name in self.matrices:
            values = torch.empty_like(getattr(self, name), dtype=dtype)
            if not values.is_meta:
                _unpack_into(values, self.stored_weight(name))
            delattr(self, name + SCALE_SUFFIX)
            setattr(self, name, nn.Parameter(values))
        self.fp8_block = None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to(dtype)` and its kin move the numbers and scales, but never cast them."""
        if self.fp8_block is None:
            return super()._apply(fn, recurse)
        packed = [getattr(self, name + suffix) for name in self.matrices for suffix in ("", SCALE_SUFFIX)]

        def without_casting(tensor: Tensor) -> Tensor:
            if not any(tensor is kept for kept in packed):
                return fn(tensor)
            probe = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        return super()._apply(without_casting, recurse)


def _unpack_into(values: Tensor, weight: Weight) -> None:
    assert weight.scales is not None
    step = len(values) if values.ndim == 2 else max(1, WIDE_VALUES // (weight.rows * weight.columns))
    for start in range(0, len(values), step):
        part = slice(None) if values.ndim == 2 else slice(start, start + step)
        values[part] = dequantize(weight._replace(data=weight.data[part], scales=weight.scales[part]), values.dtype)


class Fp8Linear(Fp8Holder, Projection, nn.Linear):
    """What an `nn.Linear` turns into, in place. It still is one, so that PEFT adapts it."""

    matrices = ("weight",)
    compute_dtype = torch.float32  # PEFT makes adapters in this type, where it would take the weight's.

    def operand(self) -> Weight:
        return self.stored_weight("weight", self.bias)

    @property
    def W_q(self) -> Tensor:
        """Where a module has this, PEFT asks it to `dequantize` rather than take its numbers for its values."""
        return self.weight

    def dequantize(self) -> Tensor:
        return dequantize(self.operand(), torch.float32)

    def unpack_fp8(self, dtype: torch.dtype) -> None:
        super().unpack_fp8(dtype)
        self.__class__ = nn.Linear  # type: ignore[assignment]


def is_fp8(module: nn.Module) -> bool:
    return isinstance(module, Fp8Holder) and module.fp8_block is not None


def can_be_fp8(module: nn.Module) -> bool:
    return type(module) is nn.Linear or (isinstance(module, Fp8Holder) and module.matrices[0] in module._parameters)


def declare_fp8(module: Any, block: tuple[int, int], scale_dtype: torch.dtype = torch.float32) -> None:
    if type(module) is nn.Linear:
        module.__class__ = Fp8Linear
    module.declare_fp8(block, scale_dtype)
