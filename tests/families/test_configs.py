"""Configs are checked when they are made, take every published spelling, and can be overridden at load."""

import json

import pytest
import torch
import transformers

import fleetlm
from tests.cases import REFERENCE, assert_close, load_expected, load_model, model_class, random_ids
from tests.tiny import WITH_EXPERTS, tiny_class, tiny_config, tiny_fields, tiny_model

WRONG_EVERYWHERE = [
    ({"hidden_act": "sillu"}, "`hidden_act` is 'sillu'; allowed values are 'silu'"),
    ({"rope_scaling": {"rope_type": "yran"}}, "`rope_type` is 'yran'; allowed values are .*'yarn'"),
    ({"rope_scaling": {"type": "linear"}}, "`factor` is None"),
    ({"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "`short_factor` must list"),
    ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fast": "32"}}, "`beta_fast`"),
    ({"rope_scaling": {"type": "yarn", "factor": 2, "mscale": 1, "mscale_all_dim": 1}}, "`mscale`"),
    ({"rope_scaling": "yarn"}, "`rope_scaling`"),
    ({"rope_theta": 0}, "`rope_theta`"),
    ({"num_key_value_heads": 3}, "multiple of `num_key_value_heads`"),
    ({"num_hidden_layers": 10**9}, "`num_hidden_layers` .* from 1 to 1024"),
    ({"num_labels": 10**9}, "`num_labels`"),
    ({"hidden_size": "32"}, "`hidden_size` is '32'"),
    ({"vocab_size": -1}, "`vocab_size` is -1"),
    ({"rms_norm_eps": float("nan")}, "`rms_norm_eps`"),
    ({"pad_token_id": "0"}, "`pad_token_id`"),
    ({"use_cache": "false"}, "`use_cache`"),
    ({"torch_dtype": "bf16"}, "`dtype` is 'bf16'; allowed values are 'bfloat16'"),
    ({"modeling_module": "os"}, "`modeling_module` cannot be set"),
]
WRONG_IN_ONE = [
    ("gpt-oss", {"layer_types": ["full_attention", "sliding"]}, "`layer_types` is 'sliding'; allowed values"),
    ("gpt-oss", {"layer_types": ["full_attention"]}, "`layer_types` has 1 entries"),
    ("gpt-oss", {"intermediate_size": 48}, "MXFP4's block size"),
    ("gpt-oss", {"experts_per_token": 3}, "other spelling `num_experts_per_tok`"),
    ("gpt-oss", {"num_local_experts": 10**6}, "`num_local_experts` .* from 1 to 32768"),
    ("minicpm", {"sparse_config": {"topk": 64}}, "To run dense"),
    ("minicpm", {"head_dim": 7}, "rotates 7"),
    ("minicpm", {"head_dim": 10**9}, "`head_dim`"),
    ("mistral3", {"model_type": "ministral3"}, "`text_config.model_type` is 'ministral3'"),
    ("mistral3", {"vision_feature_layer": 3}, "`vision_feature_layer`"),
    ("mobius", {"layer_types": ["linear"] * 3}, "`layer_types` is 'linear'; allowed values"),
    ("mobius", {"linear_num_value_heads": 3}, "`linear_num_key_heads`"),
    ("mobius", {"partial_rotary_factor": 2.0}, "rotates 32"),
    ("mobius", {"mtp_use_dedicated_embeddings": True}, "`mtp_use_dedicated_embeddings`"),
    ("openpangu-embedded", {"param_sink_number": 128}, "`param_sink_number`"),
    ("openpangu-embedded", {"interleaved_sliding_window": [4, 0]}, "`interleaved_sliding_window`"),
    ("openpangu-ultra", {"param_sink_number": 128}, "`param_sink_number`"),
    ("openpangu-ultra", {"is_causal": False}, "`is_causal`"),
    ("openpangu-pro", {"param_sink_scalar": 4}, "`param_sink_scalar`"),
    ("openpangu-pro", {"interleaved_sliding_window": 4}, "no agreed meaning"),
    ("openpangu-pro", {"mlp_only_layers": ["0"]}, "`mlp_only_layers`"),
]


def test_wrong_values_name_their_field(name):
    for fields, message in WRONG_EVERYWHERE:
        with pytest.raises(ValueError, match=message):
            tiny_config(name, **fields)


@pytest.mark.parametrize(("name", "fields", "message"), WRONG_IN_ONE)
def test_wrong_values_of_one_family(name, fields, message):
    with pytest.raises(ValueError, match=message):
        tiny_config(name, **fields)


@pytest.mark.parametrize("top_k", [0, 7])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_top_k_lies_within_the_experts(name, top_k):
    with pytest.raises(ValueError, match=f"`num_experts_per_tok` is {top_k}; it must be an integer from 1 to"):
        tiny_config(name, num_experts_per_tok=top_k)


@pytest.mark.parametrize("name", ["mistral3", "mobius"])
def test_the_vision_section_is_checked(name):
    fields = tiny_fields(name)
    for section in (
        "tiny",
        *(fields["vision_config"] | wrong for wrong in ({"hidden_act": "gleu"}, {"patch_size": 0})),
    ):
        with pytest.raises(ValueError, match="`vision_config"):
            tiny_class(name).config_class(**fields | {"vision_config": section})


def test_a_stock_config_of_the_same_name_is_refused():
    with pytest.raises(TypeError, match=r"GptOssForCausalLM\.config_class"):
        fleetlm.GptOssForCausalLM(transformers.GptOssConfig())


def test_the_older_pangu_pro_is_refused():
    with pytest.raises(ValueError, match="another architecture"):
        fleetlm.PanguProMoEConfig(architectures=["PanguProMoEForCausalLM"])


@pytest.mark.filterwarnings("error")
def test_a_near_miss_is_reported_and_other_keys_are_kept(name):
    with pytest.warns(UserWarning, match="`rms_norm_esp` has no effect. Did you mean `rms_norm_eps`"):
        tiny_config(name, rms_norm_esp=1e-5)
    assert tiny_config(name, trained_on="books").get_text_config().to_dict()["trained_on"] == "books"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": "' + "x" * 5_000_000 + '"}', "may have at most"),
        ('{"a":' * 17 + "1" + "}" * 17, "nested more than 16"),
        ("[" * 100_000, "nested more than 16"),
        ('{"vocab_size": 1,}', "not valid JSON"),
        ("[]", "must hold a JSON object"),
    ],
    ids=["large", "deep", "very deep", "invalid", "a list"],
)
def test_broken_files_are_refused(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=rf"config\.json .*{message}"):
        fleetlm.MiniCPMForCausalLM.from_pretrained(tmp_path)


def test_a_config_survives_json(name):
    config = tiny_config(name)
    assert type(config).from_dict(json.loads(config.to_json_string())).to_dict() == config.to_dict()


def test_overrides_at_load_are_checked_and_take_effect(name, model, tmp_path):
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="`hidden_act`"):
        type(model).from_pretrained(tmp_path, hidden_act="sillu")
    ids, linear = random_ids(1, 12), {"rope_type": "linear", "factor": 4.0}
    for overrides in ({"rope_theta": 7.0}, {"rope_scaling": linear}):
        expected = tiny_model(name, **overrides)(ids).logits
        assert (expected - model(ids).logits).abs().max() > 1e-3
        assert_close(type(model).from_pretrained(tmp_path, **overrides)(ids).logits, expected)


def test_overrides_of_keys_that_the_file_lacks():
    assert load_model("minicpm-moe", sparse_config=None, rope_theta=5.0).config.rope["rope_theta"] == 5.0
    with pytest.raises(ValueError, match="To run dense"):
        load_model("minicpm-moe", sparse_config={"topk": 64})
    assert load_model("gpt-oss-bf16", rope_scaling=None).config.rope == {"rope_type": "default", "rope_theta": 150000}
    scaled = load_model("mobius-image", rope_scaling={"rope_type": "linear", "factor": 2}).config.text_config.rope
    assert (scaled["factor"], scaled["rope_theta"], scaled["mrope_section"]) == (2, 100, [3, 3, 2])
    nested = load_model("mobius-text", text_config={"max_position_embeddings": 77}).config.text_config
    assert (nested.max_position_embeddings, nested.hidden_size) == (77, 64)


def test_sparse_minicpm_runs_dense_as_its_message_says():
    stored = tiny_fields("minicpm", sparse_config={"topk": 64})
    assert "sparse_config" not in fleetlm.MiniCPMConfig.from_dict(stored, sparse_config=None).to_dict()


SPELLINGS = {
    "openpangu-ultra": {
        "num_routed_experts": {"n_routed_experts": 8},
        "num_shared_experts": {"n_shared_experts": 1},
        "num_dense_layers": {"first_k_dense_replace": 1},
        "num_mtp_layers": {"num_nextn_predict_layers": 1},
        "attention_q_lora_dim": {"q_lora_rank": 48},
        "attention_kv_lora_dim": {"kv_lora_rank": 32},
        "attention_qk_dim": {"qk_nope_head_dim": 32},
        "attention_qk_rope_dim": {"qk_rope_head_dim": 16},
        "attention_v_dim": {"v_head_dim": 16},
    },
    "openpangu-pro": {
        "num_experts": {"n_routed_experts": 8},
        "shared_expert_intermediate_size": {"n_shared_experts": 2},
        "mlp_only_layers": {"first_k_dense_replace": 1},
        "num_mtp_layers": {"num_nextn_predict_layers": 1},
    },
}


@pytest.mark.parametrize("keeps_both", [False, True])
@pytest.mark.parametrize("case", SPELLINGS)
def test_the_other_spelling_of_openpangu(case, keeps_both):
    fields = json.loads((REFERENCE / case / "config.json").read_text())
    for key, other in SPELLINGS[case].items():
        fields = {name: value for name, value in fields.items() if keeps_both or name != key} | other
    config = model_class(case).config_class(**fields)
    assert fields.keys() - config.to_dict().keys() == {"torch_dtype"}
    model = model_class(case).from_pretrained(REFERENCE / case, config=config, dtype=torch.float32)
    _, expected = load_expected(case)
    assert_close(model(expected["input_ids"]).logits, expected["logits"], 1e-3)
    assert_close(model.draft_logits(expected["input_ids"]), expected["mtp_logits"], 1e-3)


def test_defaults_that_published_files_rely_on():
    mistral, minicpm, ultra = fleetlm.Mistral3Config(), fleetlm.MiniCPMConfig(), fleetlm.PanguUltraMoEConfig()
    assert (mistral.tie_word_embeddings, mistral.text_config.sliding_window) == (False, None)
    assert mistral.vision_config.hidden_act == "silu"
    assert (minicpm.tie_word_embeddings, minicpm.rope["rope_theta"], minicpm.pad_token_id) == (True, 10000, None)
    assert (ultra.norm_topk_prob, ultra.sandwich_norm) == (True, False)
