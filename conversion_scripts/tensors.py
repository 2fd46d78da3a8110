"""Tensors that are read and computed a few rows at a time, so that none is ever in memory whole."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# 32 MB in float32: large enough for the disk's full rate, and a few temporaries of that size cost nothing.
CHUNK_VALUES = 8 << 20

SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class LazyTensor:
    """A row is an index of the first dimension. `row_cost` counts the values handled to make one."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    rows: Callable[[int, int], Tensor]
    row_cost: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_plain_float(self) -> bool:
        return self.dtype.is_floating_point and self.dtype.itemsize > 1

    def chunks(self) -> Iterator[Tensor]:
        step = max(CHUNK_VALUES // max(self.row_cost, 1), 1)
        for start in range(0, self.shape[0], step):
            yield self.rows(start, min(start + step, self.shape[0]))


Tensors = dict[str, LazyTensor]


def derive(
    function: Callable[..., Tensor],
    sources: Sequence[LazyTensor],
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    groups: int | None = None,
) -> LazyTensor:
    """`function(*sources)`, where the rows of all fall into `groups` equal parts that do not depend on each other.

    By default the result is like the first source, and each row is a group.
    """
    shape = tuple(sources[0].shape if shape is None else shape)
    count = groups or shape[0]
    size = shape[0] // count

    def rows(start: int, stop: int) -> Tensor:
        first, last = start // size, -(-stop // size)
        parts = (source.rows(*(group * source.shape[0] // count for group in (first, last))) for source in sources)
        return function(*parts)[start - first * size : stop - first * size]

    cost = max(math.prod(shape[1:]), *(source.row_cost * source.shape[0] // shape[0] for source in sources))
    return LazyTensor(shape, dtype or sources[0].dtype, rows, cost)


def are_equal(first: LazyTensor, second: LazyTensor) -> bool:
    differences = derive(torch.ne, [first, second], dtype=torch.bool)
    return not any(chunk.any() for chunk in differences.chunks())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
