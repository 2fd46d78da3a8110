"""Users edit configs, layers and caches as they do in Transformers. That takes effect or is refused, never ignored."""

import copy
import json

import pytest
import torch
import transformers

import fleetlm
from tests.cases import REFERENCE, assert_close, random_ids
from tests.families.oracles import left_padding
from tests.tiny import randomize, tiny_class, tiny_config, tiny_model

IDS = random_ids(2, 12)


def built_after_edits(name, **edits):
    config = tiny_config(name)
    for key, value in edits.items():
        setattr(config.get_text_config(), key, value)
    return randomize(tiny_class(name)(config)).eval()


@pytest.mark.parametrize(
    ("name", "edits", "message"),
    [
        ("minicpm", {"sparse_config": {"topk": 64}}, "To run dense"),
        ("minicpm-moe", {"num_experts_per_tok": 0}, "`num_experts_per_tok` is 0"),
        ("mistral3", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0}}, "`rope_type` is 'llama3'"),
        ("gpt-oss", {"layer_types": ["sliding", "full"]}, "`layer_types` is 'sliding'"),
        ("mobius", {"num_hidden_layers": 5}, "`layer_types` has 3 entries"),
    ],
)
def test_wrong_edits_to_a_config_are_refused(name, edits, message):
    with pytest.raises(ValueError, match=message):
        built_after_edits(name, **edits)


@pytest.mark.parametrize("name", ["gpt-oss", "mobius"])
@pytest.mark.parametrize("edits", [{"rope_theta": 5.0}, {"num_hidden_layers": 1}])
def test_edits_to_a_config_take_effect(name, edits):
    assert_close(built_after_edits(name, **edits)(IDS).logits, tiny_model(name, **edits)(IDS).logits)


def test_a_checkpoint_of_another_kind_is_refused(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"`model_type` is 'llama'.*convert --to"):
        fleetlm.MiniCPMForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="original layout"):
        fleetlm.GptOssForCausalLM.from_pretrained(REFERENCE / "gpt-oss-mxfp4" / "original")


def test_an_appended_layer_runs_once_it_is_numbered():
    model, expected = tiny_model("openpangu-embedded"), tiny_model("openpangu-embedded", num_hidden_layers=3)
    layers = model.model.layers
    layers.append(copy.deepcopy(layers[1]))
    model.config.num_hidden_layers = 3
    expected.load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="Layer 2 has `layer_idx` 1"):
        model.generate(IDS, max_new_tokens=4)
    layers[2].self_attn.layer_idx = 2
    assert_close(model(IDS).logits, expected(IDS).logits)


def test_attentions_asked_for_in_the_config_file_change_no_token(tmp_path):
    model = tiny_model("minicpm")
    model.save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"output_attentions": True}))
    loaded = type(model).from_pretrained(tmp_path)
    assert torch.equal(loaded.generate(IDS[:1], max_new_tokens=6), model.generate(IDS[:1], max_new_tokens=6))


def test_an_own_length_criterion_stops_at_the_context_limit():
    model = tiny_model("minicpm", max_position_embeddings=16)
    criteria = [transformers.MaxLengthCriteria(40)]
    assert model.generate(IDS, max_new_tokens=2, stopping_criteria=criteria).shape == (2, 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.ones(2, 1, 12, 12).tril()}, "4 dimensions.*`position_ids` that restart"),
        ({"position_ids": torch.arange(12).expand(4, 2, 12)}, r"`position_ids` has the shape \(4, 2, 12\)"),
        ({"is_causal": False}, "`is_causal` is True"),
    ],
)
def test_arguments_without_a_meaning_here_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny_model("mobius")(IDS, **arguments)


@pytest.mark.parametrize("window", [None, 3])
def test_cached_keys_and_values_read_as_the_stock_models(window):
    model, mask = tiny_model("mistral3", sliding_window=window), left_padding([12, 7])
    stock = transformers.MistralModel(transformers.MistralConfig(**model.config.text_config.to_dict())).eval()
    stock.load_state_dict(model.text_stack.state_dict())
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache, expected = (each(IDS, attention_mask=mask, position_ids=positions).cache for each in (model, stock))
    for (*pair, _), (*wanted, _) in zip(cache, expected, strict=True):
        real = mask[:, None, -wanted[0].shape[2] :, None]
        assert_close(torch.stack(pair), torch.stack(wanted) * real)
    with pytest.raises(TypeError, match="cannot be replaced"):
        cache.layers[0].keys = cache.layers[0].keys[:, :, 1:]


def test_a_cache_rebuilt_from_its_tensors_carries_on():
    model = tiny_model("minicpm")
    cache = transformers.DynamicCache(model(IDS[:, :9]).cache)
    assert_close(model(IDS[:, 9:], cache=cache).logits, model(IDS).logits[:, 9:])


def test_casting_keeps_the_expert_bias_exact():
    model = tiny_model("openpangu-pro")
    mlp = model.model.layers[1].mlp
    exact = mlp.e_score_correction_bias.clone()
    model.to(torch.bfloat16).half()
    assert (mlp.gate.weight.dtype, mlp.e_score_correction_bias.dtype) == (torch.float16, torch.float32)
    assert torch.equal(mlp.e_score_correction_bias, exact)
    assert model.to("meta", torch.bfloat16).model.layers[1].mlp.e_score_correction_bias.is_meta


def test_packed_experts_count_as_their_weights():
    unpacked = tiny_model("gpt-oss", quantization_config=...)
    assert tiny_model("gpt-oss").num_parameters() == sum(weight.numel() for weight in unpacked.parameters())


def test_longrope_takes_a_stated_attention_factor():
    factors = {"short_factor": [1] * 4, "long_factor": [1] * 4, "original_max_position_embeddings": 32}
    stated = tiny_model("minicpm", rope_scaling={"rope_type": "longrope", "attention_factor": 1.0} | factors)
    assert_close(stated(IDS).logits, tiny_model("minicpm")(IDS).logits)


@pytest.mark.parametrize("path", ["model", "model.norm", "model.layers.{last}", "model.layers.{last}.mlp.down_proj"])
def test_hooks_see_every_token_when_only_the_last_logits_are_kept(path, no_grad):
    model, seen = tiny_model("minicpm"), []
    expected = model(IDS).logits[:, -1:]
    assert_close(model(IDS, logits_to_keep=1).logits, expected, 1e-5)
    module = model.get_submodule(path.format(last=len(model.model.layers) - 1))
    module.register_forward_hook(lambda _, __, out: seen.append(out if torch.is_tensor(out) else out[0]))
    assert_close(model(IDS, logits_to_keep=1).logits, expected, 1e-5)
    assert seen[0].shape[:2] == IDS.shape
