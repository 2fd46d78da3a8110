"""Compiles kernel launches for a chosen GPU without having one. Needs a process without TRITON_INTERPRET.

Tensors on the meta device stand in for GPU tensors, so full-size models cost no memory.
"""

import contextlib
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fleetlm.hub_kernels import backend, launch

# By compute capability: A100, L4 and RTX 40, H100.
HARDWARE = {
    80: launch.Hardware(processors=108, shared_bytes=166912, capability=80),
    89: launch.Hardware(processors=58, shared_bytes=101376, capability=89),
    90: launch.Hardware(processors=132, shared_bytes=232448, capability=90),
}


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability  # Triton keeps compiled kernels by device.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


@contextlib.contextmanager
def compiling_for(capability):
    """Inside, ops compile their kernels instead of running them. Yields the compiled kernels, by hash."""
    compiled, run = {}, JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        if kernel := run(self, *args, grid=grid, warmup=True, **options):
            compiled[kernel.hash] = kernel
            nested = [kind for kind in kernel.src.signature.values() if isinstance(kind, tuple)]
            assert "tensordesc" not in repr(nested), f"{kernel.name} compiles, but Triton 3.6 cannot launch it"

    with (
        mock.patch.object(triton.runtime.driver, "_active", AbsentDriver(capability)),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(backend, "_device_obstacle", lambda device, interpreted: None),
        mock.patch.object(launch, "_describe", lambda device, interpreted: HARDWARE[capability]),
    ):
        yield compiled
