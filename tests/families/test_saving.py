"""Saved folders keep the publisher's layout, so that other engines still read them."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file

import fleetlm
from tests.cases import CASES, REFERENCE, assert_close, load_expected, load_model, model_class, random_ids
from tests.tiny import tiny_config, tiny_model

# Transformers writes its own version and spelling of these.
REWRITTEN_KEYS = {"torch_dtype", "transformers_version"}


def assert_keeps(saved, published):
    for key in published.keys() - REWRITTEN_KEYS:
        if isinstance(published[key], dict):
            assert_keeps(saved[key], published[key])
        else:
            assert saved[key] == published[key], key


def stored(folder):
    """The config and tensors of a folder, without the rotary tables that some publishers store."""
    tensors = {name: t for name, t in load_file(folder / "model.safetensors").items() if "rotary_emb" not in name}
    return json.loads((folder / "config.json").read_text()), tensors


@pytest.mark.parametrize("case", CASES)
def test_a_round_trip_keeps_every_tensor_and_config_key(case, tmp_path, transformers_log):
    model_class(case).from_pretrained(REFERENCE / case).save_pretrained(tmp_path)
    (config, tensors), (published_config, published) = stored(tmp_path), stored(REFERENCE / case)
    assert_keeps(config, published_config)
    assert transformers_log == []
    assert tensors.keys() == published.keys()
    for name, tensor in published.items():
        assert torch.equal(tensors[name], tensor), name
        assert tensors[name].dtype == (torch.float32 if name.endswith("correction_bias") else tensor.dtype), name


@pytest.mark.parametrize("case", CASES)
def test_a_new_model_saves_under_the_published_names(case, tmp_path):
    published_config, published = stored(REFERENCE / case)
    architectures = published_config.pop("architectures")
    model_class(case)(model_class(case).config_class(**published_config)).save_pretrained(tmp_path)
    config, tensors = stored(tmp_path)
    assert (config["architectures"], config["model_type"]) == (architectures, model_class(case).config_class.model_type)
    assert {name: tensor.shape for name, tensor in tensors.items()} == {name: t.shape for name, t in published.items()}


@pytest.mark.parametrize("original_format", [True, False])
def test_a_trained_model_reloads_equal(model, original_format, tmp_path):
    ids = random_ids(2, 12)
    before = model(ids).logits
    with torch.enable_grad():
        model.train()(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path, save_original_format=original_format)
    after = model.eval()(ids).logits
    assert (after - before).abs().max() > 1e-2
    assert_close(type(model).from_pretrained(tmp_path)(ids).logits, after, 1e-6)


@pytest.mark.parametrize("case", ["gpt-oss-bf16", "gpt-oss-mxfp4", "gpt-oss-mxfp4 unpacked", "mistral3-image"])
def test_stock_transformers_reads_what_we_save(case, tmp_path):
    case, _, unpack = case.partition(" ")
    model = load_model(case)
    (model.unpack_experts() if unpack else model).save_pretrained(tmp_path)
    is_packed = "quantization_config" in stored(tmp_path)[0]
    assert is_packed == (case == "gpt-oss-mxfp4" and not unpack)

    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_packed else {}
    stock, report = getattr(transformers, type(model).__name__).from_pretrained(
        tmp_path, output_loading_info=True, use_kernels=False, **options
    )
    assert not any(report.values())
    inputs, expected = load_expected(case)
    assert_close(stock.float()(**inputs).logits, expected["logits"], 1e-3)


@pytest.mark.parametrize("name", ["gpt-oss", "mistral3"])
def test_stock_transformers_reads_a_new_model_and_we_read_its_save(name, tmp_path):
    model, ids = tiny_model(name, quantization_config=...), random_ids(1, 20)
    model.save_pretrained(tmp_path / "ours")
    stock = getattr(transformers, type(model).__name__).from_pretrained(tmp_path / "ours", use_kernels=False)
    stock.save_pretrained(tmp_path / "theirs")
    for other in (stock, type(model).from_pretrained(tmp_path / "theirs")):
        assert_close(other(ids).logits, model(ids).logits)


def test_mxfp4_stays_packed_in_bfloat16_by_default():
    folder = REFERENCE / "gpt-oss-mxfp4"
    config, tensors = stored(folder)
    assert not {"dtype", "torch_dtype"} & set(config)
    model = fleetlm.GptOssForCausalLM.from_pretrained(folder)
    model.generate(random_ids(1, 4), max_new_tokens=2)
    assert model.dtype == torch.bfloat16
    assert model.get_memory_footprint() == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize(
    "request_", [transformers.Mxfp4Config(dequantize=True), {"quant_method": "mxfp4", "dequantize": True}]
)
def test_unpacking_is_the_users_choice(request_):
    model = load_model("gpt-oss-mxfp4", quantization_config=request_)
    assert all(parameter.is_floating_point() and parameter.requires_grad for parameter in model.parameters())
    inputs, expected = load_expected("gpt-oss-mxfp4")
    assert_close(model(**inputs).logits, expected["logits"], 1e-3)


def test_offloaded_experts_cannot_be_unpacked(tmp_path):
    devices = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    model = fleetlm.GptOssForCausalLM.from_pretrained(
        REFERENCE / "gpt-oss-mxfp4", device_map=devices, offload_folder=tmp_path
    )
    with pytest.raises(ValueError, match="cannot be unpacked"):
        model.unpack_experts()


def test_the_config_keeps_packed_experts_beside_another_quantiser():
    config = tiny_config("gpt-oss")
    config.quantization_config = {"quant_method": "bitsandbytes"}
    reloaded = type(config).from_dict(json.loads(config.to_json_string()))
    assert (reloaded.packed_weights, reloaded.quantization_config) == (
        config.packed_weights,
        config.quantization_config,
    )


def test_packing_an_unpacked_checkpoint_is_refused():
    assert load_model("gpt-oss-mxfp4", quantization_config=transformers.Mxfp4Config()).config.packed_weights
    with pytest.raises(ValueError, match="not in MXFP4"):
        load_model("gpt-oss-bf16", quantization_config=transformers.Mxfp4Config())


def test_private_names_of_transformers_are_imported_in_the_hook_files_only():
    private = re.compile(r"^\s*from transformers[\w.]*(\._|\.core_model_loading|\.conversion_mapping| import _)", re.M)
    root = REFERENCE.parent.parent
    files = [path for folder in ("configuration", "modeling", "hub_kernels") for path in (root / folder).rglob("*.py")]
    importers = {path.name for path in files if private.search(path.read_text())}
    assert "transformers_hooks.py" in importers
    assert [name for name in importers if not re.fullmatch(r"transformers_\w*hooks\.py", name)] == []
