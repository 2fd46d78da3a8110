"""Mistral Small 3: a plain decoder, with Transformers' Pixtral tower and projector in front of it.

h += Attention(Norm(h));  h += MLP(Norm(h))
"""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PixtralVisionModel
from transformers.modeling_outputs import BaseModelOutputWithPooling, MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector

from ..configuration.mistral3 import Mistral3Config, Mistral3TextConfig
from .layers.attention import GroupedQueryAttention
from .layers.block import Block
from .layers.causal_lm import CausalLM
from .layers.classifier import SequenceClassifier
from .layers.decoder import Decoder, accepts_old_cache_name
from .layers.mlp import GatedMLP
from .layers.multimodal import MultimodalModel
from .layers.norm import RMSNorm
from .layers.pretrained import FleetPreTrainedModel


class Mistral3TextModel(Decoder):
    config_class = Mistral3TextConfig

    def __init__(self, config: Mistral3TextConfig, encoder_layers: int | None = None) -> None:
        super().__init__(config)

        def norm() -> RMSNorm:
            return RMSNorm(config.hidden_size, config.rms_norm_eps)

        def block(index: int) -> Block:
            attention = GroupedQueryAttention(config, index, config.sliding_window)
            return Block(attention, GatedMLP(config, config.intermediate_size), (norm(), norm()))

        blocks = map(block, range(encoder_layers or config.num_hidden_layers))
        self.assemble(config, blocks, None if encoder_layers else norm())


class Mistral3PreTrainedModel(FleetPreTrainedModel):
    config_class = Mistral3Config
    input_modalities = ("image", "text")


class Mistral3Model(Mistral3PreTrainedModel, MultimodalModel):
    stored_prefixes = {"language_model.model.": "language_model."}

    def __init__(self, config: Mistral3Config) -> None:
        super().__init__(config)
        if config.encoder_layers is None:
            self.vision_tower = PixtralVisionModel(config.vision_config)
            self.multi_modal_projector = Mistral3MultiModalProjector(config)
        self.language_model = Mistral3TextModel(config.text_config, config.encoder_layers)
        self.post_init()

    def get_image_features(
        self, pixel_values: Tensor, image_sizes: Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        config = self.config
        if config.encoder_layers is not None:
            raise ValueError("A model loaded with `encoder_layers` has no vision tower.")
        whole = [list(pixel_values.shape[-2:])] * len(pixel_values)
        sizes = whole if image_sizes is None else torch.as_tensor(image_sizes).tolist()
        layer = config.vision_feature_layer
        pixel_values = pixel_values.to(self.vision_tower.dtype)
        tower = self.vision_tower(pixel_values, image_sizes=sizes, output_hidden_states=layer != -1, return_dict=True)
        patches = tower.last_hidden_state if layer == -1 else tower.hidden_states[layer]
        side = config.vision_config.patch_size * config.spatial_merge_size
        features = self.multi_modal_projector(patches[0], sizes)
        counts = [(height // side) * (width // side) for height, width in sizes]
        return BaseModelOutputWithPooling(tower.last_hidden_state, features.split(counts))

    @accepts_old_cache_name
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        image_sizes: Tensor | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        encoded = dict(mm_encoder_outputs or {})
        if pixel_values is not None:
            encoded["image"] = self.get_image_features(pixel_values, image_sizes)
        kwargs.update(attention_mask=attention_mask, position_ids=position_ids, cache=cache)
        return self.run_text_stack(input_ids, inputs_embeds, encoded, **kwargs)


STORED_PREFIXES = {
    "language_model.model.": "model.language_model.",
    "language_model.lm_head.": "lm_head.",
    "vision_tower.": "model.vision_tower.",
    "multi_modal_projector.": "model.multi_modal_projector.",
}


class Mistral3ForConditionalGeneration(Mistral3PreTrainedModel, CausalLM):
    base_class = Mistral3Model
    stored_prefixes = STORED_PREFIXES
    _tied_weights_keys = {"lm_head.weight": "model.language_model.embed_tokens.weight"}

    def add_heads(self, config: Mistral3TextConfig) -> None:
        if self.config.encoder_layers is None:
            super().add_heads(config)
        else:
            self.lm_head = None  # type: ignore[assignment]

    @accepts_old_cache_name
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        image_sizes: Tensor | None = None,
        mm_encoder_outputs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        """Spelt out, because `generate` and `Trainer` pass on only the arguments that they find here."""
        kwargs.update(pixel_values=pixel_values, image_sizes=image_sizes, mm_encoder_outputs=mm_encoder_outputs)
        return super().forward(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, labels, use_cache, logits_to_keep, **kwargs
        )


class Mistral3ForSequenceClassification(Mistral3PreTrainedModel, SequenceClassifier):
    base_class = Mistral3Model
    stored_prefixes = STORED_PREFIXES
