"""Tiny random models of every architecture, with the values that default initialisation would hide.

Sinks, biases, norm weights and the padding embedding are all non-trivial, decay is slow and windows are short.
Token ids from 14 to 239 are plain text in all of them.
"""

import copy

import torch

import fleetlm

COMMON = {
    "vocab_size": 256,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rope_theta": 100.0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": 0,
}
MINICPM = {"intermediate_size": 48, "scale_emb": 1.5, "scale_depth": 3.0, "dim_model_base": 16}
GPT_OSS = {"intermediate_size": 64, "head_dim": 16, "sliding_window": 8, "num_local_experts": 4}
GPT_OSS |= {"num_experts_per_tok": 2, "swiglu_limit": 1.5}
PANGU_EXPERTS = {"intermediate_size": 48, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
PANGU_EXPERTS |= {"sandwich_norm": True, "num_mtp_layers": 1}
TEXT = {
    "minicpm": ("MiniCPMForCausalLM", MINICPM),
    "minicpm-moe": ("MiniCPMForCausalLM", MINICPM | {"num_experts": 4, "num_experts_per_tok": 2}),
    "gpt-oss": ("GptOssForCausalLM", GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}),
    "mistral3": ("Mistral3ForConditionalGeneration", {"intermediate_size": 48, "head_dim": 12}),
    "mobius": (
        "InternS2MobiusForConditionalGeneration",
        {
            "num_hidden_layers": 3,
            "full_attention_interval": 2,
            "head_dim": 16,
            "partial_rotary_factor": 0.75,
            "rope_parameters": {"mrope_section": [2, 2, 2]},
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 8,
            "num_blocks": 2,
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 24,
            "mtp_num_experts": 4,
            "mtp_num_experts_per_tok": 2,
        },
    ),
    "openpangu-embedded": ("PanguEmbeddedForCausalLM", {"intermediate_size": 48}),
    "openpangu-ultra": (
        "PanguUltraMoEForCausalLM",
        PANGU_EXPERTS
        | {"num_routed_experts": 4, "num_dense_layers": 1, "attention_q_lora_dim": 24, "attention_kv_lora_dim": 16}
        | {"attention_qk_dim": 12, "attention_qk_rope_dim": 4, "attention_v_dim": 8},
    ),
    "openpangu-pro": (
        "PanguProMoEV2ForCausalLM",
        PANGU_EXPERTS
        | {"num_experts": 4, "mlp_only_layers": [0], "shared_expert_intermediate_size": 24}
        | {"qk_nope_dim": 12, "qk_rope_dim": 4, "v_channels": 8, "router_enable_expert_bias": True}
        | {"param_sink_number": 3, "param_sink_with_value": True},
    ),
}
# What the models with a vision tower have around their `text_config`.
WRAPPERS = {
    "mistral3": {
        "vision_config": {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "hidden_act": "silu"}
        | {"num_attention_heads": 2, "head_dim": 8, "patch_size": 4, "image_size": 64},
    },
    "mobius": {
        "vision_config": {"hidden_size": 16, "intermediate_size": 24, "depth": 1, "num_heads": 2, "patch_size": 4}
        | {"num_position_embeddings": 25},
        "vision_start_token_id": 250,
        "vision_end_token_id": 251,
        "image_token_id": 252,
        "video_token_id": 253,
    },
}
OUTER_FIELDS = {"tie_word_embeddings", "encoder_layers", "vision_feature_layer", "multimodal_projector_bias"}

NAMES = list(TEXT)
WITH_EXPERTS = ["minicpm-moe", "gpt-oss", "mobius", "openpangu-ultra", "openpangu-pro"]
WITH_DRAFT_HEAD = ["mobius", "openpangu-ultra", "openpangu-pro"]


def tiny_class(name):
    return getattr(fleetlm, TEXT[name][0])


def tiny_fields(name, **overrides):
    """The config as a dict. Overrides go to the text config; an override of `...` removes the key."""
    architecture, own = TEXT[name]
    fields = {key: value for key, value in copy.deepcopy(COMMON | own | overrides).items() if value is not ...}
    if name in WRAPPERS:
        outer = {key: fields.pop(key) for key in OUTER_FIELDS & set(fields)}
        fields = copy.deepcopy(WRAPPERS[name]) | outer | {"text_config": fields}
    if name == "mobius":
        fields["vision_config"]["out_hidden_size"] = fields["text_config"]["hidden_size"]
    return fields | {"architectures": [architecture]}


def tiny_config(name, **overrides):
    return tiny_class(name).config_class(**tiny_fields(name, **overrides))


@torch.no_grad()
def randomize(model, seed=0):
    """Refills all parameters so that every one of them moves the logits, which stay of order one."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.uint8:
            low, high = (122, 125) if name.endswith("scales") else (0, 256)
            parameter.copy_(torch.randint(low, high, parameter.shape, generator=generator))
            continue
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):
            parameter.copy_(0.3 * noise - 2)
        elif "sink" in name:
            parameter.copy_(noise)
        elif parameter.ndim == 1 or name.endswith(("bias", "layer_scale")):
            parameter.add_(0.2 * noise)
        else:
            parameter.copy_(noise * parameter.shape[-1] ** -0.5)
    return model


def tiny_model(name, seed=0, **overrides):
    """In float32 and eval mode, without a stop token. `quantization_config=...` gives gpt-oss unpacked experts."""
    return randomize(tiny_class(name)(tiny_config(name, **overrides)), seed).eval()
