"""Locks offloaded weights where they lie in host memory, so that a GPU can read them without the host's help."""

import contextlib
import threading
import weakref
from typing import Any

import psutil
import torch
from torch import Tensor

LOCKED_SHARE = 0.75  # of the host's memory, at most: locked pages cannot be swapped out.
PORTABLE = 1  # CUDA's flag for memory that every GPU may read

_lock = threading.RLock()
_tried: dict[int, int] = {}  # the bytes that are locked at each address; 0 where that was refused


def _release(weight: Tensor) -> None:
    with _lock:
        if _tried.pop(weight.data_ptr()):
            torch.cuda.cudart().cudaHostUnregister(weight.data_ptr())


def _register(weight: Tensor, device: torch.device) -> bool:
    if sum(_tried.values()) + weight.nbytes > LOCKED_SHARE * psutil.virtual_memory().total:
        return False
    if int(torch.cuda.cudart().cudaHostRegister(weight.data_ptr(), weight.nbytes, PORTABLE)) == 0:
        return True
    with contextlib.suppress(RuntimeError):  # CUDA reports the refusal again at the next launch.
        torch.ones(1, device=device)
    return False


def page_locked(weight: Tensor, owner: Any, device: torch.device) -> bool:
    """Whether the contiguous `weight` is locked, after one try. It stays so for as long as `owner` lives."""
    with _lock:
        if weight.data_ptr() not in _tried:
            _tried[weight.data_ptr()] = weight.nbytes if _register(weight, device) else 0
            weakref.finalize(owner, _release, weight).atexit = False
        return _tried[weight.data_ptr()] > 0
