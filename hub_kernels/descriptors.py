"""Hopper's copy engine loads whole tiles, and fills with zeros what lies outside the tensor.

That spares a large product its address arithmetic, which is worth about a tenth of its time.
"""

from typing import Any

from torch import Tensor

from .launch import TensorDescriptor, hardware


def are_describable(*tensors: Tensor) -> bool:
    gpu = hardware(tensors[0].device)
    if gpu.capability and not (gpu.is_hopper and tensors[0].element_size() == 2):
        return False
    return all(
        x.dtype == tensors[0].dtype and x.stride(-1) == 1 and x.numel() > 0 and x.data_ptr() % 16 == 0
        and all(stride > 0 and stride * x.element_size() % 16 == 0 for stride in x.stride()[:-1])
        for x in tensors
    )  # fmt: skip


def describe(x: Tensor, *tile: int) -> Any:
    return TensorDescriptor(x, list(x.shape), list(x.stride()), list(tile))
