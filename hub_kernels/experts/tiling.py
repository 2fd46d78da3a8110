"""How expert products are cut into programs. The rules come from `benchmarks/tune_kernels.py` on an H100."""

from ..launch import Hardware
from ..products import Tiling
from ..rounding import power_of_two
from .choice import Choice


def is_sparse(choice: Choice, experts: int) -> bool:
    """Whether so few tokens would share an expert that sorting them would not pay."""
    return choice.tokens == 1 or 4 * choice.pairs <= experts


def gate_up_tiling(weight_format: str, columns: int, is_lone: bool, hardware: Hardware) -> Tiling:
    """`is_lone` says that there is a single token, whose few pairs must fill the GPU."""
    whole = power_of_two(columns, 32)
    if not hardware.capability:
        return Tiling(64, min(whole, 64))  # The interpreter pays per program.
    if weight_format == "fp8":
        return Tiling(4, min(whole, 2048), warps=1 if is_lone else 4)
    if is_lone:
        return Tiling(16, min(whole, 256), warps=1) if columns % 512 else Tiling(8, min(whole, 512), warps=2)
    return Tiling(4, min(whole, 2048))


def down_tiling(weight_format: str, columns: int, slots: int, hardware: Hardware) -> Tiling:
    """Each thread holds one load of each row of all `slots` experts."""
    if not hardware.capability:
        return Tiling(64, min(power_of_two(columns, 32), 64))
    per_warp = 512 if weight_format == "fp8" else 256
    depth = min(power_of_two(columns, 32), 512 if slots > 4 else 2048)
    return Tiling(4 if slots <= 4 else 2 if slots <= 12 else 1, depth, warps=max(1, depth // per_warp))


def tile_tokens(pairs: int, experts: int, fewest: int) -> int:
    """Room for about twice an expert's average share, so that most experts need one tile."""
    average = pairs / experts
    return fewest if average <= 2 else 16 if average <= 8 else 32 if average <= 20 else 64 if average <= 96 else 128


def grouped_tiling(
    weight_format: str, tokens: int, rows: int, columns: int, value_bytes: int, is_lone: bool, hardware: Hardware
) -> Tiling:
    depth = min(power_of_two(columns, 32), 128 // value_bytes)
    is_tuned = hardware.is_hopper and value_bytes <= 2
    if weight_format == "mxfp4" and tokens < 16:
        if rows >= 4096 or not is_lone:
            return Tiling(64, 256 if hardware.capability else 64, stages=3)
        # A lone pair with few rows cannot fill the GPU, so they are cut into segments, shallow enough to run at once.
        return Tiling(64, 128 if hardware.capability else 64, stages=3, splits=4)
    if not is_tuned:
        return Tiling(64, max(depth, 64) if weight_format == "mxfp4" else depth, stages=3)
    if weight_format == "mxfp4":
        if tokens >= 64:
            return Tiling(256, 128, warps=8, stages=3, prefetch=columns // 32)
        return Tiling(128, 256, warps=8, stages=3)
    if tokens >= 128:
        return Tiling(256, depth, warps=8, stages=4)
    if tokens == 32 and weight_format == "dense":
        return Tiling(256, 2 * depth, stages=3)
    return Tiling(128, 2 * depth, warps=4 if tokens >= 64 else 8, stages=3)
