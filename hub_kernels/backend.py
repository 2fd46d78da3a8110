"""Chooses between an op's Triton kernel and its PyTorch reference, and can record the choice."""

import contextlib
import contextvars
import functools
import importlib.util
import os
import shutil
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

BACKENDS = ("auto", "torch", "triton")
KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_choices: contextvars.ContextVar[dict[str, str] | None] = contextvars.ContextVar("choices", default=None)


class Rehearsal(NamedTuple):
    """While one is set, meta tensors stand for tensors on `device`, and kernels are compiled instead of run."""

    device: torch.device
    kernels: list[Any]


rehearsal: contextvars.ContextVar[Rehearsal | None] = contextvars.ContextVar("rehearsal", default=None)


def meant_device(device: torch.device) -> torch.device:
    return current.device if (current := rehearsal.get()) else device


def requested_backend() -> str:
    backend = os.environ.get("FLEETLM_KERNELS") or "auto"
    if backend not in BACKENDS:
        raise ValueError(f"FLEETLM_KERNELS is {backend!r}; allowed values are {', '.join(BACKENDS)}.")
    return backend


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _device_obstacle(device: torch.device, interpreted: bool) -> str | None:
    if device.type != "cuda" and not interpreted:
        return f"the tensors are on {device.type}, not on a CUDA device"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if interpreted:
        return None
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or later"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to build its launchers"
    return None


def triton_obstacle(x: Tensor) -> str | None:
    """Why no kernel would run on a tensor of this device and dtype, or None."""
    if torch.compiler.is_compiling():
        return "torch.compile is tracing"
    backend = requested_backend()
    if backend == "torch":
        return "FLEETLM_KERNELS=torch"
    if x.is_floating_point() and x.dtype not in KERNEL_DTYPES:
        return f"the kernels do not take {x.dtype}"
    if is_interpreted() and x.dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 wrongly"
    return _device_obstacle(meant_device(x.device), backend == "triton" and is_interpreted())


def tensors_in(operands: Iterable[object]) -> Iterator[Tensor]:
    for operand in operands:
        if isinstance(operand, Tensor):
            yield operand
        elif isinstance(operand, tuple | list):
            yield from tensors_in(operand)


def needs_gradient(*operands: object) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(operands))


def use_triton(op: str, x: Tensor, *operands: object, declined: str | None = None, backward: bool = False) -> bool:
    """Whether `op` runs its kernel on `x` and its other operands.

    `declined` is the op's own reason not to, such as a shape; `backward` says that its kernel has a gradient.
    """
    if torch.compiler.is_compiling():
        return False
    reason = triton_obstacle(x) or declined
    if reason is None and not backward and needs_gradient(x, *operands):
        reason = "its kernel has no backward pass"
    if reason is not None and requested_backend() == "triton":
        raise RuntimeError(f"FLEETLM_KERNELS=triton, but `{op}` cannot use its kernel: {reason}.")
    record_choice(op, "triton" if reason is None else f"torch: {reason}")
    return reason is None


def is_recording_choices() -> bool:
    return _choices.get() is not None


def record_choice(op: str, choice: str) -> None:
    choices = _choices.get()
    # One call on the reference is what a reader needs to know about, however many used the kernel.
    if choices is not None and choices.get(op, "triton") == "triton":
        choices[op] = choice


@contextlib.contextmanager
def recorded_choices() -> Iterator[dict[str, str]]:
    """Collects, by op, "triton" or "torch: <reason>" for what this thread runs inside the block."""
    choices: dict[str, str] = {}
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)
