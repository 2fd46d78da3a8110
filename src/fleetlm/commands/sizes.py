"""How large a model and its cache are, from the config alone."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from ..conversion_scripts.blueprint import Blueprint

STATE_ITEM_BYTES = 4  # The delta net's state is float32.


def weight_bytes(blueprint: Blueprint, dtype: torch.dtype) -> int:
    untied = (tensor for name, tensor in blueprint.parameters.items() if name not in blueprint.ties)
    return sum(tensor.numel() * (dtype if tensor.is_floating_point() else tensor.dtype).itemsize for tensor in untied)


@dataclass(frozen=True)
class CacheSize:
    """Of one sequence."""

    layer_token_bytes: int
    windows: list[int | None]  # of each attention layer
    state_bytes: int

    @property
    def token_bytes(self) -> int:
        """What a token adds once all windows are full."""
        return self.layer_token_bytes * self.windows.count(None)

    def total(self, tokens: int) -> int:
        return self.state_bytes + self.layer_token_bytes * sum(min(size or tokens, tokens) for size in self.windows)


def cache_size(config: Any, dtype: torch.dtype) -> CacheSize:
    """`config` is that of the text stack."""
    kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
    layers = [index for index, kind in enumerate(kinds) if kind != "linear_attention"]
    if hasattr(config, "attention_kv_lora_dim"):
        return CacheSize((config.attention_kv_lora_dim + config.rotary_dim) * dtype.itemsize, [None] * len(layers), 0)
    values = config.key_value_heads * (config.head_size + getattr(config, "v_channels", config.head_size))
    window = getattr(config, "window", lambda _: getattr(config, "sliding_window", None))
    state = 0
    if recurrent := len(kinds) - len(layers):
        matrices = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + matrices[0] * matrices[2]
        convolution = channels * (config.linear_conv_kernel_dim - 1) * dtype.itemsize
        state = recurrent * (math.prod(matrices) * STATE_ITEM_BYTES + convolution)
    return CacheSize(values * dtype.itemsize, [window(index) for index in layers], state)
