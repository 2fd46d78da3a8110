"""What one launch of the projection kernel is compiled for, and which programs take which matrix."""

import functools
import itertools
from typing import NamedTuple

from ..launch import Hardware
from ..operands import Activation
from ..products import Tiling
from ..rounding import ceil_div
from .tiling import tile_tiling, vector_tiling

Matrix = tuple[int, int, tuple[str, int], int]  # rows, bytes per weight, `format_of`, `rows_per_scale`


class Run(NamedTuple):
    """Matrices in a row that have one format."""

    sizes: tuple[int, ...]
    format: tuple[str, int]
    rows_per_scale: int
    prefetch: int
    first_matrix: int
    first_block: int
    end_block: int
    first_result: int


class Sizes(NamedTuple):
    """The kernel calls this `S`."""

    runs: tuple[Run, ...]
    tokens: int
    rows: int
    depth: int
    span: int  # columns for each of the programs that share a row
    columns: int
    width: int  # of the results
    activation: tuple | None


class Plan(NamedTuple):
    grid: tuple[int, int]
    sizes: Sizes
    tiling: Tiling


@functools.cache
def plan_projection(
    tokens: int,
    matrices: tuple[Matrix, ...],
    columns: int,
    value_bytes: int,
    activation: Activation | None,
    hardware: Hardware,
) -> Plan:
    """With an activation there are two matrices of one format, whose rows each program takes in turns."""
    rows, is_gated = sum(matrix[0] for matrix in matrices), activation is not None
    weight_bytes = max(matrices, key=lambda matrix: matrix[0])[1]
    if tokens == 1:
        tiling = vector_tiling(rows, columns, weight_bytes, hardware)
        tiling = tiling._replace(rows=max(tiling.rows, 1 + is_gated))
    else:
        tiling = tile_tiling(tokens, rows, columns, value_bytes, weight_bytes == 1, not is_gated, hardware)
        block_widths = (width for _, _, (name, width), _ in matrices if name == "fp8")
        tiling = tiling._replace(depth=min([tiling.depth, *block_widths]))
    span = ceil_div(columns, tiling.splits * tiling.depth) * tiling.depth
    splits = ceil_div(columns, span)
    runs, first, blocks, width = [], 0, 0, 0
    for (own_bytes, weight_format, scale_rows), members in itertools.groupby(matrices, lambda matrix: matrix[1:]):
        sizes = tuple(matrix[0] for matrix in members)
        count = ceil_div(rows, tiling.rows) if is_gated else sum(ceil_div(size, tiling.rows) for size in sizes)
        prefetch = min(tiling.prefetch, (columns - (splits - 1) * span) * own_bytes)
        runs.append(Run(sizes, weight_format, scale_rows, prefetch, first, blocks, blocks + count, width))
        first, blocks, width = first + len(sizes), blocks + count, width + sum(sizes) // (1 + is_gated)
    shared = Sizes(
        tuple(runs), tokens, tiling.rows, tiling.depth, span, columns, width, activation and tuple(activation)
    )
    return Plan((blocks, splits), shared, tiling)
