"""Graphs for prompts that the GPU would finish sooner than Python can launch their kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..layers.fixed_tokens import FixedTokens, graph_size
from ..layers.tokens import Tokens
from .capture import GraphRecorder, GraphStore, Replayable

MAX_GRAPHS = 24

# Runs the blocks on [1, N, D] and returns the hidden states that are wanted, by index. Given the places of some
# tokens, the last state is theirs alone.
Blocks = Callable[[Tensor, Tokens, Tensor | None], dict[int, Tensor]]


class Prompt:
    """What the graph of one size reads and writes."""

    def __init__(self, tokens: FixedTokens, x: Tensor, places: int) -> None:
        self.tokens, self.graph = tokens, Replayable()
        self.x = x.new_empty(*tokens.shape, x.shape[-1])
        self.kept = torch.zeros(places, dtype=torch.int64, device=x.device) if places else None
        self.states: dict[int, Tensor] = {}
        self.nbytes = 0

    def run(self, blocks: Blocks, recorder: GraphRecorder) -> None:
        def work() -> None:
            self.states = blocks(self.x, self.tokens, self.kept)
            results = [self.x, *self.states.values(), *(t for pair in self.tokens.new_keys.values() for t in pair)]
            self.nbytes = sum(tensor.untyped_storage().nbytes() for tensor in results if tensor is not None)

        self.graph.run(work, recorder)


class PrefillGraphs(GraphStore):
    def run(
        self, stack: Any, x: Tensor, tokens: Tokens, kept: Tensor | None, blocks: Blocks, wanted: tuple
    ) -> dict[int, Tensor] | None:
        """What `blocks(x, tokens, kept)` gives, cache writes included; or None if this call should run as it is.

        `wanted` is whatever decides which blocks run and which states they return.
        """
        if tokens.router_logits is not None or torch.is_grad_enabled():
            return None
        if (size := graph_size(stack.config, x, tokens)) is None or (recorder := self.recorder_for(stack)) is None:
            return None
        sequences, is_cached = tokens.sequences, tokens.cache is not None
        assert sequences is not None
        places = 0 if kept is None else 1 << (len(kept) - 1).bit_length()
        key = (
            recorder,
            size,
            places,
            x.dtype,
            wanted,
            is_cached,
            sequences.has_padding,
            torch.is_inference_mode_enabled(),
        )
        with self.lock:
            if (prompt := self.entries.get(key)) is None:
                mixers = [block.mixer for block in stack.active_blocks]
                prompt = Prompt(FixedTokens(size, mixers, sequences.has_padding, is_cached), x, places)
            layout = prompt.tokens.describe(tokens, x.device)
            prompt.tokens.load(layout)
            prompt.x.copy_(layout.fill_up(x))
            if kept is not None and prompt.kept is not None:
                prompt.kept[: len(kept)] = kept
            prompt.run(blocks, recorder)
            shape, real = x.shape[:2] if kept is None else (len(kept), 1), int(sequences.counts.sum())
            states = {
                index: state.flatten(0, 1)[: shape[0] * shape[1]].unflatten(0, shape).clone()
                for index, state in prompt.states.items()
            }
            for layer, (k, v) in prompt.tokens.new_keys.items():
                tokens.cache_real(layer, k[:real], None if v is None else v[:real])
            self.keep(key, prompt, MAX_GRAPHS, recorder.memory_budget)
        return states
