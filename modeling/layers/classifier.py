"""A sequence-classification head on top of a text stack."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutputWithPast
from transformers.utils import can_return_tuple

from .pretrained import FleetPreTrainedModel


class SequenceClassifier(FleetPreTrainedModel):
    """Scores each row by its last real token. A family's subclass names its `base_class`."""

    base_class: type[FleetPreTrainedModel]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = self.base_class(config)
        self.score = nn.Linear(config.get_text_config().hidden_size, config.num_labels, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = False,
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast:
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            feeds_head=True,
            return_dict=True,
            **kwargs,
        )
        hidden = outputs.last_hidden_state
        rows, columns = (torch.arange(size, device=hidden.device) for size in hidden.shape[:2])
        padding_id = self.config.get_text_config().pad_token_id
        if attention_mask is not None:
            columns = columns * (attention_mask[:, -len(columns) :] != 0).to(columns.device)
        elif input_ids is not None and padding_id is not None:
            columns = columns * (input_ids != padding_id).to(columns.device)
        logits = self.score(hidden[rows, columns.argmax(-1)])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )
