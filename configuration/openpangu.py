"""openPangu: Embedded (dense), Ultra-MoE (latent attention) and Pro-MoE V2 (sink keys)."""

from typing import Any

from .base import DecoderConfig
from .validation import MAX_LAYERS, check_choice, check_experts, check_integer


def auto_classes_of(prefix: str) -> dict[str, str]:
    return {
        "AutoModel": f"{prefix}Model",
        "AutoModelForCausalLM": f"{prefix}ForCausalLM",
        "AutoModelForSequenceClassification": f"{prefix}ForSequenceClassification",
    }


class PanguConfig(DecoderConfig):
    """The options of all three architectures."""

    config_module = "configuration.openpangu"

    vocab_size: int = 153600
    intermediate_size: int = 12800
    bias: bool = False
    attention_bias: bool = False
    qkv_bias: bool | None = None
    mlp_bias: bool = False
    interleaved_sliding_window: int | list[int | None] | None = None
    is_causal: bool = True
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 45892

    @property
    def has_output_bias(self) -> bool:
        return self.attention_bias or self.bias

    @property
    def has_qkv_bias(self) -> bool:
        return self.has_output_bias if self.qkv_bias is None else self.qkv_bias

    def window(self, layer: int) -> int | None:
        windows = self.interleaved_sliding_window
        return windows[layer % len(windows)] if isinstance(windows, list) else windows

    def complete(self, extra: dict[str, Any]) -> None:
        for key in ("param_sink_number", "param_sink_scalar", "param_sink_of_head_num", "param_sink_of_head_dim"):
            if extra.get(key):
                raise ValueError(f"`{key}` is set, but this kind of sink is not implemented for {self.model_type}.")
        super().complete(extra)

    def check(self) -> None:
        super().check()
        windows = self.interleaved_sliding_window
        for window in windows if isinstance(windows, list) and windows else [windows]:
            if window is not None:
                check_integer("interleaved_sliding_window", window, 1)


class PanguEmbeddedConfig(PanguConfig):
    model_type = "PanguEmbedded"
    modeling_module = "modeling.openpangu.embedded"
    auto_classes = auto_classes_of("PanguEmbedded")
    default_theta = 16e6

    vocab_size: int = 153376
    hidden_size: int = 4096
    num_hidden_layers: int = 34
    num_attention_heads: int = 32
    bias: bool = True
    pad_token_id: int | None = 0


class PanguExpertsConfig(PanguConfig):
    """The fields that Ultra and Pro spell alike."""

    may_be_zero = DecoderConfig.may_be_zero | {
        "mtp_loss_coef",
        "num_dense_layers",
        "num_mtp_layers",
        "num_shared_experts",
        "param_sink_number",
        "shared_expert_intermediate_size",
    }

    max_position_embeddings: int = 131072
    moe_intermediate_size: int = 2048
    num_experts_per_tok: int = 8
    routed_scaling_factor: float = 2.5
    norm_topk_prob: bool = True
    router_enable_expert_bias: bool = False
    sandwich_norm: bool = False
    num_mtp_layers: int = 0
    mtp_loss_coef: float = 0.0  # the weight of the draft layer's loss in training
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001

    def check(self) -> None:
        super().check()
        check_integer("num_mtp_layers", self.num_mtp_layers, 0, MAX_LAYERS)
        check_choice("is_causal", self.is_causal, [True])

    @classmethod
    def apply_overrides(cls, stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        if overrides.get("num_hidden_layers") not in (None, stored.get("num_hidden_layers")):
            # The draft layer is stored as the one after the last, so it goes with the layers that are cut off.
            stored = super().apply_overrides(stored, {"num_mtp_layers": 0})
        return super().apply_overrides(stored, overrides)


class PanguUltraMoEConfig(PanguExpertsConfig):
    model_type = "pangu_ultra_moe"
    modeling_module = "modeling.openpangu.ultra"
    auto_classes = auto_classes_of("PanguUltraMoE")
    attribute_map = {
        "n_routed_experts": "num_routed_experts",
        "n_shared_experts": "num_shared_experts",
        "first_k_dense_replace": "num_dense_layers",
        "num_nextn_predict_layers": "num_mtp_layers",
        "q_lora_rank": "attention_q_lora_dim",
        "kv_lora_rank": "attention_kv_lora_dim",
        "qk_nope_head_dim": "attention_qk_dim",
        "qk_rope_head_dim": "attention_qk_rope_dim",
        "v_head_dim": "attention_v_dim",
    }
    default_theta = 25.6e6

    hidden_size: int = 7680
    intermediate_size: int = 18432
    num_hidden_layers: int = 61
    num_attention_heads: int = 128
    num_routed_experts: int = 256
    num_shared_experts: int | None = 1
    num_dense_layers: int = 3
    attention_q_lora_dim: int | None = 1536
    attention_kv_lora_dim: int = 512
    attention_qk_dim: int = 128
    attention_qk_rope_dim: int = 64
    attention_v_dim: int = 128
    bos_token_id: int | None = 0
    eos_token_id: int | list[int] | None = 1

    @property
    def head_size(self) -> int:
        return self.attention_qk_dim + self.attention_qk_rope_dim

    @property
    def rotary_dim(self) -> int:
        return self.attention_qk_rope_dim

    @property
    def shared_width(self) -> int:
        return self.moe_intermediate_size * (self.num_shared_experts or 0)

    def is_dense(self, layer: int) -> bool:
        return layer < self.num_dense_layers

    def check(self) -> None:
        super().check()
        check_experts("num_routed_experts", self.num_routed_experts, "num_experts_per_tok", self.num_experts_per_tok)


class PanguProMoEConfig(PanguExpertsConfig):
    model_type = "PanguProMoE"
    modeling_module = "modeling.openpangu.pro"
    auto_classes = auto_classes_of("PanguProMoEV2")
    attribute_map = {"n_routed_experts": "num_experts", "num_nextn_predict_layers": "num_mtp_layers"}
    other_keys = (*DecoderConfig.other_keys, "n_shared_experts", "first_k_dense_replace")

    hidden_size: int = 4608
    intermediate_size: int = 10240
    num_hidden_layers: int = 50
    num_attention_heads: int = 64
    num_key_value_heads: int | None = 4
    moe_intermediate_size: int = 1280
    num_experts: int = 80
    shared_expert_intermediate_size: int | None = None
    mlp_only_layers: list[int] | None = None
    qk_nope_dim: int = 128
    qk_rope_dim: int = 64
    v_channels: int = 128
    param_sink_number: int = 0
    param_sink_with_value: bool = False

    @property
    def head_size(self) -> int:
        return self.qk_nope_dim + self.qk_rope_dim

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_dim

    @property
    def shared_width(self) -> int:
        return self.shared_expert_intermediate_size or 0

    def is_dense(self, layer: int) -> bool:
        return layer in (self.mlp_only_layers or [])

    def complete(self, extra: dict[str, Any]) -> None:
        if "PanguProMoEForCausalLM" in (self.architectures or []):
            raise ValueError(
                "PanguProMoEForCausalLM (Pangu Pro MoE 72B, with grouped experts) is another architecture under the "
                "same `model_type`; only PanguProMoEV2ForCausalLM is implemented."
            )
        # These two aliases count something else than the fields they stand for, which win.
        if self.shared_expert_intermediate_size is None:
            shared_experts = extra.get("n_shared_experts") or 0
            check_integer("n_shared_experts", shared_experts, 0)
            self.shared_expert_intermediate_size = self.moe_intermediate_size * shared_experts
        if self.mlp_only_layers is None:
            dense_layers = extra.get("first_k_dense_replace", 0)
            check_integer("first_k_dense_replace", dense_layers, 0, MAX_LAYERS)
            self.mlp_only_layers = list(range(dense_layers))
        super().complete(extra)

    def check(self) -> None:
        super().check()
        check_experts("num_experts", self.num_experts, "num_experts_per_tok", self.num_experts_per_tok)
        for layer in self.mlp_only_layers or []:
            check_integer("mlp_only_layers", layer, 0, MAX_LAYERS)
        if self.param_sink_number and self.interleaved_sliding_window is not None:
            raise ValueError("`interleaved_sliding_window` has no agreed meaning together with `param_sink_number`.")
