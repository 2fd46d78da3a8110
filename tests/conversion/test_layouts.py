"""Every source layout becomes the published one."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fleetlm.conversion_scripts.convert import convert
from tests.cases import ARCHITECTURES, REFERENCE, assert_close, load_expected, load_model, random_ids
from tests.conversion.folders import (
    add_tokenizer,
    assert_same_weights,
    copy_case,
    editing_json,
    editing_weights,
    load,
    read_json,
    read_weights,
)
from tests.tiny import randomize

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer")

VENDOR_LAYOUTS = ["gpt-oss-mxfp4/original", "mistral3-image/consolidated", "mistral3-encoder/consolidated"]
LLAMA = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 200.0}


def published_weights(case):
    return {name: tensor for name, tensor in read_weights(REFERENCE / case).items() if "rotary_emb" not in name}


def assert_gives_expected_logits(folder, case):
    inputs, expected = load_expected(case)
    assert_close(load(folder)(**inputs).logits, expected["logits"], 1e-3)


@pytest.mark.parametrize("source", [*ARCHITECTURES, "gpt-oss-bf16", "minicpm-longrope", *VENDOR_LAYOUTS])
def test_result_has_the_published_tensors_and_the_authors_logits(source, tmp_path):
    case = source.partition("/")[0]
    folder = convert(REFERENCE / source, tmp_path / "out", shard_bytes=100_000)
    assert_same_weights(read_weights(folder), published_weights(case))
    assert read_json(folder / "model.safetensors.index.json")["weight_map"].keys() == published_weights(case).keys()
    assert_gives_expected_logits(folder, case)


@pytest.mark.parametrize(
    ("source", "auto_class"),
    [(VENDOR_LAYOUTS[0], "AutoModelForCausalLM"), (VENDOR_LAYOUTS[1], "AutoModelForImageTextToText")],
)
def test_stock_transformers_reads_a_converted_vendor_layout(source, auto_class, tmp_path):
    folder = convert(REFERENCE / source, tmp_path / "out", unpack=True)
    architecture = read_json(folder / "config.json")["architectures"][0]
    assert auto_class in read_json(folder / "config.json")["auto_map"]
    model = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    inputs, expected = load_expected(source.partition("/")[0])
    assert_close(model(**inputs).logits, expected["logits"], 1e-3)


def test_original_folder_takes_the_tokenizer_of_its_repository(tmp_path):
    add_tokenizer(tmp_path / "repository")
    source = copy_case(VENDOR_LAYOUTS[0], tmp_path / "repository" / "original")
    assert (convert(source, tmp_path / "out") / "tokenizer.json").exists()


def test_consolidated_weights_beside_the_other_layouts_config(tmp_path):
    source = copy_case(VENDOR_LAYOUTS[1], tmp_path / "source")
    (source / "config.json").write_bytes((REFERENCE / "mistral3-image" / "config.json").read_bytes())
    assert_same_weights(read_weights(convert(source, tmp_path / "out")), published_weights("mistral3-image"))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"dim": ...}, "`dim`"), ({"vision_encoder": ...}, "vision_encoder"), ({"yarn": {"factor": 4}}, "`yarn`")],
)
def test_other_mistral_models_are_refused(change, message, tmp_path, refusal):
    source = copy_case(VENDOR_LAYOUTS[1], tmp_path / "source")
    with editing_json(source / "params.json") as values:
        for key, value in change.items():
            values.pop(key) if value is ... else values.update({key: value})
    assert message in refusal(source)


def test_module_paths_become_the_published_names(tmp_path):
    source = copy_case("mistral3-image", tmp_path / "source")
    save_file(load_model("mistral3-image", dtype=torch.bfloat16).state_dict(), source / "model.safetensors")
    assert_same_weights(read_weights(convert(source, tmp_path / "out")), published_weights("mistral3-image"))


@pytest.mark.parametrize("is_zip", [True, False])
def test_sharded_pickles_without_model_type_and_with_a_copy_of_the_tied_head(is_zip, tmp_path):
    source = copy_case("minicpm-moe", tmp_path / "source")
    tensors = load_file(REFERENCE / "minicpm-moe" / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    (source / "model.safetensors").unlink()
    files = {name: f"part-{2 * index // len(tensors)}.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: tensor.clone() for name, tensor in tensors.items() if files[name] == file}
        torch.save(shard, source / file, _use_new_zipfile_serialization=is_zip)
    with editing_json(source / "pytorch_model.bin.index.json") as index:
        index["weight_map"] = files
    with editing_json(source / "config.json") as config:
        config.pop("model_type", None)
    folder = convert(source, tmp_path / "out")
    assert read_json(folder / "config.json")["model_type"] == "minicpm"
    assert_same_weights(read_weights(folder), published_weights("minicpm-moe"))


def test_tied_weights_stored_only_as_the_head(tmp_path):
    source = copy_case("minicpm-moe", tmp_path / "source")
    with editing_weights(source / "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    assert_same_weights(read_weights(convert(source, tmp_path / "out")), published_weights("minicpm-moe"))


def save_llama(folder, **fields):
    model = randomize(transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA | fields))).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("target", ["minicpm", "openpangu"])
@pytest.mark.parametrize(
    "fields",
    [
        {"tie_word_embeddings": True, "hidden_act": "gelu"},
        {"attention_bias": True, "head_dim": 12, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        {"rope_parameters": SCALED | {"rope_type": "yarn"}},
        {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ],
    ids=["tied", "biases", "yarn", "llama3"],
)
def test_llama_is_imported_exactly(fields, target, tmp_path):
    llama, ids = save_llama(tmp_path / "llama", **fields), random_ids(2, 50)
    model = load(convert(tmp_path / "llama", tmp_path / "out", to=target))
    assert type(model).__name__ == {"minicpm": "MiniCPMForCausalLM", "openpangu": "PanguEmbeddedForCausalLM"}[target]
    assert_close(model(ids).logits, llama(ids).logits)


def test_only_openpangu_takes_feed_forward_biases(tmp_path, refusal):
    llama, ids = save_llama(tmp_path / "llama", mlp_bias=True), random_ids(1, 9)
    assert "`mlp_bias`" in refusal(tmp_path / "llama", "--to", "minicpm")
    assert_close(load(convert(tmp_path / "llama", tmp_path / "out", to="openpangu"))(ids).logits, llama(ids).logits)


@pytest.mark.parametrize(
    ("change", "feature"),
    [
        ({"hidden_act": "tanh"}, "hidden_act"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"rope_parameters": SCALED | {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 1.0}}, "mscale"),
        (
            {"rope_parameters": SCALED | {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}},
            "longrope",
        ),
    ],
)
def test_llama_feature_that_prevents_the_import_is_named(change, feature, tmp_path, refusal):
    save_llama(tmp_path / "llama")
    with editing_json(tmp_path / "llama" / "config.json") as config:
        config.update(change)
    assert feature in refusal(tmp_path / "llama", "--to", "openpangu")


def test_to_is_needed_for_llama_and_refused_for_other_families(tmp_path, refusal):
    save_llama(tmp_path / "llama")
    assert "--to minicpm" in refusal(tmp_path / "llama")
    assert "is gpt-oss" in refusal(REFERENCE / "gpt-oss-bf16", "--to", "minicpm")
