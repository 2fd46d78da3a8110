"""Compiles kernels before they are needed, side by side, by running ops on meta tensors."""

import contextvars
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .backend import Rehearsal, rehearsal
from .launch import get_cache_manager, hardware, triton

MAX_THREADS = 16
MARK = "compiled"


def _load(kernel: Any, device: torch.device) -> None:
    with torch.cuda.device(device):
        kernel.result()[1, 1, 1]  # Indexing builds the kernel's launcher, with the C compiler.


def _compile(work: Callable[[], None], device: torch.device) -> None:
    kernels: list[Any] = []
    rehearsal.set(Rehearsal(device, kernels))
    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
        # A kernel that fails here fails again, with its error, in a call that needs it.
        with torch.cuda.device(device), triton.AsyncCompileMode(pool, ignore_errors=True):
            work()
        for kernel in {id(kernel): kernel for kernel in kernels if hasattr(kernel, "future")}.values():
            pool.submit(_load, kernel, device)


def compile_ahead(work: Callable[[], None], description: str, device: torch.device) -> None:
    """Compiles for `device` what `work` launches, unless Triton's cache has seen this `description` of it."""
    source = Path(__file__)
    key = repr((description, hardware(device), triton.__version__, source, source.stat().st_mtime_ns))
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if cache.get_file(MARK) is None:
        contextvars.copy_context().run(_compile, work, device)  # The modes end with the copy, even on Ctrl-C.
        cache.put(b"", MARK)
