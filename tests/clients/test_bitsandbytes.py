"""4-bit loading, against a float model that is given the values which the 4-bit weights stand for."""

import contextlib

import bitsandbytes
import peft
import pytest
import torch
from transformers import BitsAndBytesConfig

from tests.cases import assert_close, random_ids
from tests.tiny import NAMES, WITH_EXPERTS, tiny_model

IDS = random_ids(2, 12)
GREEDY = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 4, "do_sample": False}


@pytest.fixture
def four_bit(load, monkeypatch):
    # With AVX-512, bitsandbytes computes in bfloat16 and takes only multiples of 32 rows.
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: False)

    def quantized(name):
        settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        skips_experts = name in WITH_EXPERTS and name != "gpt-oss"  # whose experts already have four bits
        with pytest.warns(match="does not quantise stacked experts") if skips_experts else contextlib.nullcontext():
            return load(name, quantization_config=settings, device_map="cpu")

    return quantized


def rounded_like(quantized, name):
    model = tiny_model(name)
    layers = {path: layer for path, layer in quantized.named_modules() if isinstance(layer, bitsandbytes.nn.Linear4bit)}
    assert any(path.endswith("o_proj") for path in layers)
    for path, layer in layers.items():
        values = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        assert (values - model.get_submodule(path).weight).norm() < 0.2 * values.norm(), path
        model.get_submodule(path).weight.data.copy_(values)
    return model


@pytest.mark.filterwarnings("ignore:.*does not quantise stacked experts")
@pytest.mark.parametrize("name", NAMES)
def test_four_bits_run_generate_and_reload(name, four_bit, load_folder, tmp_path, no_grad):
    model = four_bit(name)
    rounded = rounded_like(model, name)
    model.save_pretrained(tmp_path)
    for candidate in (model, load_folder(tmp_path, device_map="cpu")):
        assert_close(candidate(IDS).logits, rounded(IDS).logits, 1e-3)
        assert torch.equal(candidate.generate(IDS, **GREEDY), rounded.generate(IDS, **GREEDY))


@pytest.mark.parametrize("name", NAMES)
def test_adapters_on_four_bits_get_the_float_models_gradients(name, four_bit):
    def gradients(base):
        torch.manual_seed(0)
        model = peft.get_peft_model(base, base.lora_config(r=2)).train()
        model(input_ids=IDS, labels=IDS).loss.backward()
        return {path: parameter.grad for path, parameter in model.named_parameters() if parameter.requires_grad}

    model = four_bit(name)
    expected = gradients(rounded_like(model, name))
    assert any(gradient.abs().max() > 0.01 for gradient in expected.values())
    assert_close(gradients(peft.prepare_model_for_kbit_training(model)), expected, 1e-3)
