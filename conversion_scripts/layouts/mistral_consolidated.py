"""Mistral's own layout: `params.json` and `consolidated.safetensors`."""

import functools

from torch import Tensor

from ...configuration.mistral3 import Mistral3Config
from ...configuration.validation import check_choice
from ..source import Source
from ..tensors import Tensors, derive
from .layout import Layout, Values, renamed, take

TEXT_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
VISION_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_channels", "image_size", "patch_size", "rope_theta"),
)
# Parts of Mistral's other models, which change the result without changing a tensor's name or shape.
OTHER_MODELS = ("moe", "yarn", "llama_4_scaling", "quantization", "quantization_config")
NAMES = {
    r"^tok_embeddings\.": "language_model.model.embed_tokens.",
    r"^output\.": "language_model.lm_head.",
    r"^(layers\.\d+)\.attention_norm\.": r"\1.input_layernorm.",
    r"^(layers\.\d+)\.ffn_norm\.": r"\1.post_attention_layernorm.",
    r"\.attention\.w([qkvo])\.": r".attention.\1_proj.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"^(layers\.\d+)\.attention\.": r"\1.self_attn.",
    r"^(layers\.\d+)\.feed_forward\.": r"\1.mlp.",
    r"^(layers|norm)\.": r"language_model.model.\1.",
    r"^vision_encoder\.": "vision_tower.",
    r"^pre_mm_projector_norm\.": "multi_modal_projector.norm.",
    r"^patch_merger\.": "multi_modal_projector.patch_merger.",
    r"^vision_language_adapter\.w_in\.": "multi_modal_projector.linear_1.",
    r"^vision_language_adapter\.w_out\.": "multi_modal_projector.linear_2.",
}


def is_consolidated(source: Source) -> bool:
    """Published repositories hold both layouts, of which people often download one."""
    only_these_weights = source.has("consolidated.safetensors") and not any(source.folder.glob("model*.safetensors"))
    return source.has("params.json") and (only_these_weights or not source.has("config.json"))


def _config_values(values: Values) -> Values:
    vision = values.get("vision_encoder")
    if not isinstance(vision, dict):
        raise ValueError("params.json has no `vision_encoder`, so it describes another model than Mistral3.")
    if other := next((key for key in OTHER_MODELS if values.get(key)), None):
        raise ValueError(f"params.json sets `{other}`, so it describes another model than Mistral3.")
    check_choice("mm_projector_id", vision.get("mm_projector_id"), ["patch_merge"])
    where = "`vision_encoder` in params.json"
    optional = {key: values[key] for key in ("max_position_embeddings", "sliding_window") if key in values}
    tower = take(vision, {key: key for key in VISION_KEYS}, where)
    return {
        "model_type": "mistral3",
        "architectures": ["Mistral3ForConditionalGeneration"],
        "text_config": {"model_type": "mistral"} | take(values, TEXT_KEYS, "params.json") | optional,
        "vision_config": {"model_type": "pixtral", "hidden_act": "silu"} | tower,
        "multimodal_projector_bias": vision.get("adapter_bias", True),
        "tie_word_embeddings": values.get("tied_embeddings", False),
        **take(vision, {"image_token_id": "image_token_index", "spatial_merge_size": "spatial_merge_size"}, where),
    }


def _pairs_to_halves(rows: Tensor, head_size: int) -> Tensor:
    """Mistral rotates the channels (2j, 2j + 1) of a head together, Transformers (j, j + head_size / 2)."""
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _tensors(stored: Tensors, config: Mistral3Config) -> Tensors:
    tower = config.vision_config
    tensors = {renamed(name, NAMES): tensor for name, tensor in stored.items()}
    for name, tensor in tensors.items():
        if name.endswith((".q_proj.weight", ".k_proj.weight")):
            is_vision = name.startswith("vision_tower.")
            size = tower.hidden_size // tower.num_attention_heads if is_vision else config.text_config.head_size
            if tensor.shape and tensor.shape[0] >= size:
                reorder = functools.partial(_pairs_to_halves, head_size=size)
                tensors[name] = derive(reorder, [tensor], groups=tensor.shape[0] // size)
    return tensors


MISTRAL_CONSOLIDATED = Layout(
    "Mistral's consolidated", _config_values, _tensors, "params.json", ("consolidated.safetensors",)
)
