"""OpenAI's own layout of gpt-oss, published in the `original/` folder."""

import itertools
import operator

from ...configuration.gpt_oss import GptOssConfig
from ...configuration.validation import check_integer, check_number
from ..tensors import Tensors, derive
from .layout import Layout, Values, renamed, take

SAME_KEYS = (
    *("num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size", "head_dim", "num_attention_heads"),
    *("num_key_value_heads", "sliding_window", "rope_theta", "initial_context_length"),
)
KEYS = {key: key for key in SAME_KEYS} | {
    "num_experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
}
ROPE_KEYS = {
    "rope_scaling_factor": "factor",
    "initial_context_length": "original_max_position_embeddings",
    "rope_ntk_beta": "beta_fast",
    "rope_ntk_alpha": "beta_slow",
}
# The config has no token ids. These are those of the published vocabulary.
PUBLISHED_VOCABULARY, PUBLISHED_IDS = 201088, {"eos_token_id": 200002, "pad_token_id": 199999}
MXFP4_CONFIG = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
NAMES = {
    r"^embedding\.": "model.embed_tokens.",
    r"^unembedding\.": "lm_head.",
    r"^norm\.scale$": "model.norm.weight",
    r"^block\.": "model.layers.",
    r"\.attn\.norm\.scale$": ".input_layernorm.weight",
    r"\.mlp\.norm\.scale$": ".post_attention_layernorm.weight",
    r"\.attn\.out\.": ".self_attn.o_proj.",
    r"\.attn\.": ".self_attn.",
    r"\.mlp\.gate\.": ".mlp.router.",
    r"\.mlp1_": ".experts.gate_up_proj_",
    r"\.mlp2_": ".experts.down_proj_",
    r"_weight\.(blocks|scales)$": r"_\1",
}


def is_gpt_oss_original(values: Values) -> bool:
    return "model_type" not in values and "architectures" not in values and "experts_per_token" in values


def _config_values(values: Values) -> Values:
    config, rope = take(values, KEYS, "gpt-oss's config.json"), take(values, ROPE_KEYS, "gpt-oss's config.json")
    check_integer("initial_context_length", values["initial_context_length"], 1)
    check_number("rope_scaling_factor", rope["factor"])
    return config | {
        "model_type": "gpt_oss",
        "architectures": ["GptOssForCausalLM"],
        "swiglu_limit": values.get("swiglu_limit", 7.0),
        # OpenAI never rounds the ends of YaRN's ramp; other engines do unless told.
        "rope_scaling": rope | {"rope_type": "yarn", "truncate": False},
        "max_position_embeddings": round(rope["factor"] * values["initial_context_length"]),
        "quantization_config": MXFP4_CONFIG,
        **(PUBLISHED_IDS if config["vocab_size"] == PUBLISHED_VOCABULARY else {}),
    }


def _tensors(stored: Tensors, config: GptOssConfig) -> Tensors:
    sizes = [heads * config.head_size for heads in (config.num_attention_heads, *[config.key_value_heads] * 2)]
    tensors: Tensors = {}
    for stored_name, tensor in stored.items():
        name = renamed(stored_name, NAMES)
        if ".qkv." not in name or tensor.shape[:1] != (sum(sizes),):
            tensors[name] = tensor
            continue
        for part, size, stop in zip("qkv", sizes, itertools.accumulate(sizes), strict=True):
            rows = operator.itemgetter(slice(stop - size, stop))
            tensors[name.replace("qkv", f"{part}_proj")] = derive(rows, [tensor], (size, *tensor.shape[1:]), groups=1)
    return tensors


GPT_OSS_ORIGINAL = Layout(
    "OpenAI's original", _config_values, _tensors, weight_files=("model.safetensors", "model-*.safetensors")
)
