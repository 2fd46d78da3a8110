"""Mobius as published: the text stack behind Transformers' Qwen3.5 vision tower, with a draft head."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPooling, MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeVisionModel

from ...configuration.mobius import InternS2MobiusConfig, InternS2MobiusTextConfig
from ..layers.cache import ledger_of
from ..layers.classifier import SequenceClassifier
from ..layers.decoder import accepts_old_cache_name
from ..layers.drafting import DraftingLM
from ..layers.multimodal import MultimodalModel
from ..layers.pretrained import FleetPreTrainedModel
from ..layers.tokens import Tokens
from .positions import multimodal_positions
from .text import InternS2MobiusTextModel, MobiusDraftHead


class InternS2MobiusPreTrainedModel(FleetPreTrainedModel):
    config_class = InternS2MobiusConfig
    input_modalities = ("image", "video", "text")
    stored_expert_names = ("gate_proj", "up_proj", "down_proj")  # the draft head's; the banks are stored stacked
    _no_split_modules = ["MobiusDraftHead"]


class InternS2MobiusModel(InternS2MobiusPreTrainedModel, MultimodalModel):
    def __init__(self, config: InternS2MobiusConfig) -> None:
        super().__init__(config)
        self.visual = Qwen3_5MoeVisionModel(config.vision_config)
        self.language_model = InternS2MobiusTextModel(config.text_config)
        self.post_init()

    def get_image_features(
        self, pixel_values: Tensor, image_grid_thw: Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        if image_grid_thw is None or int(image_grid_thw.prod(-1).sum()) != len(pixel_values):
            raise ValueError(
                "Pixels need their `image_grid_thw` or `video_grid_thw`, with one patch per row of pixels."
            )
        tower = self.visual(pixel_values.to(self.visual.dtype), grid_thw=image_grid_thw, return_dict=True)
        counts = image_grid_thw.prod(-1) // self.config.vision_config.spatial_merge_size**2
        return BaseModelOutputWithPooling(tower.last_hidden_state, tower.pooler_output.split(counts.tolist()))

    def get_video_features(
        self, pixel_values_videos: Tensor, video_grid_thw: Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        return self.get_image_features(pixel_values_videos, video_grid_thw)

    def prompt_positions(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None = None,
        attention_mask: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> Tensor | None:
        """The (time, height, width) positions [3, B, T] of tokens that follow `cache`, or None for plain text."""
        if image_grid_thw is None and video_grid_thw is None:
            return None
        grids = {self.config.image_token_id: image_grid_thw, self.config.video_token_id: video_grid_thw}
        if input_ids is None:
            marks = [token_id * self.placeholders(inputs_embeds, None, token_id) for token_id in grids]
            input_ids = torch.stack(marks).sum(0)
        real = None if attention_mask is None else attention_mask[:, -input_ids.shape[1] :]
        if real is not None and real.shape != input_ids.shape:
            raise ValueError(f"`attention_mask` is {tuple(real.shape)}, but the input is {tuple(input_ids.shape)}.")
        positions = multimodal_positions(input_ids, real, grids, self.config.vision_config.spatial_merge_size)
        ledger = None if cache is None else ledger_of(cache)
        if ledger is None or ledger.counters is None or not ledger.seen:
            return positions
        return positions + ledger.counters[1, :, None].to(positions.device)

    @accepts_old_cache_name
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        encoded = dict(mm_encoder_outputs or {})
        if pixel_values is not None:
            encoded["image"] = self.get_image_features(pixel_values, image_grid_thw)
        if pixel_values_videos is not None:
            encoded["video"] = self.get_video_features(pixel_values_videos, video_grid_thw)
        if position_ids is None and any(output is not None for output in encoded.values()):
            grids = image_grid_thw, video_grid_thw
            position_ids = self.prompt_positions(input_ids, inputs_embeds, attention_mask, *grids, cache)
            if position_ids is None:
                raise ValueError("`mm_encoder_outputs` need their `image_grid_thw` or `video_grid_thw` for positions.")
        kwargs.update(attention_mask=attention_mask, position_ids=position_ids, cache=cache)
        return self.run_text_stack(input_ids, inputs_embeds, encoded, **kwargs)


class InternS2MobiusForConditionalGeneration(InternS2MobiusPreTrainedModel, DraftingLM):
    base_class = InternS2MobiusModel
    _tied_weights_keys = {"lm_head.weight": "model.language_model.embed_tokens.weight"}

    def add_heads(self, config: InternS2MobiusTextConfig) -> None:
        super().add_heads(config)
        self.mtp = MobiusDraftHead(config) if config.mtp_num_hidden_layers else None

    @property
    def draft_block(self) -> Any:
        return None if self.mtp is None else self.mtp.layers[0]

    def run_draft_head(self, hidden: Tensor, next_embeddings: Tensor, tokens: Tokens) -> Tensor:
        assert self.mtp is not None
        return self.mtp(hidden, next_embeddings, tokens)

    @accepts_old_cache_name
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
        pixel_values: Tensor | None = None,
        pixel_values_videos: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        video_grid_thw: Tensor | None = None,
        mm_token_type_ids: Tensor | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        """`mm_token_type_ids` is accepted because processors send it; the ids already say the same."""
        kwargs.update(pixel_values=pixel_values, image_grid_thw=image_grid_thw, mm_encoder_outputs=mm_encoder_outputs)
        kwargs.update(pixel_values_videos=pixel_values_videos, video_grid_thw=video_grid_thw)
        return super().forward(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, labels, use_cache, logits_to_keep, **kwargs
        )


# One class serves both tasks, so that a model loaded for text still saves the whole published layout.
InternS2MobiusForCausalLM = InternS2MobiusForConditionalGeneration


class InternS2MobiusForSequenceClassification(InternS2MobiusPreTrainedModel, SequenceClassifier):
    base_class = InternS2MobiusModel
