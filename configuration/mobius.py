"""Intern-S2-Mobius. The defaults are those of the released model."""

from typing import Any

from transformers.models.qwen3_5_moe.configuration_qwen3_5_moe import Qwen3_5MoeVisionConfig

from .base import DecoderConfig, FleetConfig
from .validation import (
    MAX_LAYERS,
    check_choice,
    check_experts,
    check_integer,
    check_layer_types,
    check_multiple,
    check_tower,
)


class InternS2MobiusTextConfig(DecoderConfig):
    model_type = "interns2_mobius_text"
    base_config_key = "text_config"
    default_theta = 1e7
    has_legacy_rope_keys = False
    may_be_zero = DecoderConfig.may_be_zero | {"mtp_num_hidden_layers", "mtp_loss_coef"}

    vocab_size: int = 251392
    hidden_size: int = 2048
    num_hidden_layers: int = 40
    num_key_value_heads: int | None = 2
    head_dim: int | None = 256
    attention_bias: bool = False
    partial_rotary_factor: float = 0.25
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 262144
    layer_types: list[str] | None = None
    full_attention_interval: int = 4
    layer_scale: bool = False
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    num_blocks: int = 4  # expert banks
    num_experts: int = 2560  # in each bank
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    mtp_num_hidden_layers: int = 1
    mtp_num_experts: int = 256
    mtp_num_experts_per_tok: int = 8
    mtp_use_dedicated_embeddings: bool = False
    mtp_loss_coef: float = 0.0  # the weight of the draft head's loss in training
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001

    def complete(self, extra: dict[str, Any]) -> None:
        super().complete(extra)
        self.rope.setdefault("mrope_section", [11, 11, 10])
        if self.layer_types is None:
            is_full = [(i + 1) % self.full_attention_interval == 0 for i in range(self.num_hidden_layers)]
            self.layer_types = ["full_attention" if full else "linear_attention" for full in is_full]

    def check(self) -> None:
        super().check()
        check_layer_types(self.layer_types or [], self.num_hidden_layers, ("linear_attention", "full_attention"))
        check_integer("num_blocks", self.num_blocks, 1, MAX_LAYERS)
        check_experts("num_experts", self.num_experts, "num_experts_per_tok", self.num_experts_per_tok)
        check_multiple(
            "linear_num_value_heads", self.linear_num_value_heads, "`linear_num_key_heads`", self.linear_num_key_heads
        )
        check_choice("mrope_interleaved", self.rope.get("mrope_interleaved", True), [True])
        section = self.rope["mrope_section"]
        if not isinstance(section, list | tuple) or [type(pairs) for pairs in section] != [int] * 3:
            raise ValueError(f"`mrope_section` is {section!r}; it must list three integers.")
        check_choice("mtp_num_hidden_layers", self.mtp_num_hidden_layers, (0, 1))
        check_choice("mtp_use_dedicated_embeddings", self.mtp_use_dedicated_embeddings, [False])
        if self.mtp_num_hidden_layers:
            check_experts(
                "mtp_num_experts", self.mtp_num_experts, "mtp_num_experts_per_tok", self.mtp_num_experts_per_tok
            )


class InternS2MobiusVisionConfig(Qwen3_5MoeVisionConfig):
    model_type = "interns2_mobius"

    out_hidden_size: int = 2048


class InternS2MobiusConfig(FleetConfig):
    model_type = "interns2_mobius"
    config_module = "configuration.mobius"
    modeling_module = "modeling.mobius.model"
    auto_classes = {
        "AutoModel": "InternS2MobiusModel",
        "AutoModelForCausalLM": "InternS2MobiusForConditionalGeneration",
        "AutoModelForImageTextToText": "InternS2MobiusForConditionalGeneration",
        "AutoModelForMultimodalLM": "InternS2MobiusForConditionalGeneration",
        "AutoModelForSequenceClassification": "InternS2MobiusForSequenceClassification",
    }
    sub_configs_defaults = {"text_config": InternS2MobiusTextConfig, "vision_config": InternS2MobiusVisionConfig}
    keys_to_ignore_at_inference = DecoderConfig.keys_to_ignore_at_inference

    text_config: Any = None
    vision_config: Any = None
    image_token_id: int = 248056
    video_token_id: int = 248057
    vision_start_token_id: int = 248053
    vision_end_token_id: int = 248054
    tie_word_embeddings: bool = False

    def check(self) -> None:
        vision = self.vision_config
        check_tower(vision, "depth", ["num_heads", "in_channels", "spatial_merge_size", "num_position_embeddings"])
        check_choice("vision_config.deepstack_visual_indexes", getattr(vision, "deepstack_visual_indexes", []), [[]])
