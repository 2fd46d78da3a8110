"""What the models pass to Hub kernels, checked with local stand-ins that follow the real signatures."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.hub_kernels import _HUB_KERNEL_MAPPING
from transformers.modeling_flash_attention_utils import (
    FLASH_ATTN_KERNEL_FALLBACK,
    FLASH_ATTN_KERNEL_VERSIONS,
    _flash_attention_forward,
)

from fleetlm.hub_kernels.backend import recorded_choices
from fleetlm.hub_kernels.hub import attention
from fleetlm.hub_kernels.hub.table import ATTENTION_KERNELS, EXPERTS_KERNELS
from tests.cases import REFERENCE, assert_close, load_expected, load_model, random_ids
from tests.tiny import tiny_model

pytestmark = pytest.mark.usefixtures("local_kernels")

FA2, FA3, VLLM_FA3, FA4 = ATTENTION_KERNELS


def test_table_has_the_versions_that_transformers_integrates():
    for name, kernel in ATTENTION_KERNELS.items():
        assert kernel.version == FLASH_ATTN_KERNEL_VERSIONS[name]
        assert kernel.alias is None or FLASH_ATTN_KERNEL_FALLBACK[kernel.alias] == name
    for kernel in EXPERTS_KERNELS.values():
        assert {"repo_id": kernel.repository, "version": kernel.version} in _HUB_KERNEL_MAPPING.values()


@pytest.mark.parametrize(
    ("case", "kernel"),
    [
        ("minicpm-dense", FA2),
        ("mistral3-encoder", FA3),
        ("mobius-text", FA3),
        ("openpangu-ultra", FA2),
        ("gpt-oss-bf16", VLLM_FA3),
        ("gpt-oss-mxfp4", FA4),
    ],
)
def test_attention_matches_the_reference(case, kernel, no_grad):
    model = load_model(case, attn_implementation=kernel)
    inputs, expected = load_expected(case)
    with recorded_choices() as choices:
        assert_close(model(**inputs).logits, expected["logits"], 1e-3)
    assert choices["attention"] == kernel
    assert torch.equal(model.generate(**inputs, max_new_tokens=3), expected["greedy_ids"][:, :-13])


@pytest.mark.parametrize("kernel", [VLLM_FA3, FA4])
def test_arguments_equal_those_of_transformers(kernel, no_grad):
    model = tiny_model("gpt-oss", attn_implementation=kernel)
    calls, layer = attention._fetch(kernel).__globals__["calls"], model.model.layers[0].self_attn
    model(random_ids(1, 20))
    x, mask = torch.zeros(1, 20, 4, 16), torch.ones(1, 20, dtype=torch.bool)
    options = {"softmax_scale": 1.0, "sliding_window": 8, "s_aux": layer.sinks, "attn_implementation": kernel}
    _flash_attention_forward(x, x, x, mask, 20, True, **options)
    assert len(calls) == 3
    assert calls[0] == calls[-1]


@pytest.mark.parametrize("file", ["expected", "expected_right_padded"])
def test_encoder_states_at_padded_positions(file, no_grad):
    expected = load_file(REFERENCE / "mistral3-encoder" / f"{file}.safetensors")
    model = load_model("mistral3-encoder", attn_implementation=FA3)
    outputs = model(expected["input_ids"], attention_mask=expected["attention_mask"], output_hidden_states=True)
    assert_close(torch.stack(outputs.hidden_states), expected["hidden_states"], 1e-3)


def test_masked_second_turn_past_the_window(no_grad):
    model, ids, mask = tiny_model("gpt-oss"), random_ids(3, 30), torch.ones(3, 30)
    mask[0, :4] = mask[1, 17:22] = mask[2, 15:] = 0
    found = []
    for name in ("eager", VLLM_FA3):
        model.set_attn_implementation(name)
        cache = model(ids[:, :15], attention_mask=mask[:, :15]).cache
        found.append(model(ids[:, 15:], attention_mask=mask, cache=cache).logits)
    assert_close(*found)


def gradients(model, **inputs):
    model.zero_grad()
    ids = random_ids(1, 20)
    model(ids, labels=ids, **inputs).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("is_causal", [True, False])
def test_gradients_of_packed_sequences(is_causal):
    model = tiny_model("mistral3", head_dim=16, sliding_window=6, is_causal=is_causal, attn_implementation="eager")
    positions = torch.cat([torch.arange(13), torch.arange(7)])[None]
    expected = gradients(model, position_ids=positions)
    model.set_attn_implementation({"text_config": "flash_attention_2"})
    with recorded_choices() as choices:
        assert_close(gradients(model, position_ids=positions), expected)
    assert choices["attention"] == FA2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt-oss", {"attn_implementation": FA4}),
        ("minicpm", {"attn_implementation": VLLM_FA3}),
        ("minicpm-moe", {"experts_implementation": "deepgemm"}),
    ],
)
def test_kernel_without_a_gradient_refuses_to_train(name, options):
    with pytest.raises(ValueError, match=r"kernels-community/.* gives no gradient"):
        gradients(tiny_model(name, **options))


def test_refused_switch_changes_nothing():
    model = tiny_model("gpt-oss")
    with pytest.raises(ValueError, match="sinks"):
        model.set_attn_implementation(FA2)
    with pytest.raises(ValueError, match="mxfp4"):
        model.set_experts_implementation("grouped_mm")
    assert (model.config._attn_implementation, model.config._experts_implementation) == ("sdpa", "auto")


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("mobius-text", "sonicmoe"),
        ("openpangu-pro", "sonicmoe"),
        ("gpt-oss-bf16", "grouped_mm"),
        ("minicpm-moe", "batched_mm"),
        ("gpt-oss-mxfp4", "eager"),
    ],
)
def test_experts_match_the_reference(case, name, no_grad):
    model = load_model(case, experts_implementation=name)
    inputs, expected = load_expected(case)
    assert_close(model(**inputs).logits, expected["logits"], 1e-3)
    report = model.kernel_report()["experts"]
    assert report == (
        "kernels-community/sonic-moe" if name == "sonicmoe" else f"torch: experts_implementation is {name}"
    )


@pytest.mark.parametrize(("name", "overrides"), [("minicpm-moe", {}), ("gpt-oss", {"quantization_config": ...})])
def test_deepgemm_in_bfloat16(name, overrides, no_grad):
    model = tiny_model(name, **overrides).bfloat16()
    experts = model.model.layers[0].mlp.experts
    x = torch.randn(5, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    routing = torch.tensor([[0, 3], [3, 1], [1, 0], [0, 3], [3, 0]]), torch.tensor([[0.7, 0.3]] * 5)
    expected = experts(x, *routing)
    model.set_experts_implementation("deepgemm")
    with recorded_choices() as choices:
        assert_close(experts(x, *routing), expected, 0.03)
    assert choices["experts"] == "kernels-community/deep-gemm"
