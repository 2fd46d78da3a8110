"""The text stack: one forward for training, prefill and decoding."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils import can_return_tuple
from transformers.utils.deprecation import deprecate_kwarg

from ...configuration.base import DecoderConfig
from ..generation.capture import runs_other_code
from ..generation.prefill_graphs import PrefillGraphs
from ..placement.paged import PagedTokens, is_paged
from ..training.balancing import warn_of_heavy_balancing
from ..training.block_graphs import BlockGraphs
from ..training.idle import with_idle_gradients
from .block import Block
from .cache import RingLayer, ledger_of, take_over
from .ledger import Ledger
from .norm import RMSNorm
from .pretrained import FleetPreTrainedModel
from .rotary import Rotary
from .tokens import Tokens, packed_starts, real_tokens, repeated_padding

accepts_old_cache_name = deprecate_kwarg("past_key_values", "6.0.0", new_name="cache")


def selected_states(request: bool | Sequence[int] | None, layers: int) -> set[int]:
    """Which hidden states to return: 0 is the embeddings, and n the stream after n layers."""
    if not isinstance(request, list | tuple):
        return set(range(layers + 1)) if request else set()
    if not all(isinstance(index, int) and -layers - 1 <= index <= layers for index in request):
        raise ValueError(f"`output_hidden_states` is {request}, but its indices must be from 0 to {layers}.")
    return {index % (layers + 1) for index in request}


@torch.compiler.disable
def checked_ids(ids: Tensor, vocabulary: int) -> np.ndarray | None:
    """The ids on the host. On a GPU a bad one would abort a kernel, and with it the process's CUDA context."""
    if not isinstance(ids, Tensor):
        raise TypeError(f"`input_ids` must be a tensor, not a {type(ids).__name__}; unpack a tokenizer's with **.")
    if ids.ndim != 2 or ids.numel() == 0:
        raise ValueError(f"`input_ids` must be [batch, tokens] and not empty, but has the shape {tuple(ids.shape)}.")
    if ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"`input_ids` must hold integers, not {ids.dtype}.")
    if ids.is_meta:
        return None
    on_host = ids.cpu().numpy()
    for extreme in (on_host.min(), on_host.max()):
        if not 0 <= extreme < vocabulary:
            raise ValueError(f"`input_ids` holds {extreme}, but the vocabulary has the ids 0 to {vocabulary - 1}.")
    return on_host


def cache_layer(block: Any, index: int, ledger: Ledger) -> RingLayer:
    if isinstance(block, nn.Identity):  # In a pipeline, a block of another process.
        return RingLayer(ledger)
    if block.mixer.layer_idx != index:
        raise ValueError(
            f"Layer {index} has `layer_idx` {block.mixer.layer_idx}, so it would use another layer's cache. "
            "Renumber the layers after moving them, or pass `use_cache=False`."
        )
    return block.mixer.cache_layer(ledger)


class Decoder(FleetPreTrainedModel):
    """Embeddings, blocks and a final norm. A family's base model builds the parts and calls `assemble`."""

    embedding_scale = 1.0

    def assemble(
        self,
        config: DecoderConfig,
        blocks: Iterable[Block],
        norm: RMSNorm | None,
        rotary: Rotary | None = None,
    ) -> None:
        """Blocks past `num_hidden_layers` are draft layers, which `forward` leaves out."""
        has_padding_id = config.pad_token_id is not None and 0 <= config.pad_token_id < config.vocab_size
        padding_id = config.pad_token_id if has_padding_id else None
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, padding_id)
        self.layers = nn.ModuleList(blocks)
        self.norm = norm
        self.rotary = rotary or Rotary(config)
        self.prefill_graphs, self.block_graphs = PrefillGraphs(), BlockGraphs()
        self.gradient_checkpointing = False
        self.post_init()

    @property
    def depth(self) -> int:
        """The blocks that `forward` runs. As in stock models, it follows later edits to the config and the layers."""
        return min(self.config.num_hidden_layers, len(self.layers))

    @property
    def active_blocks(self) -> list[Any]:
        return list(self.layers)[: self.depth]

    def _checked_ids(self, input_ids: Tensor) -> np.ndarray | None:
        return checked_ids(input_ids, getattr(self.embed_tokens, "num_embeddings", None) or self.config.vocab_size)

    def embed(self, input_ids: Tensor, is_trusted: bool = False) -> Tensor:
        if not is_trusted:
            self._checked_ids(input_ids)
        embeddings = self.embed_tokens(input_ids)
        return embeddings if self.embedding_scale == 1 else embeddings * self.embedding_scale

    def block_arguments(self, index: int) -> dict[str, Any]:
        """What block `index` needs besides its input."""
        return {}

    def prepare_cache(self, cache: Cache | None = None, blocks: Sequence[Any] | None = None) -> Cache:
        """Returns `cache`, or a new one, with a layer for each of `blocks` (by default the model's own)."""
        if not getattr(self.config, "is_causal", True):
            raise ValueError("With `is_causal=False` every token sees later ones, so there is no cache or generation.")
        cache = DynamicCache() if cache is None else cache
        blocks = blocks or self.active_blocks
        take_over(cache, lambda ledger: [cache_layer(block, index, ledger) for index, block in enumerate(blocks)])
        return cache

    @accepts_old_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | Sequence[int] | None = None,
        output_router_logits: bool | None = None,
        feeds_head: bool = False,
        last_token_only: bool = False,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """Transformers' usual arguments, with these differences.

        `output_hidden_states` may list indices; the other entries are then None. Unless `feeds_head`, the
        forward then stops after the last layer needed, and `last_hidden_state` is that layer's output.
        With `last_token_only` only the last column of `last_hidden_state` has a meaning, and it may have no others.
        """
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`.")
        if cache is not None and is_paged(cache):
            assert input_ids is not None and position_ids is not None
            embeddings = self.embed(input_ids)
            paged = PagedTokens(embeddings, cache, config._attn_implementation, position_ids, kwargs)
            return self._run_blocks(embeddings, paged, self.depth, set())
        ledger = None if cache is None else ledger_of(self.prepare_cache(cache))
        ids = None if input_ids is None or (ledger and ledger.is_managed) else self._checked_ids(input_ids)
        x = inputs_embeds if input_ids is None else self.embed(input_ids, is_trusted=True)
        assert x is not None
        if x.ndim != 3 or x.numel() == 0 or x.shape[-1] != config.hidden_size:
            raise ValueError(f"`inputs_embeds` must be [batch, tokens, {config.hidden_size}], not {tuple(x.shape)}.")

        request = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        selected = selected_states(request, self.depth)
        depth = max(selected) if selected and not feeds_head else self.depth
        shape = (x.shape[0], x.shape[1])
        real = real_tokens(attention_mask, shape, ledger)
        starts = packed_starts(shape, real, position_ids, kwargs)
        is_causal = getattr(config, "is_causal", True)
        if kwargs.get("is_causal") not in (None, is_causal):
            raise ValueError(f"`is_causal` is {is_causal} in this model's config, and a call cannot change it.")
        can_cache = is_causal and starts is None and depth == self.depth and self.norm is not None
        is_checkpointed = self.training and self.gradient_checkpointing and torch.is_grad_enabled()
        if cache is not None and (is_checkpointed or not can_cache):
            raise ValueError("A `cache` cannot be used with packed sequences, an early exit or checkpointing.")
        if use_cache is None:
            use_cache = config.use_cache and not self.training
        if cache is None and use_cache and can_cache and not is_checkpointed:
            cache = self.prepare_cache()

        tokens = Tokens(shape, cache, config._attn_implementation)
        tokens.real = real
        if config.output_attentions if output_attentions is None else output_attentions:
            tokens.attentions = []
        if getattr(config, "output_router_logits", False) if output_router_logits is None else output_router_logits:
            tokens.router_logits = []
        shared_padding = None
        if real is not None and tokens.attentions is None and not self.training:
            if last_token_only and not selected and real[:, -1].all():
                shared_padding = ~real
            elif ids is not None and is_causal and not (ledger and ledger.seen):
                shared_padding = repeated_padding(real, ids)
        tokens.lay_out(x.device, starts, position_ids, shared_padding, config.max_position_embeddings)
        kept = None
        if last_token_only and shape[1] > 1 and not (selected or tokens.router_logits is not None or self.training):
            kept = (
                tokens.last_places(x.device) if not torch.compiler.is_compiling() and self._ends_unobserved() else None
            )
        outputs = self._run_blocks(x, tokens, depth, selected, kept)
        if self.training and torch.is_grad_enabled():
            usage = input_ids is not None, kwargs.get("trains_draft_head", False)
            outputs.last_hidden_state = with_idle_gradients(outputs.last_hidden_state, self, *usage)
            if outputs.router_logits:
                warn_of_heavy_balancing(config.router_aux_loss_coef)
        return outputs

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.prefill_graphs.clear()  # `.to()` and its kin: the graphs would be stale.
        self.block_graphs.clear()
        return super()._apply(*args, **kwargs)

    def train(self, mode: bool = True) -> Self:
        if not mode:
            self.block_graphs.clear()  # Evaluation may need their memory.
        return super().train(mode)

    def _ends_unobserved(self) -> bool:
        """Whether nothing but the head reads what the last block's MLP gives."""
        last = self.layers[self.depth - 1]
        if self.norm is None or not isinstance(last, Block):
            return False
        return not (runs_other_code(self) or runs_other_code(self.norm) or any(map(runs_other_code, last.modules())))

    def _run_blocks(
        self, x: Tensor, tokens: Tokens, depth: int, selected: set[int], kept: Tensor | None = None
    ) -> MoeModelOutputWithPast:
        """Given the places of the `kept` tokens, one in each row, the last hidden state is theirs alone."""
        router_logits = []

        def blocks(x: Tensor, tokens: Tokens, kept: Tensor | None, call: Any = None) -> dict[int, Tensor]:
            found = {}
            for index, block in zip(range(depth), self.layers, strict=False):
                if index in selected:
                    found[index] = x
                extra = self.block_arguments(index) | (
                    {"kept": kept} if kept is not None and index + 1 == depth else {}
                )
                x = block(x, tokens, **extra) if call is None else call(index, x)
                if isinstance(x, tuple):
                    x, logits = x
                    router_logits.append(
                        logits if tokens.stand_ins is None else tokens.scatter(logits[None]).flatten(0, 1)
                    )
            return found | {depth: self.norm(x) if depth == self.depth and self.norm is not None else x}

        # Gradients would flow past an earlier state that was cut out of the filled-up tokens.
        if graphed := selected <= {depth} and self.block_graphs.prepare(self, x, tokens):
            found = blocks(graphed[0], tokens, None, graphed[1])
            found = {index: state[0, : x.shape[:2].numel()].view(x.shape) for index, state in found.items()}
        elif replayed := self.prefill_graphs.run(self, x, tokens, kept, blocks, (depth, *sorted(selected))):
            found = replayed
        else:
            tokens.turn(self.rotary, x.device)
            found = blocks(tokens.gather(x), tokens, kept)
            if kept is None:
                found = {index: tokens.scatter(state) for index, state in found.items()}
        x = found[depth]
        is_readable = not x.is_meta and not (tokens.ledger and tokens.ledger.is_managed)
        if x.dtype == torch.float16 and is_readable and not x.isfinite().all():
            raise FloatingPointError("The activations overflowed float16. Load the model in bfloat16 or float32.")
        tokens.finish()
        states = [found[index] if index in selected else None for index in range(self.depth + 1)]
        return MoeModelOutputWithPast(
            last_hidden_state=x,
            cache=tokens.cache,
            hidden_states=tuple(states) if selected else None,
            attentions=None if tokens.attentions is None else tuple(tokens.attentions),
            router_logits=tuple(router_logits) or None,
        )
