import torch
from torch import Tensor

from ..launch import await_inputs, launch, tl, triton
from ..norm.kernel import norm_operands
from ..operands import Norm, Rotation
from ..rounding import ceil_div, power_of_two


@triton.jit
def _tables(
    positions: tl.tensor,
    frequencies: tl.tensor,
    tables: tl.tensor,
    token_stride: int,
    pair_stride: int,
    magnitude: float,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = pairs < PAIRS
    await_inputs(PDL)
    position = tl.load(positions + token * token_stride + pairs * pair_stride, inside, 0)
    angles = position.to(tl.float32) * tl.load(frequencies + pairs, inside, 0.0)
    tl.store(tables + token * 2 * PAIRS + pairs, tl.cos(angles) * magnitude, inside)
    tl.store(tables + token * 2 * PAIRS + PAIRS + pairs, tl.sin(angles) * magnitude, inside)


def rotary_tables_triton(positions: Tensor, frequencies: Tensor, magnitude: float) -> tuple[Tensor, Tensor]:
    tokens, pairs, device = len(positions), len(frequencies), frequencies.device
    tables = torch.empty(tokens, 2, pairs, dtype=torch.float32, device=device)
    positions = positions.contiguous()
    strides = positions.shape[1], int(positions.shape[1] > 1)
    arguments = (positions, frequencies, tables, *strides, float(magnitude), pairs, power_of_two(pairs))
    launch(_tables, (tokens,), device, *arguments, num_warps=1)
    return tables[:, 0], tables[:, 1]


def rotation_operands(rotation: Rotation, size: int) -> tuple[tuple, tuple]:
    """The `tables` and `LAYOUT` of `load_rotated`, for heads of `size` channels."""
    cos, sin = rotation.cos, rotation.sin
    if cos.stride() != sin.stride() or cos.stride(1) != 1:
        cos, sin = cos.contiguous(), sin.contiguous()
    return (cos, sin, cos.stride(0)), (size, rotation.start, cos.shape[1], rotation.interleaved)


@triton.jit
def load_rotated(
    heads: tl.tensor,
    tokens: tl.tensor,
    tables: tl.tuple,
    norm: tl.tuple,
    LAYOUT: tl.constexpr,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Float32 [heads, WIDTH]: the channels from `FIRST` of each head pointed to, normalised and rotated.

    `tokens` gives each head's row of the tables, or one row for all.
    """
    size: tl.constexpr = LAYOUT[0]
    start: tl.constexpr = LAYOUT[1]
    pairs: tl.constexpr = LAYOUT[2]
    channels = FIRST + tl.arange(0, WIDTH)[None, :]
    x = tl.load(heads[:, None] + channels, channels < size, 0.0).to(tl.float32)
    if norm is not None:
        x *= tl.load(norm[0] + channels, channels < size, 0.0).to(tl.float32) + norm[2]
    if start < FIRST + WIDTH and start + 2 * pairs > FIRST:
        turned = channels - start
        is_turned = (turned >= 0) & (turned < 2 * pairs)
        if LAYOUT[3]:
            pair, partner, is_second = turned // 2, start + (turned ^ 1), turned % 2 == 1
        else:
            pair, partner, is_second = turned % pairs, start + (turned + pairs) % (2 * pairs), turned >= pairs
        other = tl.load(heads[:, None] + partner, is_turned, 0.0).to(tl.float32)
        if norm is not None:
            other *= tl.load(norm[0] + partner, is_turned, 0.0).to(tl.float32) + norm[2]
        cos = tl.load(tables[0] + tokens[:, None] * tables[2] + pair, is_turned, 1.0)
        sin = tl.load(tables[1] + tokens[:, None] * tables[2] + pair, is_turned, 0.0)
        x = x * cos + other * tl.where(is_second, sin, -sin)
    if norm is not None:
        everything = tl.arange(0, triton.next_power_of_2(size))[None, :]
        whole = tl.load(heads[:, None] + everything, everything < size, 0.0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(whole * whole, 1) / size + norm[1])[:, None]
    return x


@triton.jit
def _rotate(
    x: tl.tensor,
    out: tl.tensor,
    tables: tl.tuple,
    norm: tl.tuple,
    token_stride: int,
    head_stride: int,
    HEADS: tl.constexpr,
    LAYOUT: tl.constexpr,
    BH: tl.constexpr,
    BD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BH + tl.arange(0, BH)
    await_inputs(PDL)
    pointers = x + token * token_stride + tl.minimum(heads, HEADS - 1) * head_stride
    rotated = load_rotated(pointers, token + tl.arange(0, 1), tables, norm, LAYOUT, 0, BD)
    channels = tl.arange(0, BD)[None, :]
    inside = (heads < HEADS)[:, None] & (channels < LAYOUT[0])
    tl.store(out + (token * HEADS + heads[:, None]) * LAYOUT[0] + channels, rotated, inside)


def with_contiguous_heads(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def rotate_triton(heads: Tensor, rotation: Rotation, norm: Norm | None) -> Tensor:
    heads = with_contiguous_heads(heads)
    tokens, count, size = heads.shape
    out = torch.empty(heads.shape, dtype=heads.dtype, device=heads.device)
    tables, layout = rotation_operands(rotation, size)
    width = power_of_two(size)
    block = min(power_of_two(count), max(1, 4096 // width))
    launch(
        _rotate, (tokens, ceil_div(count, block)), heads.device,
        heads, out, tables, norm_operands(norm), heads.stride(0), heads.stride(1), count, layout, block, width,
        num_warps=min(4, max(1, block * width // 512)),
    )  # fmt: skip
    return out
