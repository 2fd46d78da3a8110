"""The language head on top of a text stack."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.utils import can_return_tuple

from ..generation.report import kernel_report
from ..generation.session import SessionPool
from ..transformers_hooks import FleetGenerationMixin
from .decoder import Decoder, accepts_old_cache_name
from .linear import Fused, apply_output
from .pretrained import FleetPreTrainedModel


class CausalLM(FleetGenerationMixin, FleetPreTrainedModel):
    """A family's subclass names its `base_class`."""

    base_class: type[FleetPreTrainedModel]
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = self.base_class(config)
        self.add_heads(config.get_text_config())
        self.sessions = SessionPool()
        self.post_init()

    def add_heads(self, config: Any) -> None:
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    @property
    def text_stack(self) -> Decoder:
        return getattr(self.model, "language_model", self.model)

    def head(self, hidden: Tensor) -> Tensor:
        return apply_output(hidden, self.lm_head, Fused(scale=1 / getattr(self.config, "logits_scaling", 1.0)))

    def kernel_report(self) -> dict[str, str]:
        """Which backend each op uses and whether decoding is captured, with the reason wherever not."""
        return kernel_report(self)

    @accepts_old_cache_name
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | Sequence[int] | None = None,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            feeds_head=self.lm_head is not None,
            last_token_only=isinstance(logits_to_keep, int) and logits_to_keep == 1,
            return_dict=True,
            **kwargs,
        )
        logits = loss = None
        if self.lm_head is not None:
            kept = logits_to_keep if torch.is_tensor(logits_to_keep) else slice(-logits_to_keep, None)
            logits = self.head(outputs.last_hidden_state[:, kept])
        if labels is not None and logits is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        return MoeCausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
            router_logits=outputs.router_logits,
        )
