"""How expert products are cut into programs. The rules come from `benchmarks/tune_kernels.py` on an H100."""

from torch import Tensor

from ..launch import Hardware, power_of_two
from ..products import Tiling


def is_sparse(ids: Tensor, experts: int) -> bool:
    """Whether so few tokens would share an expert that sorting them would not pay."""
    return len(ids) == 1 or 4 * ids.numel() <= experts


def pair_tiling(weight_format: str, columns: int, is_down: bool, is_lone: bool, hardware: Hardware) -> Tiling:
    """`is_lone` says that there is a single token, whose few pairs must fill the GPU."""
    depth = min(power_of_two(columns, 32), 1024)
    if not hardware.capability:
        return Tiling(64, min(depth, 64))  # The interpreter pays per program.
    if not is_lone:
        return Tiling(4 if is_down else 8, depth)
    if is_down:
        return Tiling(2 if columns <= 512 else 4, depth)
    return Tiling(4, 2048, warps=8) if columns == 2048 else Tiling(2, depth)


def tile_tokens(pairs: int, experts: int) -> int:
    """Room for about twice an expert's average share, so that most experts need one tile."""
    average = pairs / experts
    return 16 if average <= 8 else 32 if average <= 20 else 64 if average <= 96 else 128


def grouped_tiling(
    weight_format: str, tokens: int, rows: int, columns: int, value_bytes: int, hardware: Hardware
) -> Tiling:
    depth = min(power_of_two(columns, 32), 128 // value_bytes)
    if weight_format == "mxfp4" and tokens < 16:
        # A lone pair has too few rows to fill the GPU, so they are cut into segments.
        return Tiling(64, 128 if hardware.capability else 64, stages=3, splits=4)
    if weight_format == "mxfp4":
        return Tiling(
            128 if tokens >= 64 and hardware.is_hopper else 64,
            max(depth, 64) * (2 if hardware.is_hopper else 1),
            stages=3,
        )
    if not hardware.is_hopper or value_bytes > 2:
        return Tiling(64, depth, stages=3)
    if tokens >= 128:
        return Tiling(256, depth, warps=8, stages=3)
    return Tiling(128 if tokens >= 64 else 64, 2 * depth, stages=3)
