"""gpt-oss. The defaults are those of gpt-oss-20b."""

from typing import Any

from .base import DecoderConfig
from .validation import check_experts, check_layer_types, check_multiple

MXFP4_BLOCK = 32
PUBLISHED_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class GptOssConfig(DecoderConfig):
    model_type = "gpt_oss"
    config_module = "configuration.gpt_oss"
    modeling_module = "modeling.gpt_oss"
    auto_classes = {
        "AutoModel": "GptOssModel",
        "AutoModelForCausalLM": "GptOssForCausalLM",
        "AutoModelForSequenceClassification": "GptOssForSequenceClassification",
    }
    attribute_map = {"experts_per_token": "num_experts_per_tok"}
    packed_formats = ("mxfp4", "fp8")
    default_theta = 150000.0

    vocab_size: int = 201088
    hidden_size: int = 2880
    intermediate_size: int = 2880
    num_attention_heads: int = 64
    num_key_value_heads: int | None = 8
    head_dim: int | None = 64
    attention_bias: bool = True
    sliding_window: int = 128
    layer_types: list[str] | None = None
    max_position_embeddings: int = 131072
    num_local_experts: int = 32
    num_experts_per_tok: int = 4
    swiglu_limit: float = 7.0
    swiglu_alpha: float = 1.702
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001

    def window(self, layer: int) -> int | None:
        return self.sliding_window if (self.layer_types or [])[layer] == "sliding_attention" else None

    def complete(self, extra: dict[str, Any]) -> None:
        if "rope_ntk_alpha" in extra and not self.architectures:
            raise ValueError("This config is in OpenAI's original layout. Run `fleetlm convert` on its folder first.")
        if self.rope_parameters is None and "rope_scaling" not in extra:
            self.rope_parameters = dict(PUBLISHED_ROPE)
        super().complete(extra)
        if self.layer_types is None:
            self.layer_types = [("sliding_attention", "full_attention")[i % 2] for i in range(self.num_hidden_layers)]

    def check(self) -> None:
        super().check()
        check_layer_types(self.layer_types or [], self.num_hidden_layers, ("sliding_attention", "full_attention"))
        check_experts("num_local_experts", self.num_local_experts, "num_experts_per_tok", self.num_experts_per_tok)
        if self.packing.has_mxfp4:
            for field in ("hidden_size", "intermediate_size"):
                check_multiple(field, getattr(self, field), "MXFP4's block size", MXFP4_BLOCK)
