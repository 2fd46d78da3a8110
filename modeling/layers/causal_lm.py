"""The language head on top of a text stack."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.utils import can_return_tuple

from ...hub_kernels.loss.op import head_loss
from ..generation.report import kernel_report
from ..generation.session import SessionPool
from ..placement.paged import CheckedManager, batching_config, room_after
from ..training.outputs import PendingLogits, TrainingOutput
from ..training.targets import Layout, Targets, loss_divisor, next_token_table
from ..training.trainable import Trainable
from ..transformers_hooks import FleetGenerationMixin
from .decoder import accepts_old_cache_name
from .fp8 import Fp8Linear
from .linear import Fused, apply_output, weights_of
from .plain import check_unpackable, is_intercepted


class CausalName(str):
    """`Trainer` shifts labels for label smoothing only if the model's name equals a stock causal model's."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other == "LlamaForCausalLM" or super().__eq__(other)


class CausalLM(FleetGenerationMixin, Trainable):
    peft_task = "CAUSAL_LM"
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.loss_type = "ForCausalLM"  # Transformers would guess it from a subclass's name.
        self.model = self.base_class(config)
        self.add_heads(config.get_text_config())
        self.sessions = SessionPool()
        self.post_init()

    def _get_name(self) -> str:
        return CausalName(type(self).__name__)

    def add_heads(self, config: Any) -> None:
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    @property
    def logit_factor(self) -> float:
        return 1 / getattr(self.config, "logits_scaling", 1.0)

    def head(self, hidden: Tensor) -> Tensor:
        return apply_output(hidden, self.lm_head, Fused(scale=self.logit_factor))

    def train(self, mode: bool = True) -> Self:
        """Unpacks an FP8 head, which stays frozen: TRL's trainers would multiply by its numbers without the scales."""
        head: nn.Module = self.lm_head
        if mode and isinstance(head, Fp8Linear):
            check_unpackable([head])
            head.unpack_fp8(self.dtype)
            head.weight.requires_grad_(False)
        return super().train(mode)

    def kernel_report(self) -> dict[str, str]:
        """Which backend each op uses and whether decoding is captured, with the reason wherever not."""
        return kernel_report(self)

    def init_continuous_batching(
        self, generation_config: Any = None, continuous_batching_config: Any = None, **kwargs: Any
    ) -> Any:
        settings = batching_config(self, continuous_batching_config)
        manager = super().init_continuous_batching(generation_config, settings, **kwargs)
        manager.__class__ = CheckedManager
        return manager

    def generate_batch(self, inputs: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        for prompt in inputs:  # Transformers would only log the manager's refusal, and return nothing.
            room_after(prompt, self.text_stack.config)
        return super().generate_batch(inputs, *args, **kwargs)

    @property
    def draft_loss_weight(self) -> float:
        return 0.0

    def summed_draft_loss(self, hidden: Tensor, targets: Targets, layout: Layout, inputs: dict[str, Any]) -> Tensor:
        raise NotImplementedError

    def _head_matrix(self, hidden: Tensor) -> Tensor | None:
        """The head's weight, if multiplying by it is all that the head does."""
        weights = weights_of([self.lm_head], hidden)
        return weights[0].data if weights and weights[0].scales is None and weights[0].bias is None else None

    def summed_loss(self, hidden: Tensor, targets: Targets, logits: Tensor | None = None) -> Tensor:
        """The cross-entropy summed over the targets: from `logits` if they exist anyway, else in chunks."""
        if logits is None and (matrix := self._head_matrix(hidden)) is not None:
            scored = hidden.flatten(0, 1).index_select(0, targets.places.to(hidden.device))
            return head_loss(scored, matrix, targets.ids.to(hidden.device), self.logit_factor)
        logits = (self.head(hidden) if logits is None else logits).flatten(0, 1)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(logits, targets.table.flatten().to(logits.device), reduction="sum")

    @torch.compiler.disable
    def _read_labels(self, labels: Tensor | None, inputs: dict[str, Any]) -> tuple[Targets, Layout] | None:
        given = inputs["inputs_embeds"] if inputs["input_ids"] is None else inputs["input_ids"]
        # The text stack explains an input that is missing or has the wrong shape.
        if (labels is None and inputs.get("shift_labels") is None) or given is None or given.ndim < 2:
            return None
        if self.lm_head is None:
            raise ValueError("A model loaded with `encoder_layers` has no head, so it cannot take `labels`.")
        layout = Layout.of(tuple(given.shape[:2]), inputs["attention_mask"], inputs["position_ids"], inputs)
        vocabulary = getattr(self.lm_head, "out_features", self.text_stack.config.vocab_size)
        return Targets.from_table(next_token_table(labels, layout, vocabulary, inputs), given.device), layout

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
        """In training with `labels`, the loss is taken in chunks, and `logits` are computed when they are read."""
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        inputs |= {"inputs_embeds": inputs_embeds, **kwargs}
        scored = self._read_labels(labels, inputs)
        is_training = scored is not None and self.training and torch.is_grad_enabled()
        trains_draft_head = is_training and self.draft_loss_weight > 0
        keeps_all, keeps_last = (isinstance(logits_to_keep, int) and logits_to_keep == count for count in (0, 1))
        outputs = self.model(
            **inputs,
            cache=cache,
            use_cache=use_cache,
            output_hidden_states=output_hidden_states,
            feeds_head=self.lm_head is not None,
            last_token_only=keeps_last and scored is None and not is_intercepted(self.model),
            trains_draft_head=trains_draft_head,
            return_dict=True,
        )
        hidden = outputs.last_hidden_state
        kept = hidden[:, logits_to_keep if torch.is_tensor(logits_to_keep) else slice(-logits_to_keep, None)]
        has_own_loss = scored is not None and self.loss_function is not ForCausalLMLoss
        matrix = self._head_matrix(hidden) if is_training and not has_own_loss else None
        logits = None if self.lm_head is None or matrix is not None else self.head(kept)
        results: dict[str, Any] = {name: outputs.get(name) for name in ("cache", "hidden_states", "attentions")}
        results["logits"] = logits if matrix is None else PendingLogits.of(kept, matrix, self.logit_factor)
        results["router_logits"] = outputs.router_logits
        # Decoding has no use for a balancing loss, even if the config asks for router logits.
        if outputs.router_logits and (scored is not None or cache is None):
            results["aux_loss"] = self.balancing_loss(outputs.router_logits, attention_mask).to(hidden.device)
        if scored is None:
            return MoeCausalLMOutputWithPast(**results)

        targets, layout = scored
        count = len(targets.ids)
        divisor = loss_divisor(count, kwargs.get("num_items_in_batch"), hidden.device)
        if has_own_loss and logits is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        else:
            loss = self.summed_loss(hidden, targets, logits if keeps_all else None) / divisor
        if "aux_loss" in results:
            # Each batch adds its share of the update's labels, so that accumulation counts the loss once.
            loss = loss + self.text_stack.config.router_aux_loss_coef * count / divisor * results["aux_loss"]
        if trains_draft_head:
            results["draft_loss"] = self.summed_draft_loss(hidden, targets, layout, inputs).to(loss.device) / divisor
            loss = loss + self.draft_loss_weight * results["draft_loss"]
        return (TrainingOutput if is_training else MoeCausalLMOutputWithPast)(loss=loss, **results)
