import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..launch import Hardware, hardware, launch
from ..operands import Sinks
from ..rotary.kernel import with_contiguous_heads
from ..rounding import ceil_div, power_of_two
from .backward_kernel import key_gradients, query_gradients
from .kernel import attention_triton, sink_operands
from .ranges import KeyRanges
from .tiles import head_tiles

MIN_SHARES = 16  # Programs per block of keys, so that a few thousand tokens fill the GPU.
MAX_SUMS = 320  # Channels of key and value gradients that fit a program's registers together.


def backward_tiling(head_bytes: int, device: Hardware) -> tuple[int, int, int]:
    """(rows held, rows streamed, stages) for a key and a value that take `head_bytes` together."""
    if head_bytes <= 256:
        return 64, 64, 3 if device.is_hopper else 2
    if head_bytes <= 512 and device.is_hopper:
        return 64, 32, 3
    if head_bytes <= (1024 if device.is_hopper else 512):
        return 64, 32, 2
    return (32, 16, 2) if head_bytes <= 1024 else (16, 16, 1)


class _Pass(NamedTuple):
    """What the launches of one backward pass share."""

    q: Tensor
    out_grad: Tensor
    summaries: Tensor
    scale: float

    def run(self, kernel: Any, rows: int, programs: int, k: Tensor, v: Tensor, *operands: Any) -> None:
        """Launches `programs` for each block of `rows`."""
        q = self.q
        (_, heads, size), value_size = q.shape, v.shape[-1]
        parts, value_tile = head_tiles(size), power_of_two(value_size, 16)
        held, streamed, stages = backward_tiling((sum(parts) + value_tile) * q.element_size(), hardware(q.device))
        launch(
            kernel, (ceil_div(rows, held) * programs,), q.device,
            (q, k, v), (*q.stride()[:2], *k.stride()[:2], *v.stride()[:2]), *operands,
            heads, k.shape[1], size, *parts, value_size, value_tile, held, streamed, num_stages=stages,
        )  # fmt: skip

    def of_keys(self, k: Tensor, v: Tensor, first: Tensor, end: Tensor) -> list[Tensor]:
        """The gradients of keys and values, each seen by the queries from `first` to `end`."""
        (count, groups, _), heads = k.shape, self.q.shape[1]
        shares = groups * math.gcd(heads // groups, power_of_two(ceil_div(MIN_SHARES, groups)))
        dtype = k.dtype if shares == groups else torch.float32
        k_grad, v_grad = (x.new_empty(count, shares, x.shape[-1], dtype=dtype) for x in (k, v))
        is_wide = k.shape[-1] + v.shape[-1] > MAX_SUMS
        for grads in [(k_grad, None), (None, v_grad)] if is_wide else [(k_grad, v_grad)]:
            operands = first, end, self.out_grad, self.summaries, *grads, len(self.q), count, self.scale, shares
            self.run(key_gradients, count, shares, k, v, *operands)
        return [x if shares == groups else x.unflatten(1, (groups, -1)).sum(2) for x in (k_grad, v_grad)]


class DifferentiableAttention(torch.autograd.Function):
    """Takes q, k and v of one dtype, the fields of `Sinks`, the ranges and the scale."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        *sinks, ctx.ranges, ctx.scale = rest
        q, k, v = map(with_contiguous_heads, (q, k, v))
        log_sums = q.new_empty(q.shape[:2], dtype=torch.float32)
        out = attention_triton(q, k, v, ctx.ranges, ctx.scale, Sinks(*sinks), log_sums)
        ctx.save_for_backward(q, k, v, out, log_sums, *sinks)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums, *sinks = ctx.saved_tensors
        ranges: KeyRanges = ctx.ranges
        count, heads, _ = q.shape
        (logits, sink_keys, sink_values), sink_count = sink_operands(Sinks(*sinks), q.dtype)
        shared = _Pass(q, out_grad.contiguous(), log_sums.new_empty(heads, 2, count), float(ctx.scale))
        grads: list[Tensor | None] = [q.new_empty(q.shape), *[None] * 7]
        shared.run(
            query_gradients, count, heads, k, v, (None, sink_keys, sink_values), ranges.first, ranges.end,
            out, shared.out_grad, log_sums, grads[0], shared.summaries, count, shared.scale, sink_count,
        )  # fmt: skip
        if any(ctx.needs_input_grad[1:3]):
            keys = torch.arange(len(k), dtype=torch.int32, device=q.device)
            seen_by = (torch.searchsorted(x, keys, right=True, out_int32=True) for x in (ranges.end, ranges.first))
            grads[1:3] = shared.of_keys(k, v, *seen_by)
        if ctx.needs_input_grad[3]:
            log_sum, mean = shared.summaries.unbind(1)
            grads[3] = -(torch.exp2(logits.float()[:, None] * math.log2(math.e) - log_sum) * mean).sum(1)
        if any(ctx.needs_input_grad[4:6]):
            first = ranges.first.new_zeros(sink_count)
            grads[4:6] = shared.of_keys(sink_keys, sink_values, first, first + count)
        return tuple(grads)  # Autograd casts each to its input's dtype.
