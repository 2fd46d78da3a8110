"""The shapes of the published models, as configs. Each entry of `PRESETS` builds a new config.

LongRoPE's factor lists are left out: they change neither a shape nor the work done.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import PreTrainedConfig

import fleetlm

CONFIG_CLASSES = {
    "MiniCPMForCausalLM": fleetlm.MiniCPMConfig,
    "PanguEmbeddedForCausalLM": fleetlm.PanguEmbeddedConfig,
    "PanguUltraMoEForCausalLM": fleetlm.PanguUltraMoEConfig,
    "PanguProMoEV2ForCausalLM": fleetlm.PanguProMoEConfig,
    "Mistral3ForConditionalGeneration": fleetlm.Mistral3Config,
    "GptOssForCausalLM": fleetlm.GptOssConfig,
    "InternS2MobiusForConditionalGeneration": fleetlm.InternS2MobiusConfig,
}


def published(architecture: str, **fields: Any) -> PreTrainedConfig:
    """Fields that are left out have the published value as their default."""
    return CONFIG_CLASSES[architecture](architectures=[architecture], dtype="bfloat16", **fields)


def sizes(hidden: int, intermediate: int, layers: int, heads: int, key_value_heads: int) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_value_heads,
    }


minicpm = partial(published, "MiniCPMForCausalLM", scale_emb=12, scale_depth=1.4, dim_model_base=256, rms_norm_eps=1e-5)
minicpm1 = partial(minicpm, vocab_size=122753, max_position_embeddings=4096)
minicpm4 = partial(minicpm, vocab_size=73448, max_position_embeddings=32768)
embedded = partial(published, "PanguEmbeddedForCausalLM")


def gpt_oss(layers: int, experts: int) -> PreTrainedConfig:
    return published(
        "GptOssForCausalLM",
        num_hidden_layers=layers,
        num_local_experts=experts,
        router_aux_loss_coef=0.9,
        quantization_config={"quant_method": "mxfp4"},
    )


def openpangu_r() -> PreTrainedConfig:
    return published(
        "PanguProMoEV2ForCausalLM",
        mlp_only_layers=[0, 1, 2, 3],
        shared_expert_intermediate_size=2560,
        router_enable_expert_bias=True,
        param_sink_number=128,
        param_sink_with_value=True,
        sandwich_norm=True,
        num_mtp_layers=1,
    )


PRESETS: dict[str, Callable[[], PreTrainedConfig]] = {
    "minicpm4-0.5b": partial(minicpm4, **sizes(1024, 4096, 24, 16, 2)),
    "minicpm4-8b": partial(minicpm4, **sizes(4096, 16384, 32, 32, 2), rms_norm_eps=1e-6, tie_word_embeddings=False),
    "minicpm-2b": partial(minicpm1, **sizes(2304, 5760, 40, 36, 36)),
    "minicpm-s-1b": partial(
        minicpm1, **sizes(1536, 3840, 52, 24, 8), vocab_size=73440, hidden_act="fatrelu", hidden_act_param=0.03
    ),
    "minicpm-moe-8x2b": partial(minicpm1, **sizes(2304, 5760, 40, 36, 36), num_experts=8, num_experts_per_tok=2),
    "openpangu-embedded-1b": partial(
        embedded, **sizes(1536, 6144, 26, 12, 6), rope_theta=4e6, tie_word_embeddings=True
    ),
    "openpangu-embedded-7b": partial(embedded, **sizes(4096, 12800, 34, 32, 8)),
    "openpangu-ultra": partial(published, "PanguUltraMoEForCausalLM", sandwich_norm=True, num_mtp_layers=1),
    "openpangu-r-72b": openpangu_r,
    "mistral-small-24b": lambda: published("Mistral3ForConditionalGeneration", text_config={"head_dim": 128}),
    "gpt-oss-20b": partial(gpt_oss, 24, 32),
    "gpt-oss-120b": partial(gpt_oss, 36, 128),
    "mobius": partial(published, "InternS2MobiusForConditionalGeneration"),
}
