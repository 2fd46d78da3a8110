"""A sequence-classification head on top of a text stack."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutputWithPast
from transformers.utils import can_return_tuple

from ..training.targets import IGNORED, check_labels, loss_divisor
from ..training.trainable import Trainable


class SequenceClassifier(Trainable):
    """Scores each row by its last real token."""

    peft_task = "SEQ_CLS"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.loss_type = "ForSequenceClassification"  # Transformers would guess it from a subclass's name.
        self.num_labels = config.num_labels
        self.model = self.base_class(config)
        self.score = nn.Linear(config.get_text_config().hidden_size, config.num_labels, bias=False)
        self.post_init()

    def _mean_loss(self, logits: Tensor, labels: Tensor, count: int) -> Tensor:
        if len(labels) != len(logits):
            raise ValueError(f"`labels` has {len(labels)} rows, but the input has {len(logits)}.")
        problem = self.config.problem_type
        has_classes = self.num_labels > 1 and not labels.is_floating_point()
        if problem == "single_label_classification" or (problem is None and has_classes):
            check_labels(labels, self.num_labels, IGNORED, "the classifier")
            labels = labels.long()
        else:
            labels = labels.float()
        if count == 0:
            return logits.sum() * 0
        return self.loss_function(logits=logits, labels=labels, pooled_logits=logits, config=self.config)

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
            count = int((labels != IGNORED).sum())
            loss = self._mean_loss(logits.float(), labels, count)
            if outputs.router_logits:
                balance = self.balancing_loss(outputs.router_logits, attention_mask).to(loss.device)
                loss = loss + self.text_stack.config.router_aux_loss_coef * balance
            # This batch's share of an update that is accumulated over several.
            loss = loss * count / loss_divisor(count, kwargs.get("num_items_in_batch"), loss.device)
        return SequenceClassifierOutputWithPast(
            loss=loss,
            logits=logits,
            cache=outputs.cache,
            hidden_states=outputs.hidden_states,
            attentions=outputs.attentions,
        )
