"""Attention over the paged cache of Transformers' continuous batching (`generate_batch`)."""

import copy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, ContinuousBatchingConfig, ContinuousBatchingManager

from ..layers.sequences import Sequences
from ..layers.tokens import Tokens, check_length


def is_paged(cache: Any) -> bool:
    """Whether this is continuous batching's cache, or the stand-in with which it measures the layers."""
    return not isinstance(cache, Cache) and "continuous_batching" in type(cache).__module__


class PagedSequences(Sequences):
    def visible_past(self, window: int | None) -> np.ndarray:
        return self.past  # The pages give all the keys that they hold, also those before a window.


class PagedTokens(Tokens):
    """One row that holds the new tokens of many requests."""

    def __init__(self, x: Tensor, pages: Any, backend: str, positions: Tensor, arguments: dict[str, Any]) -> None:
        super().__init__((1, x.shape[1]), None, backend)
        self.pages, self.arguments = pages, arguments
        starts = np.zeros(self.shape, dtype=bool)
        bounds = arguments.get("cu_seq_lens_q")
        starts[0, 0 if bounds is None else bounds[:-1].cpu().numpy()] = True
        self.given_positions = positions.to(x.device).view(1, 1, -1)
        self._starts = starts
        self._by_key_bounds: dict[Tensor, Sequences] = {}  # one entry for each kind of layer
        self.sequences = self._sequences_with(None)

    def _sequences_with(self, key_bounds: Tensor | None) -> Sequences:
        sequences = PagedSequences(np.ones(self.shape, dtype=bool), self._starts, None, None)
        if key_bounds is not None:
            sequences.past = np.diff(key_bounds.cpu().numpy()) - sequences.counts
        return sequences

    def with_cached(self, layer: int, k: Tensor, v: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Stores k and v [N, G, size], and returns each request's cached and new ones."""
        # Pages have keys and values of one size, or a latent in two parts.
        pair = k.tensor_split(2, dim=-1) if v is None else (k, F.pad(v, (0, k.shape[-1] - v.shape[-1])))
        arguments = dict(self.arguments)  # `update` narrows these down to the layer's kind.
        stored = self.pages.update(*(part.transpose(0, 1)[None] for part in pair), layer, kwargs=arguments)
        if (bounds := arguments.get("cu_seq_lens_k")) is not None:
            if bounds not in self._by_key_bounds:
                self._by_key_bounds[bounds] = self._sequences_with(bounds)
            self.sequences = self._by_key_bounds[bounds]
        keys, values = (part[0].transpose(0, 1) for part in stored)
        return (torch.cat([keys, values], dim=-1), None) if v is None else (keys, values[..., : v.shape[-1]])


def batching_config(model: Any, requested: ContinuousBatchingConfig | None) -> ContinuousBatchingConfig:
    """The settings under which `model` can be batched continuously. Raises with the reason if there are none."""
    if model.lm_head is None or not getattr(model.text_stack.config, "is_causal", True):
        raise ValueError("This model was loaded as an encoder and cannot generate.")
    if getattr(getattr(model.config, "distributed_config", None), "pp_size", 1) > 1:
        raise ValueError("Continuous batching needs a cache for every layer, which a pipeline stage lacks.")
    if model.device.type == "meta" or len({weight.device for weight in model.parameters()}) > 1:
        raise ValueError("Continuous batching keeps its cache on one device, but this model is split or offloaded.")
    config = model.text_stack.config
    kinds = getattr(config, "layer_types", None)
    for index, block in enumerate(model.text_stack.layers[: model.text_stack.depth]):
        if not hasattr(block.mixer, "sliding_window"):
            raise ValueError(
                "Continuous batching keeps only keys and values, not the recurrent state of this model's "
                "`linear_attention` layers. Use `generate` with a padded batch."
            )
        kept = getattr(config, "sliding_window", None) if not kinds or kinds[index] == "sliding_attention" else None
        if kept is not None and kept < (block.mixer.sliding_window or config.max_position_embeddings):
            raise ValueError(f"Continuous batching would keep `sliding_window`={kept} keys; layer {index} needs more.")
    settings = copy.copy(requested) if requested else ContinuousBatchingConfig()
    if any(settings.cuda_graph_booleans):
        raise ValueError("`use_cuda_graph` cannot work: the layers read each batch's layout on the host.")
    settings.use_cuda_graph = False
    settings.max_blocks_per_request = 0  # Block tables are for flash attention's own paged kernel.
    return settings


def room_after(prompt: list[int], config: Any) -> int:
    """The most tokens that may follow the prompt. Raises if it cannot be run."""
    limit = config.max_position_embeddings
    check_length(len(prompt), limit)
    if len(prompt) == 0 or min(prompt) < 0 or max(prompt) >= config.vocab_size:
        raise ValueError(f"A prompt must hold at least one id, and only ids from 0 to {config.vocab_size - 1}.")
    return max(limit - len(prompt), 1)


class CheckedManager(ContinuousBatchingManager):
    """Refuses a bad prompt before it can fail the requests beside it, and ends each request at the context limit."""

    def add_request(
        self,
        input_ids: list[int],
        request_id: str | None = None,
        max_new_tokens: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> str | None:
        room = room_after(input_ids, self.model.config.get_text_config())
        wanted = self.generation_config.max_new_tokens if max_new_tokens is None else max_new_tokens
        return super().add_request(
            input_ids, request_id, room if wanted is None else min(wanted, room), *args, **kwargs
        )
