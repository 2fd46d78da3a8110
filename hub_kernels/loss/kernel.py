"""Cross-entropy in two passes over each row, with no float32 copy of the logits."""

import torch
from torch import Tensor

from ..launch import await_inputs, launch, tl, triton
from ..rounding import power_of_two

MAX_BLOCK = 8192  # 16 values for each thread of 16 warps


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    scale: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCABULARY
    target = tl.load(targets + row)
    peak, total, chosen = float("-inf"), 0.0, tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < VOCABULARY, other=float("-inf")).to(tl.float32) * scale
        new_peak = tl.maximum(peak, tl.max(values))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(values - new_peak))
        peak = new_peak
        chosen = tl.where(columns == target, values, chosen)
    normaliser = peak + tl.log(total)
    tl.store(losses + row, normaliser - tl.sum(chosen))
    for start in range(0, VOCABULARY, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < VOCABULARY).to(tl.float32) * scale
        errors = tl.exp(values - normaliser) - tl.where(columns == target, 1.0, 0.0)
        tl.store(logits + columns, errors, columns < VOCABULARY)


def cross_entropy_triton(logits: Tensor, targets: Tensor, scale: float) -> Tensor:
    rows, vocabulary = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    block = min(MAX_BLOCK, power_of_two(vocabulary, 512))
    arguments = (logits, targets, losses, float(scale), vocabulary, block)
    launch(cross_entropy_kernel, (rows,), logits.device, *arguments, num_warps=block // 512)
    return losses
