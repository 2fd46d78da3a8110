"""Odd shapes and options, against the stock models that compute the same functions."""

import random
import re

import pytest
import torch
import transformers

from tests.cases import assert_close, random_ids
from tests.families.oracles import left_padding
from tests.families.random_configs import random_overrides
from tests.tiny import tiny_model

IDS, MASK = random_ids(2, 21), left_padding([21, 13])
SHARED_FIELDS = ["vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
SHARED_FIELDS += ["head_dim", "rms_norm_eps", "rope_parameters", "max_position_embeddings"]
every_seed = pytest.mark.parametrize("seed", range(4))


def drawn(name, seed, **fixed):
    return tiny_model(name, seed, **random_overrides(name, random.Random(f"stock {name} {seed}")) | fixed)


def stock_model(kind, config, weights, copied=(), **fields):
    """Biases that `weights` lacks are zero."""
    fields = {field: getattr(config, field) for field in (*SHARED_FIELDS, *copied)} | fields
    stock = kind(kind.config_class(tie_word_embeddings=False, pad_token_id=None, **fields)).eval()
    stock.set_attn_implementation("eager")
    stock.set_experts_implementation("eager")
    zeros = {key: torch.zeros_like(value) for key, value in stock.state_dict().items() if key.endswith("bias")}
    stock.load_state_dict(zeros | weights)
    return stock


def assert_same(model, stock):
    real = MASK.bool()
    positions = (MASK.cumsum(1) - 1).clamp(min=0)
    expected = stock(IDS, attention_mask=MASK, position_ids=positions, output_attentions=True, use_cache=False)
    assert_close(model(IDS, attention_mask=MASK).logits[real], expected.logits[real])
    attentions = model(IDS, attention_mask=MASK, output_attentions=True).attentions
    for found, weights in zip(attentions, expected.attentions, strict=True):
        assert_close(found.transpose(1, 2)[real], weights.transpose(1, 2)[real])


def scaled_like_minicpm(model):
    """MiniCPM's three constants, folded into the weights."""
    config = model.config
    branch = config.scale_depth / config.num_hidden_layers**0.5
    factors = {"embed_tokens": config.scale_emb, "o_proj": branch, "down_proj": branch}
    factors["lm_head"] = config.dim_model_base / config.hidden_size
    return {
        key: value * next((factor for part, factor in factors.items() if part in key), 1)
        for key, value in model.state_dict().items()
    }


@every_seed
def test_minicpm_is_a_scaled_llama(seed):
    model = drawn("minicpm", seed, hidden_size=36, hidden_act=["silu", "gelu", "relu"][seed % 3])
    copied = ["intermediate_size", "attention_bias", "hidden_act"]
    assert_same(model, stock_model(transformers.LlamaForCausalLM, model.config, scaled_like_minicpm(model), copied))


@every_seed
def test_minicpm_with_experts_is_a_scaled_mixtral(seed):
    model = drawn("minicpm-moe", seed)
    config, copied = model.config, ["intermediate_size", "num_experts_per_tok"]
    weights, experts = scaled_like_minicpm(model), {"num_local_experts": config.num_experts}
    assert_same(model, stock_model(transformers.MixtralForCausalLM, config, weights, copied, **experts))


@every_seed
def test_embedded_is_llama_with_biases(seed):
    model = drawn("openpangu-embedded", seed, hidden_size=36, interleaved_sliding_window=None)
    config, weights, copied = model.config, model.state_dict(), ["intermediate_size", "mlp_bias"]
    assert_same(model, stock_model(transformers.LlamaForCausalLM, config, weights, copied, attention_bias=True))


def test_embedded_windows_repeat_over_the_layers():
    options = {"num_hidden_layers": 3, "bias": False, "qkv_bias": True, "interleaved_sliding_window": [5, None]}
    model = tiny_model("openpangu-embedded", **options)
    windows = {"use_sliding_window": True, "sliding_window": 5}
    windows["layer_types"] = ["sliding_attention", "full_attention", "sliding_attention"]
    weights, copied = model.state_dict(), ["intermediate_size"]
    assert_same(model, stock_model(transformers.Qwen2ForCausalLM, model.config, weights, copied, **windows))


@every_seed
def test_mistral3_text_is_mistral(seed):
    model = drawn("mistral3", seed)
    weights = {k.replace(".language_model", ""): v for k, v in model.state_dict().items() if "vision" not in k}
    weights = {key: value for key, value in weights.items() if "projector" not in key}
    copied = ["intermediate_size", "sliding_window"]
    assert_same(model, stock_model(transformers.MistralForCausalLM, model.config.text_config, weights, copied))


@pytest.mark.parametrize("layer", [-1, 1])
def test_mistral3_projector_options(layer, tmp_path):
    model = tiny_model("mistral3", vision_feature_layer=layer, multimodal_projector_bias=True)
    model.save_pretrained(tmp_path)
    stock = transformers.Mistral3ForConditionalGeneration.from_pretrained(tmp_path, use_kernels=False)
    inputs = {"input_ids": torch.tensor([[20, *[10] * 6, 21, 10, 10, 22]]), "pixel_values": torch.randn(2, 3, 16, 24)}
    inputs["image_sizes"] = torch.tensor([[16, 24], [16, 8]])
    assert_close(model(**inputs).logits, stock(**inputs).logits)


@every_seed
def test_gpt_oss(seed):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    rope |= [{}, {"truncate": False, "beta_fast": 8.0}, {"attention_factor": 1.3}, {"beta_slow": 2.0}][seed]
    model = drawn("gpt-oss", seed, rope_scaling=rope, attention_bias=seed != 1, swiglu_limit=0.8)
    copied = ["intermediate_size", "sliding_window", "layer_types", "num_local_experts", "num_experts_per_tok"]
    copied += ["attention_bias", "swiglu_limit"]
    packed_logits = model(IDS).logits
    assert_close(model.unpack_experts()(IDS).logits, packed_logits)
    assert_same(model, stock_model(transformers.GptOssForCausalLM, model.config, model.state_dict(), copied))


@every_seed
def test_mobius_is_qwen_with_its_banks_copied(seed):
    model = drawn("mobius", seed, layer_scale=False, layer_types=None, num_hidden_layers=4)
    config, weights = model.config.text_config, {"lm_head.weight": model.lm_head.weight}
    weights |= {f"model.{key}": value for key, value in model.text_stack.state_dict().items() if "meta_mlp" not in key}
    for layer in range(4):
        bank = model.text_stack.meta_mlp[layer % config.num_blocks]
        weights |= {f"model.layers.{layer}.mlp.{key}": value for key, value in bank.state_dict().items()}
    copied = [key for key in vars(config) if re.match("linear_|moe_|shared_|num_experts|layer_types|attention_b", key)]
    assert_same(model, stock_model(transformers.Qwen3_5MoeForCausalLM, config, weights, copied))


@every_seed
def test_ultra_without_sandwich_norms_is_deepseek(seed):
    model = drawn(
        "openpangu-ultra", seed, sandwich_norm=False, num_mtp_layers=0, num_shared_experts=2, rms_norm_eps=1e-6
    )
    config = model.config
    copied = ["intermediate_size", "moe_intermediate_size", "num_experts_per_tok", "routed_scaling_factor"]
    copied += [alias for alias in config.attribute_map if "nextn" not in alias]
    fields = {"n_group": 1, "topk_group": 1, "head_dim": config.qk_rope_head_dim}
    fields["num_key_value_heads"] = config.num_attention_heads
    fields["norm_topk_prob"] = config.norm_topk_prob and config.num_experts_per_tok > 1
    assert_same(model, stock_model(transformers.DeepseekV3ForCausalLM, config, model.state_dict(), copied, **fields))
