"""Rotary frequencies. They follow from the config alone, never from the sequence length."""

import math
from typing import Any

import torch
from torch import Tensor

from ...configuration.base import DecoderConfig
from ...hub_kernels.operands import Rotation
from ...hub_kernels.rotary.op import rotary_tables


def yarn(frequencies: Tensor, rope: dict[str, Any]) -> tuple[Tensor, float]:
    """Slows the slow pairs by `factor`, keeps the fast ones, and blends between them."""
    pairs, factor = len(frequencies), rope["factor"]

    def pair_that_turns(times: float) -> float:
        wavelengths = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return pairs * math.log(wavelengths) / math.log(rope["rope_theta"])

    low, high = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    blend = ((torch.arange(pairs, device="cpu") - low) / (high - low or 1e-3)).clamp(0, 1)
    magnitude = rope.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
    return frequencies * (1 - blend) + frequencies / factor * blend, magnitude


def longrope(frequencies: Tensor, rope: dict[str, Any], context: int) -> tuple[Tensor, float]:
    """A model whose context is past the original one uses the long factors at every position."""
    original = rope["original_max_position_embeddings"]
    factors = torch.tensor(rope["long_factor" if context > original else "short_factor"], device="cpu")
    magnitude = math.sqrt(1 + math.log(max(context / original, 1)) / math.log(original))
    return frequencies / factors.float(), rope.get("attention_factor") or magnitude


class Rotary:
    """Not a module: its float32 frequencies must survive loading on the meta device and `model.to(dtype)`."""

    def __init__(self, config: DecoderConfig, start: int = 0, interleaved: bool = False) -> None:
        rope, channels = config.rope, config.rotary_dim
        exponents = torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels
        frequencies, self.magnitude = 1 / float(rope["rope_theta"]) ** exponents, 1.0
        if rope["rope_type"] == "linear":
            frequencies = frequencies / rope["factor"]
        elif rope["rope_type"] == "yarn":
            frequencies, self.magnitude = yarn(frequencies, rope)
        elif rope["rope_type"] == "longrope":
            frequencies, self.magnitude = longrope(frequencies, rope, config.max_position_embeddings)
        self.start, self.interleaved = start, interleaved

        # With (time, height, width) positions the pairs take turns, until an axis has had its share.
        _, heights, widths = rope.get("mrope_section", (0, 0, 0))
        axes = [j % 3 if j < 3 * (0, heights, widths)[j % 3] else 0 for j in range(channels // 2)]
        self._by_device = {frequencies.device: (frequencies, torch.tensor(axes, dtype=torch.int64, device="cpu"))}

    def __call__(self, positions: Tensor) -> Rotation:
        """`positions` is [N, 1], or [N, 3] for multimodal ones."""
        if (device := positions.device) not in self._by_device:
            frequencies, axes = self._by_device[torch.device("cpu")]
            self._by_device.setdefault(device, (frequencies.to(device), axes.to(device)))
        frequencies, axes = self._by_device[device]
        if positions.shape[1] > 1:
            positions = positions.index_select(1, axes)
        cos, sin = rotary_tables(positions, frequencies, self.magnitude)
        return Rotation(cos, sin, self.start, self.interleaved)
