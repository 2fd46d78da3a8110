"""Full-size models with random weights, ours and stock, built directly on their device."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import fleetlm
from benchmarks.presets import PRESETS

# These two do not fit one GPU, so they are cut to the layers that do.
CUTS: dict[str, dict[str, Any]] = {
    "openpangu-r-72b": {"num_hidden_layers": 20, "num_mtp_layers": 0},
    "openpangu-ultra": {"num_hidden_layers": 5, "num_mtp_layers": 0},
}
FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [128, 128]}
MXFP4_SCALE = 120  # 2^-7, which gives random codes about the usual deviation of 0.02


@contextlib.contextmanager
def building_on(device: str, dtype: torch.dtype) -> Iterator[None]:
    torch.manual_seed(0)
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def preset_config(preset: str, **overrides: Any) -> Any:
    config = PRESETS[preset]()
    return type(config).from_dict(config.to_dict(), **CUTS.get(preset, {}) | overrides)


def build_ours(
    preset: str, device: str = "cuda", dtype: torch.dtype = torch.bfloat16, fp8: bool = False, **overrides: Any
) -> Any:
    """With `fp8`, the matrices that `fleetlm convert --quantize fp8` would pack are random FP8 numbers."""
    config = preset_config(preset, **overrides)
    if fp8:
        quantization = FP8_CONFIG | ({"expert_dtype": "mxfp4"} if config.packing.has_mxfp4 else {})
        config = type(config).from_dict(config.to_dict() | {"quantization_config": quantization})
    with building_on(device, dtype):
        model = getattr(fleetlm, config.architectures[0])(config)
    for name, parameter in model.named_parameters():
        if name.endswith("_blocks"):
            parameter.random_(256)
        elif name.endswith("_scales"):
            parameter.fill_(MXFP4_SCALE)
    return model.eval()


def build_stock(preset: str, device: str = "cuda", dtype: torch.dtype = torch.bfloat16) -> Any:
    """Transformers' model of the same shape: Llama for the dense families, and gpt-oss with bfloat16 experts."""
    config = preset_config(preset).get_text_config()
    fields = config.to_dict()
    if config.model_type == "gpt_oss":
        fields.pop("quantization_config")
        model_class, stock = transformers.GptOssForCausalLM, transformers.GptOssConfig(**fields)
    elif getattr(config, "num_experts_per_tok", 0):
        raise ValueError(f"Transformers has no model of {preset}'s shape.")
    else:
        shared = {name: fields[name] for name in transformers.LlamaConfig.default_config_fields() if name in fields}
        shared |= {"num_key_value_heads": config.key_value_heads, "head_dim": config.head_size}
        shared["attention_bias"] = getattr(config, "has_qkv_bias", False)
        model_class, stock = transformers.LlamaForCausalLM, transformers.LlamaConfig(**shared)
    with building_on(device, dtype):
        return model_class(stock).eval()


def random_prompt(model: Any, rows: int, tokens: int, seed: int = 0) -> torch.Tensor:
    vocabulary = min(model.config.get_text_config().vocab_size, 70000)  # below every special token
    return torch.randint(100, vocabulary, (rows, tokens), generator=torch.Generator().manual_seed(seed)).to(
        model.device
    )
