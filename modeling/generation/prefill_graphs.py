"""Graphs for prompts that the GPU would finish sooner than Python can launch their kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...hub_kernels.rounding import power_of_two
from ..layers.fixed_tokens import FixedTokens, frame_for
from ..layers.rotary import Rotary
from ..layers.tokens import Tokens
from .capture import GraphRecorder, GraphStore, Replayable

MAX_GRAPHS = 24

# Runs the blocks on [1, N, D] and returns the hidden states that are wanted, by index. Given the places of some
# tokens, the last state is theirs alone.
Blocks = Callable[[Tensor, Tokens, Tensor | None], dict[int, Tensor]]


class Prompt:
    """What the graph of one size reads and writes."""

    def __init__(self, tokens: FixedTokens, rotary: Rotary, x: Tensor, places: int) -> None:
        self.tokens, self.rotary, self.graph = tokens, rotary, Replayable()
        self.x = x.new_empty(tokens.frame.size, x.shape[-1])
        self.kept = torch.zeros(places, dtype=torch.int64, device=x.device) if places else None
        self.states: dict[int, Tensor] = {}
        self.nbytes = 0

    def run(self, x: Tensor, tokens: Tokens, kept: Tensor | None, blocks: Blocks, recorder: GraphRecorder) -> None:
        layout = self.tokens.describe(tokens, x.device)
        self.tokens.load(layout)
        layout.fill_up(x, out=self.x)
        if kept is not None and self.kept is not None:
            self.kept[: len(kept)] = kept

        def work() -> None:
            self.tokens.turn(self.rotary, self.x.device)
            self.states = blocks(self.x[None], self.tokens, self.kept)
            results = [self.x, *self.states.values(), *(t for pair in self.tokens.for_cache.values() for t in pair)]
            self.nbytes = sum(tensor.untyped_storage().nbytes() for tensor in results if tensor is not None)

        self.graph.run(work, recorder)

    def copy_states(self, tokens: Tokens, kept: Tensor | None) -> dict[int, Tensor]:
        """In the caller's shape."""
        if kept is None and tokens.stand_ins is not None:
            return {index: tokens.scatter(state) for index, state in self.states.items()}
        shape = tokens.shape if kept is None else (len(kept), 1)
        count = shape[0] * shape[1]
        return {index: state.flatten(0, 1)[:count].unflatten(0, shape).clone() for index, state in self.states.items()}


class PrefillGraphs(GraphStore):
    def run(
        self, stack: Any, x: Tensor, tokens: Tokens, kept: Tensor | None, blocks: Blocks, wanted: tuple
    ) -> dict[int, Tensor] | None:
        """The states that `blocks` gives for `x` [B, T, D], with its cache writes; or None if it should just run.

        `wanted` is whatever decides which blocks run and which states they return.
        """
        if tokens.router_logits is not None or torch.is_grad_enabled():
            return None
        if (frame := frame_for(stack.config, x, tokens)) is None:
            return None
        if (recorder := self.recorder_for(stack, may_be_stale=True)) is None:
            return None
        places, is_cached = 0 if kept is None else power_of_two(len(kept)), tokens.cache is not None
        key = recorder, frame, x.device, places, wanted, is_cached, torch.is_inference_mode_enabled()
        with self.lock:
            prompt: Any = self.entries.get(key)
            # A replay touches only its own buffers, so it can start before the model is checked for changes.
            is_early = prompt is not None and prompt.graph.graph is not None
            if is_early:
                prompt.run(x, tokens, kept, blocks, recorder)
            if self.recorder_for(stack) is not recorder:
                return self.run(stack, x, tokens, kept, blocks, wanted)
            mixers = [block.mixer for block in stack.active_blocks]
            if not is_early:
                prompt = prompt or Prompt(FixedTokens(frame, mixers, is_cached), stack.rotary, x, places)
                prompt.run(x, tokens, kept, blocks, recorder)
            states = prompt.copy_states(tokens, kept)
            for layer in prompt.tokens.for_cache:
                mixers[layer].cache_replayed(tokens, prompt.tokens)
            self.keep(key, prompt, MAX_GRAPHS, recorder.memory_budget)
        return states
