"""What the models with a draft head share. The head predicts token t + 2 from hidden state t and token t + 1."""

from typing import Any

from torch import Tensor
from transformers import Cache

from ..training.targets import Layout, Targets, draft_table
from .cache import ledger_of
from .causal_lm import CausalLM
from .tokens import Tokens, packed_starts, real_tokens


class DraftingLM(CausalLM):
    @property
    def draft_block(self) -> Any:
        """The draft head's block, or None if the config has none."""
        raise NotImplementedError

    def run_draft_head(self, hidden: Tensor, next_embeddings: Tensor, tokens: Tokens) -> Tensor:
        raise NotImplementedError

    def new_draft_cache(self) -> Cache:
        return self.text_stack.prepare_cache(blocks=[self.draft_block])

    def draft(
        self,
        hidden: Tensor,
        next_embeddings: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        packing: dict[str, Any] | None = None,
    ) -> Tensor:
        """The draft head's output [B, T, D], ready for `head` and for the next draft.

        Row t takes the normalised hidden state and the position of token t, and the embedding of token t + 1.
        """
        if self.draft_block is None:
            raise ValueError("This model's config has no draft head.")
        stack, shape = self.text_stack, (hidden.shape[0], hidden.shape[1])
        tokens = Tokens(shape, cache, stack.config._attn_implementation)
        tokens.real = real_tokens(attention_mask, shape, None if cache is None else ledger_of(cache))
        starts = packed_starts(shape, tokens.real, position_ids, packing or {})
        tokens.lay_out(hidden.device, starts, position_ids, None, stack.config.max_position_embeddings)
        tokens.turn(stack.rotary, hidden.device)
        out = self.run_draft_head(hidden, next_embeddings.to(hidden.device), tokens)
        tokens.finish()
        return out

    @property
    def draft_loss_weight(self) -> float:
        weight = getattr(self.config, "mtp_loss_coef", None) or getattr(self.text_stack.config, "mtp_loss_coef", 0.0)
        if weight and self.draft_block is None:
            raise ValueError(f"`mtp_loss_coef` is {weight}, but this model's config has no draft head.")
        return weight

    def summed_draft_loss(self, hidden: Tensor, targets: Targets, layout: Layout, inputs: dict[str, Any]) -> Tensor:
        ids, mask, positions = inputs["input_ids"], inputs["attention_mask"], inputs["position_ids"]
        embeddings = inputs["inputs_embeds"] if ids is None else self.text_stack.embed(ids, is_trusted=True)
        if positions is None and hasattr(self.model, "prompt_positions"):
            positions = self.model.prompt_positions(**inputs)
        # A sample's last position gets an embedding that is not its successor's, but nothing scored can see it.
        drafted = self.draft(hidden, embeddings.roll(-1, dims=1), mask, positions, packing=inputs)
        return self.summed_loss(drafted, Targets.from_table(draft_table(targets.table, layout), hidden.device))

    def draft_logits(self, input_ids: Tensor) -> Tensor:
        """[B, T - 1, V] for unpadded text: row t predicts token t + 2."""
        hidden = self.model(input_ids=input_ids, use_cache=False, return_dict=True).last_hidden_state
        return self.head(self.draft(hidden[:, :-1], self.text_stack.embed(input_ids[:, 1:])))
