"""Tokens for a graph: laid end to end, filled up to one of a few sizes, and described by tensors that never move.

Their key ranges are the only description of the batch, so one graph serves every layout of that size.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...hub_kernels.attention.ranges import KeyRanges
from ...hub_kernels.operands import Rotation
from ...hub_kernels.upload import upload
from .tokens import Tokens

MIN_TOKENS, MAX_TOKENS = 64, 8192
# Tokens times a layer's weights per token. Past this, a layer keeps an H100 busy for longer than its launches take.
H100_LAYER_WORK = 4e11
H100_PROCESSORS = 132


def size_class(tokens: int) -> int:
    """Four sizes for each doubling."""
    step = max(MIN_TOKENS // 2, 1 << max((tokens - 1).bit_length() - 3, 0))
    return max(MIN_TOKENS, -(-tokens // step) * step)


def _relative_speed(device: torch.device) -> float:
    """Roughly, this GPU's rate of matrix products over an H100's."""
    if device.type != "cuda":
        return 1.0
    gpu = torch.cuda.get_device_properties(device)
    per_processor = 1.0 if gpu.major in (9, 10) else 0.45 if (gpu.major, gpu.minor) == (8, 0) else 0.25
    return per_processor * gpu.multi_processor_count / H100_PROCESSORS


def graph_size(config: Any, x: Tensor, tokens: Tokens, allowance: float = 1.0) -> int | None:
    """The size of these tokens' graph, or None if they cannot use one or would gain nothing.

    `allowance` scales the work up to which a graph gains.
    """
    sequences = tokens.sequences
    if torch.compiler.is_compiling() or type(tokens) is not Tokens or sequences is None or sequences.past.any():
        return None
    if tokens.backend != "sdpa" or tokens.attentions is not None:
        return None
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        return None  # The delta scan takes its sequences from the host.
    top_k = getattr(config, "num_experts_per_tok", 0) or 1
    inner = top_k * (getattr(config, "moe_intermediate_size", None) or config.intermediate_size)
    size = size_class(len(sequences.real))
    work = size * config.hidden_size * (3 * inner + 2 * config.num_attention_heads * config.head_size)
    return size if size <= MAX_TOKENS and work <= allowance * H100_LAYER_WORK * _relative_speed(x.device) else None


class FixedLayout(NamedTuple):
    """One call's description, at a fixed size."""

    on_host: np.ndarray  # int32 [rows, size]: each token's source, the keys' order, then each window's key ranges
    indices: Tensor  # the same on the device
    rotation: Rotation

    def fill_up(self, x: Tensor) -> Tensor:
        """[B, T, D] to [1, size, D]."""
        return x.flatten(0, 1).index_select(0, self.indices[0])[None]


class FixedTokens(Tokens):
    def __init__(self, size: int, mixers: list[Any], has_padding: bool, keeps_keys: bool = False) -> None:
        super().__init__((1, size), None, "sdpa")
        self.windows = list({mixer.sliding_window: None for mixer in mixers})
        self.is_causal, self.has_padding, self.keeps_keys = mixers[0].is_causal, has_padding, keeps_keys
        self.new_keys: dict[int, tuple[Tensor, Tensor | None]] = {}  # real ones first
        self._loaded: FixedLayout | None = None
        self._indices: Tensor

    @property
    def is_step(self) -> bool:
        return False

    def describe(self, tokens: Tokens, device: torch.device) -> FixedLayout:
        assert tokens.sequences is not None
        real, size = tokens.sequences.real, self.shape[1]
        source = np.arange(size).clip(max=len(real) - 1)  # The last token repeats, and nothing sees its copies.
        real_first = np.argsort(~np.pad(real, (0, size - len(real))), kind="stable")
        ranges = [tokens.key_ranges(window, self.is_causal, torch.device("cpu")).on_host for window in self.windows]
        rows = np.concatenate([[source, real_first], *(bounds[:, source] for bounds in ranges)], dtype=np.int32)
        indices, rotation = upload(rows, device), tokens.rotation(device)
        cos, sin = (table.index_select(0, indices[0]) for table in rotation[:2])
        return FixedLayout(rows, indices, rotation._replace(cos=cos, sin=sin))

    def load(self, layout: FixedLayout) -> None:
        if self._loaded is None:
            self._indices = layout.indices.clone()
            self._rotation = layout.rotation._replace(cos=layout.rotation.cos.clone(), sin=layout.rotation.sin.clone())
        elif self._loaded is not layout:
            self._indices.copy_(layout.indices)
            self._rotation.cos.copy_(layout.rotation.cos)
            self._rotation.sin.copy_(layout.rotation.sin)
        self._loaded = layout

    def key_ranges(self, window: int | None, is_causal: bool, device: torch.device) -> KeyRanges:
        assert self._loaded is not None
        row = 2 + 2 * self.windows.index(window)
        return KeyRanges(self._indices[row], self._indices[row + 1], self._loaded.on_host[row : row + 2])

    def with_cached(self, layer: int, k: Tensor, v: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.has_padding:
            k, v = k.index_select(0, self._indices[1]), None if v is None else v.index_select(0, self._indices[1])
        if self.keeps_keys:
            self.new_keys[layer] = k, v
        return k, v
