import torch
from torch import Tensor

from ..launch import await_inputs, launch, tl, triton
from ..norm.kernel import as_rows
from ..operands import Activation
from ..rounding import ceil_div

BLOCK = 2048


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr) -> tl.tensor:
    """act(gate) * up, in float32."""
    if KIND == "clamped_swiglu":
        gate = tl.minimum(gate, LIMIT)
        return gate * tl.sigmoid(ALPHA * gate) * (tl.clamp(up, -LIMIT, LIMIT) + 1)
    elif KIND == "silu":
        return gate * tl.sigmoid(gate) * up
    elif KIND == "gelu":
        return 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476)) * up
    elif KIND == "fatrelu":
        return tl.where(gate >= LIMIT, gate, 0.0) * up
    else:
        return tl.maximum(gate, 0.0) * up


@triton.jit
def gated_pairs(both: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The same for a tile [tokens, 2n] whose columns alternate between gate and up."""
    gate, up = tl.split(tl.reshape(both, [both.shape[0], both.shape[1] // 2, 2]))
    return gated(gate, up, tl.constexpr(ACTIVATION[0]), ACTIVATION[1], ACTIVATION[2])


@triton.jit
def _activate(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: int,
    up_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(PDL)
    gates = tl.load(gate + row * gate_stride + columns, inside).to(tl.float32)
    ups = tl.load(up + row * up_stride + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gated(gates, ups, KIND, LIMIT, ALPHA), inside)


def activate_triton(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    out, width = torch.empty(gate.shape, dtype=gate.dtype, device=gate.device), gate.shape[-1]
    gate, up = as_rows(gate), as_rows(up)
    grid = (len(gate) * ceil_div(width, BLOCK),)
    launch(_activate, grid, gate.device, gate, up, out, gate.stride(0), up.stride(0), width, BLOCK, *activation)
    return out
