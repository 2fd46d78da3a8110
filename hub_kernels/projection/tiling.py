"""How projections are cut into programs. The rules come from `benchmarks/tune_kernels.py` on an H100."""

import functools

from ..launch import Hardware, power_of_two
from ..products import Tiling


@functools.cache
def vector_tiling(rows: int, columns: int, weight_bytes: int, hardware: Hardware) -> Tiling:
    depth = min(power_of_two(columns, 16), 1024 if weight_bytes > 1 else 2048)
    if not hardware.capability:
        return Tiling(64, min(depth, 128))  # The interpreter pays per program.
    return Tiling(8 if rows >= 8192 else 4, depth)


@functools.cache
def tile_tiling(tokens: int, rows: int, columns: int, value_bytes: int, may_split: bool, hardware: Hardware) -> Tiling:
    depth = min(power_of_two(columns, 16), 256 // value_bytes)
    return Tiling(64 if rows >= 8192 or not hardware.capability else 32, depth, stages=3)
