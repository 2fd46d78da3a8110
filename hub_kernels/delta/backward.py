"""The scan under autograd. It keeps only its inputs: the tiles are larger than those, and quick to make again."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..launch import launch
from ..operands import DeltaWeights
from ..rounding import ceil_div
from .inputs import DeltaInputs
from .mix_backward_kernel import convolve_backward, mix_backward
from .scan_backward_kernel import TileGrads, carry_backward, keys_backward, pairs_backward, read_backward
from .scan_kernel import Scan, Tiles, delta_scan_triton, fill_tiles, launch_carry, plan_scan

KEY_STRIP = 32  # More channels of query and key gradients spill registers on an A100.
CONV_STRIP = 128
NAMES = ("qkv", "z", "a", "b", "conv", "a_log", "dt_bias", "norm", "history", "state")


def _empty_grads(tiles: Tiles) -> TileGrads:
    count, heads, chunk, _ = tiles.written.shape
    return TileGrads(
        torch.empty_like(tiles.written),
        torch.empty_like(tiles.written),
        torch.empty_like(tiles.states),
        tiles.qk.new_empty(count, heads, 2, chunk, chunk),
        tiles.qk.new_empty(count, 2 * heads, *tiles.qk.shape[2:]),
    )


def _through_output(scan: Scan, tiles: Tiles, grads: TileGrads, out_grad: Tensor, wanted: set[str]) -> dict:
    sizes, places, z = scan.sizes, scan.chunks.places, scan.closing[0]
    programs, z_grad = len(places) * sizes.heads, z.new_empty(z.shape)
    norm_grads = z.new_empty(programs, sizes.value_tile, dtype=torch.float32) if "norm" in wanted else None
    operands = scan.closing, places, tiles, grads, out_grad.contiguous(), z_grad, norm_grads, sizes
    launch(read_backward, (programs,), z.device, *operands)
    return {"z": z_grad, "norm": None if norm_grads is None else norm_grads.sum(0)[: sizes.value_size]}


def _through_chunks(scan: Scan, tiles: Tiles, grads: TileGrads, wanted: set[str]) -> dict:
    sizes, places, (a, _, b, _, a_log, dt_bias) = scan.sizes, scan.chunks.places, scan.gating
    programs, width = len(places) * sizes.heads, min(KEY_STRIP, sizes.key_tile)
    strips = sizes.key_tile // width
    decay_grads, b_grad = a.new_empty(*a.shape, 1 + strips, dtype=torch.float32), b.new_empty(b.shape)
    launch(pairs_backward, (programs,), a.device, places, tiles, grads, decay_grads, b_grad, sizes, width)
    launch(keys_backward, (programs * strips,), a.device, places, tiles, grads, decay_grads, sizes, width)
    x, softplus_grad = a.float() + dt_bias.float(), decay_grads.sum(-1) * -a_log.float().exp()
    a_grad = softplus_grad * x.sigmoid()
    return {
        "a": a_grad,
        "b": b_grad,
        "a_log": (softplus_grad * F.softplus(x)).sum(0) if "a_log" in wanted else None,
        "dt_bias": a_grad.sum(0) if "dt_bias" in wanted else None,
    }


def _through_convolution(scan: Scan, tiles: Tiles, grads: TileGrads, wanted: set[str]) -> dict:
    sizes, places, (qkv, _, history, conv) = scan.sizes, scan.chunks.places, scan.source
    sum_grads, qkv_grad = qkv.new_empty(qkv.shape), qkv.new_empty(qkv.shape)
    conv_grads = conv.new_empty(len(places), *conv.shape, dtype=torch.float32) if "conv" in wanted else None
    history_grad = torch.zeros_like(history) if "history" in wanted else None
    launch(
        mix_backward, (len(places) * (2 * sizes.key_heads + sizes.heads),), qkv.device,
        scan.source, places, tiles.gates, grads, (sum_grads, conv_grads), sizes, num_warps=8, num_stages=1,
    )  # fmt: skip
    launch(
        convolve_backward, (len(places) * ceil_div(sizes.channels, CONV_STRIP),), qkv.device,
        places, sum_grads, conv, qkv_grad, history_grad, sizes, CONV_STRIP, num_warps=8,
    )  # fmt: skip
    return {"qkv": qkv_grad, "history": history_grad, "conv": None if conv_grads is None else conv_grads.sum(0)}


def _regroup(tensors: tuple[Tensor, ...], eps: float, key_heads: int, counts: list[int]) -> tuple:
    conv, a_log, dt_bias, norm, history, state = tensors[4:]
    return DeltaInputs(*tensors[:4]), DeltaWeights(conv, a_log, dt_bias, norm, eps, key_heads), counts, history, state


class DifferentiableScan(torch.autograd.Function):
    """Takes (eps, key heads, counts), then the tensors in `NAMES`."""

    @staticmethod
    def forward(ctx: Any, settings: tuple, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*tensors)
        ctx.settings = settings
        return delta_scan_triton(*_regroup(tensors, *settings))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor, final_grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = {name for name, is_wanted in zip(NAMES, ctx.needs_input_grad[1:], strict=True) if is_wanted}
        arguments = _regroup(ctx.saved_tensors, *ctx.settings)
        scan, state = plan_scan(*arguments), arguments[-1]
        tiles, _ = fill_tiles(scan, state)
        grads = _empty_grads(tiles)
        found = _through_output(scan, tiles, grads, out_grad, wanted)
        if wanted - found.keys():
            found["state"] = state.new_empty(state.shape)
            launch_carry(carry_backward, scan, tiles, grads, final_grad.contiguous(), found["state"])
            found |= _through_chunks(scan, tiles, grads, wanted)
        if wanted - found.keys():
            found |= _through_convolution(scan, tiles, grads, wanted)
        return None, *(found.get(name) for name in NAMES)  # Autograd casts each to its input's dtype.
