"""Locks offloaded weights where they lie in host memory, so that a GPU can read them without the host's help."""

import contextlib
import os
import threading
import weakref
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

LOCKED_SHARE = 0.75  # of the host's memory, at most: locked pages cannot be swapped out.
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
PORTABLE = 1  # CUDA's flag for memory that every GPU may read

_lock = threading.RLock()
_tried: dict[int, tuple[int, torch.device]] = {}  # by address: the bytes locked, 0 if refused, and for which GPU


def _host_bytes() -> int:
    limits = [psutil.virtual_memory().total]
    for path in CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _release(weight_address: int, kept_until_now: Tensor | None = None) -> None:
    with _lock:
        size, device = _tried.pop(weight_address, (0, None))
        if size:
            torch.cuda.synchronize(device)
            torch.cuda.cudart().cudaHostUnregister(weight_address)


def _release_all() -> None:
    for address in list(_tried):
        _release(address)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_release_all)  # Linux would give each child its own copy of locked pages.


def _register(weight: Tensor, device: torch.device) -> bool:
    if sum(size for size, _ in _tried.values()) + weight.nbytes > LOCKED_SHARE * _host_bytes():
        return False
    if int(torch.cuda.cudart().cudaHostRegister(weight.data_ptr(), weight.nbytes, PORTABLE)) == 0:
        return True
    with contextlib.suppress(RuntimeError):  # CUDA reports the refusal again at the next launch.
        torch.ones(1, device=device)
    return False


def page_locked(weight: Tensor, owner: Any, device: torch.device) -> bool:
    """Whether the contiguous `weight` is locked, after one try. It stays so until `owner` is freed, or a fork."""
    with _lock:
        if (address := weight.data_ptr()) not in _tried:
            _tried[address] = weight.nbytes if _register(weight, device) else 0, device
            weakref.finalize(owner, _release, address, weight).atexit = False
        return _tried[address][0] > 0
