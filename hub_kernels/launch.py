"""The only import of Triton, and the launch conventions of all kernels.

On Hopper a kernel may start while its predecessor still runs (programmatic dependent launch).
Every kernel calls `await_inputs` once, before its first store and before reading what its predecessor
wrote. That call is also what lets the successor start, so at most two kernels overlap: before it, a
kernel may read weights and anything written two or more kernels earlier.
"""

import functools
from typing import Any, NamedTuple

import torch
from transformers.utils.import_utils import is_triton_available

from .backend import is_interpreted, meant_device, rehearsal

# The guard tells Transformers' remote-code loader that Triton is optional.
if is_triton_available():
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
    from triton.runtime.cache import get_cache_manager as get_cache_manager
    from triton.tools.tensor_descriptor import TensorDescriptor as TensorDescriptor

INTERPRETED = is_interpreted()  # Triton, too, decides this once.
# Many threads hold a copy of each pointer; only as many as there are rows ask.
PREFETCH_ROW = tl.constexpr(
    "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.lt.u32 p, t, $2; "
    "@p cp.async.bulk.prefetch.L2.global [$1], $3; } // $0"
)


class Hardware(NamedTuple):
    processors: int
    shared_bytes: int  # per program
    capability: int  # 90 for an H100; 0 for Triton's interpreter

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90


@functools.cache
def _describe(device: torch.device, interpreted: bool) -> Hardware:
    if interpreted:
        return Hardware(processors=4, shared_bytes=1 << 20, capability=0)
    gpu: Any = torch.cuda.get_device_properties(device)
    return Hardware(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, 10 * gpu.major + gpu.minor)


def hardware(device: torch.device) -> Hardware:
    return _describe(meant_device(device), INTERPRETED)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Runs `kernel`, whose last parameter is `PDL`, on the current stream of `device`."""
    if 0 in grid:
        return
    overlap = hardware(device).is_hopper
    if current := rehearsal.get():
        current.kernels.append(kernel.warmup(*args, grid=grid, PDL=overlap, launch_pdl=overlap, **options))
        return
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        kernel[grid](*args, PDL=overlap, launch_pdl=overlap, **options)
        return
    with torch.cuda.device(device):
        kernel[grid](*args, PDL=overlap, launch_pdl=overlap, **options)


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b. Float32 operands keep their precision, which Triton's default would not."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def prefetch_rows(rows: tl.tensor, BYTES: tl.constexpr, PDL: tl.constexpr) -> None:
    """Asks L2 for the first `BYTES` after each pointer, which keeps memory busy while the program waits."""
    if PDL and BYTES >= 16:
        operands = [rows.to(tl.int64) & -16, rows.shape[0], BYTES // 16 * 16]
        tl.inline_asm_elementwise(PREFETCH_ROW, "=r,l,r,r", operands, tl.int32, False, 1)


@triton.jit
def ordered_bits(x: tl.tensor) -> tl.tensor:
    """Signed integers that sort as the float32 values `x` do."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
