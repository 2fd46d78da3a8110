"""Graphs for prompts that the GPU would finish sooner than Python can launch their kernels.

The tokens are put in an order that needs no indexing, real ones first, and filled up to one of a few sizes.
Their key ranges are then the only description of the batch, so one graph serves every layout of that size.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...hub_kernels.attention.op import MAX_HEAD_SIZE
from ...hub_kernels.attention.ranges import KeyRanges
from ...hub_kernels.backend import recorded_choices
from ...hub_kernels.operands import Rotation
from ..layers.tokens import Tokens
from .capture import GraphRecorder, GraphStore, waits_for_host

# Tokens times a layer's weights per token. Past this, a layer keeps an H100 busy for longer than its launches take.
MAX_LAYER_WORK = 4e11
MIN_TOKENS, MAX_TOKENS = 64, 8192
MAX_GRAPHS = 24

# Runs the blocks on [1, N, D] and returns the hidden states that are wanted, by index.
Blocks = Callable[[Tensor, Tokens], dict[int, Tensor]]


def size_class(tokens: int) -> int:
    """Four sizes for each doubling."""
    step = max(MIN_TOKENS // 2, 1 << max((tokens - 1).bit_length() - 3, 0))
    return max(MIN_TOKENS, -(-tokens // step) * step)


def layer_work(config: Any) -> int:
    top_k = getattr(config, "num_experts_per_tok", 0) or 1
    inner = top_k * (getattr(config, "moe_intermediate_size", None) or config.intermediate_size)
    return config.hidden_size * (3 * inner + 2 * config.num_attention_heads * config.head_size)


class FixedTokens(Tokens):
    """Tokens whose description lives in tensors of a fixed size and address."""

    def __init__(self, x: Tensor, rotation: Rotation, size: int, windows: list[int | None], keeps_keys: bool) -> None:
        super().__init__((1, size), None, "sdpa")
        self.windows, self.keeps_keys = windows, keeps_keys
        self.x = x.new_empty(1, size, x.shape[-1])
        cos, sin = rotation.cos.new_empty(2, size, rotation.cos.shape[1])
        self._rotation = rotation._replace(cos=cos, sin=sin)
        # The source of each token, then the first and the end of its keys for each window.
        self.indices = torch.empty(1 + 2 * len(windows), size, dtype=torch.int32, device=x.device)
        self.new_keys: dict[int, tuple[Tensor, Tensor | None]] = {}
        self.states: dict[int, Tensor] = {}
        self.graph: torch.cuda.CUDAGraph | None = None
        self.is_capturable: bool | None = None  # known after the first run
        self.nbytes = 0

    @property
    def is_step(self) -> bool:
        return False

    def key_ranges(self, window: int | None, is_causal: bool, device: torch.device) -> KeyRanges:
        row = 1 + 2 * self.windows.index(window)
        return KeyRanges(self.indices[row], self.indices[row + 1], np.empty((2, 0)))

    def with_cached(self, layer: int, k: Tensor, v: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if self.keeps_keys:
            self.new_keys[layer] = k, v
        return k, v

    def fill(self, x: Tensor, tokens: Tokens, is_causal: bool) -> Tensor | slice:
        """Takes in a call's tokens. Returns the index that puts results back in their order."""
        assert tokens.sequences is not None
        order = np.argsort(~tokens.sequences.real, kind="stable")
        source = np.pad(order, (0, self.shape[1] - len(order)), mode="edge")  # The last token repeats.
        ranges = [tokens.key_ranges(window, is_causal, torch.device("cpu")).on_host for window in self.windows]
        rows = np.concatenate([source[None], *(bounds[:, source] for bounds in ranges)], dtype=np.int32)
        self.indices.copy_(torch.from_numpy(rows))
        rotation = tokens.rotation(x.device)
        for given, fixed in zip((x.flatten(0, 1), *rotation[:2]), (self.x[0], *self._rotation[:2]), strict=True):
            torch.index_select(given, 0, self.indices[0], out=fixed)
        return torch.from_numpy(order.argsort()).to(x.device) if tokens.sequences.has_padding else slice(len(order))

    def run(self, blocks: Blocks, recorder: GraphRecorder) -> None:
        """A size that comes once is not worth a capture, so that waits for its second call."""

        def work() -> None:
            self.states = blocks(self.x, self)

        if self.is_capturable and self.graph is None:
            self.graph = recorder.capture(work)
        if self.graph is not None:
            self.graph.replay()
            return
        with recorded_choices() as choices:
            work()
        self.is_capturable = waits_for_host(choices) is None
        results = [self.x, *self.states.values(), *(t for pair in self.new_keys.values() for t in pair)]
        self.nbytes = sum(tensor.untyped_storage().nbytes() for tensor in results if tensor is not None)


class PrefillGraphs(GraphStore):
    def run(self, stack: Any, x: Tensor, tokens: Tokens, blocks: Blocks, wanted: tuple) -> dict[int, Tensor] | None:
        """What `blocks(x, tokens)` gives, cache writes included; or None if this call should run as it is.

        `wanted` is whatever decides which blocks run and which states they return.
        """
        config, sequences = stack.config, tokens.sequences
        records = tokens.attentions is not None or tokens.router_logits is not None
        if sequences is None or records or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return None
        if type(tokens) is not Tokens or tokens.backend != "sdpa" or sequences.past.any():
            return None
        if "linear_attention" in (getattr(config, "layer_types", None) or ()) or config.head_size > MAX_HEAD_SIZE:
            return None  # The delta scan takes its sequences from the host.
        size = size_class(len(sequences.real))
        if size > MAX_TOKENS or size * layer_work(config) > MAX_LAYER_WORK:
            return None
        if (recorder := self.recorder_for(stack)) is None:
            return None

        mixers = [block.mixer for block in stack.layers[: stack.depth]]
        key = (recorder, size, x.dtype, wanted, tokens.cache is not None, torch.is_inference_mode_enabled())
        with self.lock:
            fixed = self.entries.get(key)
            if fixed is None:
                windows = list({mixer.sliding_window: None for mixer in mixers})
                fixed = FixedTokens(x, tokens.rotation(x.device), size, windows, tokens.cache is not None)
            back = fixed.fill(x, tokens, mixers[0].is_causal)
            fixed.run(blocks, recorder)
            states = {index: state[0, back].clone().view(x.shape) for index, state in fixed.states.items()}
            for layer, (k, v) in fixed.new_keys.items():
                tokens.with_cached(layer, k[back], None if v is None else v[back])
            self.keep(key, fixed, MAX_GRAPHS, recorder.memory_budget)
        return states
