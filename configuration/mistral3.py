"""Mistral Small 3: a Mistral decoder and a Pixtral vision tower. The defaults are those of the 24B model."""

from typing import Any

from transformers import PixtralVisionConfig
from transformers.activations import ACT2FN

from .base import DecoderConfig, FleetConfig
from .validation import MAX_HEAD_SIZE, check_choice, check_integer, check_tower


class Mistral3TextConfig(DecoderConfig):
    model_type = "mistral"
    base_config_key = "text_config"
    default_theta = 1e9

    vocab_size: int = 131072
    hidden_size: int = 5120
    intermediate_size: int = 32768
    num_hidden_layers: int = 40
    num_attention_heads: int = 32
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    sliding_window: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2


class Mistral3Config(FleetConfig):
    """`encoder_layers=n` builds the embeddings and the first n text layers, and nothing else."""

    model_type = "mistral3"
    config_module = "configuration.mistral3"
    modeling_module = "modeling.mistral3"
    auto_classes = {
        "AutoModel": "Mistral3Model",
        "AutoModelForCausalLM": "Mistral3ForConditionalGeneration",
        "AutoModelForImageTextToText": "Mistral3ForConditionalGeneration",
        "AutoModelForMultimodalLM": "Mistral3ForConditionalGeneration",
        "AutoModelForSequenceClassification": "Mistral3ForSequenceClassification",
    }
    sub_configs_defaults = {"text_config": Mistral3TextConfig, "vision_config": PixtralVisionConfig}
    attribute_map = {"image_token_id": "image_token_index"}
    may_be_negative = frozenset({"vision_feature_layer"})
    keys_to_ignore_at_inference = DecoderConfig.keys_to_ignore_at_inference

    text_config: Any = None
    vision_config: Any = None
    image_token_index: int = 10
    spatial_merge_size: int = 2
    multimodal_projector_bias: bool = False
    projector_hidden_act: str = "gelu"
    vision_feature_layer: int = -1
    tie_word_embeddings: bool = False
    encoder_layers: int | None = None

    def complete(self, extra: dict[str, Any]) -> None:
        if self.vision_config is None:
            self.vision_config = {"hidden_act": "silu", "image_size": 1540, "patch_size": 14}
        for section, model_type in (("text_config", "mistral"), ("vision_config", "pixtral")):
            values = getattr(self, section)
            if isinstance(values, dict):
                check_choice(f"{section}.model_type", values.get("model_type", model_type), [model_type])

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        values["vision_config"]["rope_theta"] = self.vision_config.rope_parameters["rope_theta"]  # As published.
        return values

    def check(self) -> None:
        check_choice("projector_hidden_act", self.projector_hidden_act, ACT2FN)
        check_tower(self.vision_config, "num_hidden_layers", ["num_attention_heads", "num_channels"])
        check_integer("vision_config.head_dim", self.vision_config.head_dim, 2, MAX_HEAD_SIZE)
        depth = self.vision_config.num_hidden_layers
        check_integer("vision_feature_layer", self.vision_feature_layer, -depth - 1, depth)
        if self.encoder_layers is not None:
            # The last layer's hidden state is the normalised one, which needs the whole model.
            check_integer("encoder_layers", self.encoder_layers, 1, self.text_config.num_hidden_layers - 1)
