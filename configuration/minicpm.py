"""MiniCPM, dense or with experts. The defaults are those that published files rely on."""

from typing import Any

from .base import DecoderConfig
from .validation import check_experts


class MiniCPMConfig(DecoderConfig):
    model_type = "minicpm"
    config_module = "configuration.minicpm"
    modeling_module = "modeling.minicpm"
    auto_classes = {
        "AutoModel": "MiniCPMModel",
        "AutoModelForCausalLM": "MiniCPMForCausalLM",
        "AutoModelForSequenceClassification": "MiniCPMForSequenceClassification",
    }
    may_be_zero = DecoderConfig.may_be_zero | {"hidden_act_param", "num_experts", "num_experts_per_tok"}
    other_keys = (*DecoderConfig.other_keys, "sparse_config")

    intermediate_size: int = 4096
    attention_bias: bool = False
    hidden_act_param: float = 0.0  # FATReLU's threshold
    scale_emb: float = 1.0
    scale_depth: float = 1.0
    dim_model_base: float = 1
    num_experts: int = 0
    num_experts_per_tok: int = 0
    output_router_logits: bool = False
    router_aux_loss_coef: float = 0.001
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2

    @property
    def logits_scaling(self) -> float:
        """The divisor of the logits, under the name by which TRL finds it."""
        return self.hidden_size / self.dim_model_base

    def complete(self, extra: dict[str, Any]) -> None:
        if extra.get("sparse_config") is None:
            extra.pop("sparse_config", None)
        super().complete(extra)

    def check(self) -> None:
        if getattr(self, "sparse_config", None) is not None:
            raise ValueError(
                "`sparse_config` asks for InfLLM v2 sparse attention, which is not implemented. To run dense, remove "
                "the key or pass `sparse_config=None`: results are the same below `dense_len` tokens and differ above."
            )
        super().check()
        if self.num_experts:
            check_experts("num_experts", self.num_experts, "num_experts_per_tok", self.num_experts_per_tok)
