"""Llama as MiniCPM or openPangu-Embedded. Both are supersets of it, with the same tensors under the same names."""

import math
from collections.abc import Callable

from transformers import LlamaConfig

from ...configuration.validation import MAX_HEAD_SIZE, MAX_LAYERS, check_integer, check_number, check_section
from .layout import Layout, Values
from .published import architecture_of

LLAMA = "Llama"
SHARED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"),
    *("num_key_value_heads", "hidden_act", "rms_norm_eps", "max_position_embeddings", "attention_dropout"),
    *("initializer_range", "tie_word_embeddings", "use_cache", "bos_token_id", "eos_token_id", "pad_token_id"),
)


def is_llama(values: Values) -> bool:
    return values.get("model_type") == "llama" or (
        not values.get("model_type") and architecture_of(values) == "LlamaForCausalLM"
    )


def _refusal(feature: str, reason: str) -> ValueError:
    return ValueError(f"This Llama checkpoint cannot be imported exactly because of {feature}: {reason}.")


def _llama3_as_longrope(llama: LlamaConfig) -> Values:
    """Llama 3 slows each rotary pair by a fixed factor, as LongRoPE does within its original context."""
    rope = llama.rope_parameters
    for field in ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings", "rope_theta"):
        check_number(field, rope.get(field))
    check_integer("head_dim", llama.head_dim, 2, MAX_HEAD_SIZE)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    factors = []
    for channel in range(0, llama.head_dim, 2):
        wavelength = 2 * math.pi * rope["rope_theta"] ** (channel / llama.head_dim)
        turns = rope["original_max_position_embeddings"] / wavelength
        kept = 1.0 if turns > high else 0.0 if turns <= low else (turns - low) / (high - low)
        factors.append(1 / (kept + (1 - kept) / rope["factor"]))
    return {
        "rope_type": "longrope",
        "rope_theta": rope["rope_theta"],
        "short_factor": factors,
        "long_factor": factors,
        "original_max_position_embeddings": llama.max_position_embeddings,
    }


def _rope(llama: LlamaConfig) -> Values:
    rope = dict(llama.rope_parameters)
    if rope["rope_type"] == "longrope":
        raise _refusal("`rope_type` 'longrope'", "Llama changes its factors with the sequence length")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _refusal("`partial_rotary_factor`", "the target rotates whole heads")
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        raise _refusal("`mscale` and `mscale_all_dim`", "the target's YaRN has neither")
    return _llama3_as_longrope(llama) if rope["rope_type"] == "llama3" else rope


def _as_minicpm(llama: LlamaConfig) -> Values:
    if llama.mlp_bias:
        raise _refusal("`mlp_bias`", "MiniCPM's feed-forward has no biases. `--to openpangu` takes them")
    # These make all three of MiniCPM's scalings 1.
    scalings = {"scale_emb": 1, "scale_depth": math.sqrt(llama.num_hidden_layers), "dim_model_base": llama.hidden_size}
    names = {"model_type": "minicpm", "architectures": ["MiniCPMForCausalLM"]}
    return names | scalings | {"attention_bias": llama.attention_bias}


def _as_openpangu(llama: LlamaConfig) -> Values:
    names = {"model_type": "PanguEmbedded", "architectures": ["PanguEmbeddedForCausalLM"]}
    return names | {"bias": llama.attention_bias, "mlp_bias": llama.mlp_bias}


TARGETS: dict[str, Callable[[LlamaConfig], Values]] = {"minicpm": _as_minicpm, "openpangu": _as_openpangu}


def llama_layout(target: str) -> Layout:
    def config_values(values: Values) -> Values:
        if (architecture := architecture_of(values)) not in (None, "LlamaForCausalLM"):
            raise _refusal(f"its architecture {architecture!r}", "only LlamaForCausalLM is imported")
        if values.get("is_causal") is False:
            raise _refusal("`is_causal`", "only causal models are imported")
        check_integer("num_hidden_layers", values.get("num_hidden_layers", 1), 1, MAX_LAYERS)
        check_section(values)
        llama = LlamaConfig(**values)  # It knows the defaults and the older spellings.
        shared = {field: getattr(llama, field) for field in SHARED_FIELDS}
        formats = {key: values[key] for key in ("dtype", "torch_dtype", "quantization_config") if key in values}
        return shared | formats | TARGETS[target](llama) | {"rope_parameters": _rope(llama)}

    return Layout(LLAMA, config_values)
