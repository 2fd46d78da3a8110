"""How projections are cut into programs. The rules come from `benchmarks/tune_kernels.py` on an H100."""

from ..launch import Hardware
from ..products import Tiling
from ..rounding import ceil_div, power_of_two

RESIDENT_BYTES = 16 << 20  # A matrix this small waits whole in registers for its input.
MIN_SPAN = 1024  # columns; splitting further saves less than the second kernel costs


def vector_tiling(rows: int, columns: int, weight_bytes: int, hardware: Hardware) -> Tiling:
    whole = power_of_two(columns, 16)
    if not hardware.capability:
        return Tiling(64, min(whole, 128))  # The interpreter pays per program.
    if rows < hardware.processors * 2:
        return Tiling(1, min(whole, 8192), warps=8)  # Too few programs to hide latency, so each loads all at once.
    depth = min(whole, 2048 // weight_bytes)
    if rows > 4096 and columns > 8192 and weight_bytes == 2:
        # Ten then fit a processor; these programs are too long for a second wave.
        return Tiling(4, depth, registers=48)
    if rows > 4096:
        # With only a few waves, loading each row at once makes up for the idle lanes past its end.
        is_whole = whole <= 4096 and (whole == columns or (weight_bytes == 2 and rows <= 8192))
        return Tiling(max(8 // weight_bytes, 4), whole if is_whole else depth)
    if whole == columns <= 4096 and rows * columns * weight_bytes <= RESIDENT_BYTES:
        block = 4 if rows > 8 * hardware.processors else 2
        return Tiling(max(1, 2 * block // weight_bytes), whole)
    return Tiling(1 if weight_bytes > 1 else 4, depth, prefetch=8192)


def tile_tiling(
    tokens: int, rows: int, columns: int, value_bytes: int, is_fp8: bool, may_split: bool, hardware: Hardware
) -> Tiling:
    """All programs should be resident at once: a second wave of a few would double the time."""
    block, splits, processors = 64, 1, hardware.processors
    wanted = processors * (4 if is_fp8 else 1)  # An FP8 program waits for each of its products, so others must fill in.
    while may_split and 2 * splits * ceil_div(rows, block) <= wanted and columns >= 2 * splits * MIN_SPAN:
        splits *= 2
    while block > 16 and 4 * splits * ceil_div(rows, block) <= processors:
        block //= 2
    resident = ceil_div(splits * ceil_div(rows, block), processors)
    resident = resident if resident <= 6 else 2  # With many waves the last one matters little.
    if is_fp8:
        depth = min(power_of_two(columns, 16), (256 if tokens <= 64 else 128) // value_bytes)
        return Tiling(block, depth, 4 if block > 16 else 2, 3, 0, splits)
    stage_columns = (hardware.shared_bytes // resident - 1024) // ((block + tokens) * value_bytes)
    depth = min(power_of_two(columns, 16), 512 // value_bytes, power_of_two(max(stage_columns // 3 + 1, 64)) // 2)
    stages = max(2, min(4, stage_columns // depth))
    return Tiling(block, depth, 4 if block > 16 else 2, stages, 1024 if resident == 1 else 0, splits)
