"""`--dtype`, `--unpack` and `--quantize fp8`."""

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import FP8Linear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from fleetlm.conversion_scripts.convert import convert
from tests.cases import ARCHITECTURES, REFERENCE, assert_close, load_expected
from tests.conversion.folders import (
    assert_same_weights,
    copy_case,
    editing_json,
    editing_weights,
    load,
    read_json,
    read_weights,
)
from tests.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*has no tokenizer", "ignore:The experts stay")

FP8 = torch.float8_e4m3fn


def block_scales(scales, block, shape):
    return torch.kron(scales, torch.ones(*[1] * (scales.ndim - 2), *block))[..., : shape[-2], : shape[-1]]


def quantization_of(folder):
    return read_json(folder / "config.json")["quantization_config"]


@pytest.mark.parametrize("case", ["gpt-oss-mxfp4", "mistral3-image"])
def test_dtype_changes_the_floats_and_the_config(case, tmp_path):
    folder = convert(REFERENCE / case, tmp_path / "out", dtype="float32")
    stored = read_weights(REFERENCE / case)
    assert_same_weights(read_weights(folder), {k: v.float() if v.is_floating_point() else v for k, v in stored.items()})
    assert type(load(folder)).from_pretrained(folder).dtype == torch.float32


def test_expert_bias_stays_in_float32(tmp_path):
    tiny_model("openpangu-pro").save_pretrained(tmp_path / "source")
    tensors = read_weights(convert(tmp_path / "source", tmp_path / "out", dtype="bfloat16"))
    wide = {name.rpartition(".")[2] for name, tensor in tensors.items() if tensor.dtype != torch.bfloat16}
    assert wide == {"e_score_correction_bias"}


def test_float16_overflow_is_refused_by_name(tmp_path, refusal):
    source = copy_case("minicpm-dense", tmp_path / "source")
    with editing_weights(source / "model.safetensors") as tensors:
        tensors["model.norm.weight"][3] = 1e6
    assert "model.norm.weight has values up to" in refusal(source, "--dtype", "float16")


@pytest.mark.parametrize("source", ["gpt-oss-mxfp4", "gpt-oss-mxfp4/original"])
def test_unpacked_mxfp4_gives_the_authors_logits(source, tmp_path):
    folder = convert(REFERENCE / source, tmp_path / "out", unpack=True)
    assert "quantization_config" not in read_json(folder / "config.json")
    assert {tensor.dtype for tensor in read_weights(folder).values()} == {torch.bfloat16}
    inputs, expected = load_expected("gpt-oss-mxfp4")
    assert_close(load(folder)(**inputs).logits, expected["logits"], 1e-3)


@pytest.mark.parametrize("case", [*ARCHITECTURES, "gpt-oss-bf16"])
def test_fp8_is_within_its_rounding_in_whole_blocks_and_leaves_the_rest(case, tmp_path, command):
    folder = convert(REFERENCE / case, tmp_path / "out", quantize="fp8")
    original, tensors, config = read_weights(REFERENCE / case), read_weights(folder), quantization_of(folder)
    block, skipped = config["weight_block_size"], config["modules_to_not_convert"]
    quantized = {name for name, tensor in tensors.items() if tensor.dtype == FP8}
    assert quantized
    for name in quantized:
        scales, shape = tensors.pop(f"{name}_scale_inv"), original[name].shape
        assert [scales.shape[-2] * block[0], scales.shape[-1] * block[1]] == list(shape[-2:])
        steps, exact = block_scales(scales, block, shape), original[name].float()
        # Three mantissa bits, and subnormal steps of 2^-9.
        assert ((tensors[name].float() * steps - exact).abs() <= exact.abs() / 15.99 + steps / 1024).all(), name
        assert tensors[name].float().abs().max() == 448
        assert not any(name.startswith(f"{module}.") for module in skipped)
        assert not any(part in name for part in ("embed", "head", ".gate.", "router", "_gate.", "vis", "in_proj_a"))
    kept = tensors.keys() - quantized
    assert_same_weights({name: tensors[name] for name in kept}, {name: original[name] for name in kept})
    for name in kept:
        if name.endswith(("_proj.weight", "lm_head.weight", ".gate.weight", "router.weight", "qkv.weight")):
            assert any(name.startswith(f"{module}.") for module in skipped), name
    status, out, _ = command("inspect", folder)
    assert status == 0 and "FP8" in out


def test_fp8_banks_stay_fused_and_draft_experts_single(tmp_path):
    tensors = read_weights(convert(REFERENCE / "mobius-mtp", tmp_path / "out", quantize="fp8"))
    assert tensors["model.language_model.meta_mlp.0.experts.gate_up_proj_scale_inv"].shape == (16, 2, 4)
    assert tensors["model.language_model.meta_mlp.0.experts.down_proj_scale_inv"].shape == (16, 4, 1)
    assert tensors["mtp.layers.0.mlp.experts.7.up_proj.weight_scale_inv"].shape == (1, 4)


@pytest.mark.parametrize(
    ("hidden", "inner", "key_value_heads", "block", "left"),
    [(256, 384, 2, 128, []), (192, 384, 2, 64, []), (256, 2048, 1, 128, ["k_proj", "v_proj"])],
)
def test_fp8_block_is_the_largest_that_fits_nearly_all(hidden, inner, key_value_heads, block, left, tmp_path):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_key_value_heads": key_value_heads}
    tiny_model("minicpm", num_hidden_layers=1, head_dim=64, **sizes).save_pretrained(tmp_path / "source")
    config = quantization_of(convert(tmp_path / "source", tmp_path / "out", quantize="fp8"))
    assert config["weight_block_size"] == [block, block]
    assert config["modules_to_not_convert"] == ["lm_head", *(f"model.layers.0.self_attn.{name}" for name in left)]


def test_stock_transformers_reads_an_fp8_mistral3(tmp_path):
    folder = convert(REFERENCE / "mistral3-image" / "consolidated", tmp_path / "fp8", quantize="fp8")
    stock_class = transformers.Mistral3ForConditionalGeneration
    dequantizing = transformers.FineGrainedFP8Config(dequantize=True)
    stock = stock_class.from_pretrained(
        folder, dtype=torch.float32, quantization_config=dequantizing, use_kernels=False
    )
    ours = load(convert(folder, tmp_path / "unpacked", unpack=True, dtype="float32"))
    inputs, expected = load_expected("mistral3-image")
    logits = stock(**inputs).logits
    assert_close(logits, ours(**inputs).logits)
    assert 0 < (logits - expected["logits"]).norm() / expected["logits"].norm() < 0.2

    # On a GPU it keeps FP8, in exactly the modules that the skip list leaves.
    with torch.device("meta"):
        model = stock_class(transformers.Mistral3Config.from_pretrained(folder))
    quantizer = FineGrainedFP8HfQuantizer(transformers.FineGrainedFP8Config(**quantization_of(folder)))
    quantizer._process_model_before_weight_loading(model)
    replaced = {
        path.removeprefix("model.language_model.") for path, m in model.named_modules() if isinstance(m, FP8Linear)
    }
    scaled = {name for name in read_weights(folder) if name.endswith("_scale_inv")}
    assert {f"language_model.model.{path}.weight_scale_inv" for path in replaced} == scaled


def test_packed_experts_stay_packed_under_fp8_unless_unpacked(tmp_path, command):
    source, experts = REFERENCE / "gpt-oss-mxfp4", "model.layers.0.mlp.experts.down_proj"
    with pytest.warns(UserWarning, match="stay in MXFP4"):
        mixed = convert(source, tmp_path / "mixed", quantize="fp8")
    assert f"{experts}_blocks" in read_weights(mixed)
    with pytest.raises(ValueError, match="mxfp4"):
        transformers.FineGrainedFP8Config(**quantization_of(mixed))
    whole = convert(source, tmp_path / "whole", quantize="fp8", unpack=True)
    assert read_weights(whole)[experts].dtype == FP8 and "expert_dtype" not in quantization_of(whole)
    assert command("inspect", whole).status == 0


def test_fp8_source_passes_through_and_its_partial_blocks_unpack(tmp_path, refusal):
    source, name, block = (
        copy_case("minicpm-moe", tmp_path / "source"),
        "model.layers.0.self_attn.q_proj.weight",
        [48, 24],
    )
    with editing_weights(source / "model.safetensors") as tensors:
        tensors[name] = tensors[name].to(FP8)
        tensors[f"{name}_scale_inv"] = torch.arange(1.0, 7.0).view(2, 3)
    assert "float8_e4m3fn" in refusal(source)
    with editing_json(source / "config.json") as config:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    assert_same_weights(read_weights(convert(source, tmp_path / "same")), tensors)
    assert "already in FP8" in refusal(source, "--quantize", "fp8")
    unpacked = read_weights(convert(source, tmp_path / "unpacked", unpack=True, dtype="float32"))
    assert torch.equal(
        unpacked[name], tensors[name].float() * block_scales(tensors[f"{name}_scale_inv"], block, (64, 64))
    )

    with editing_weights(source / "model.safetensors") as tensors:
        tensors[f"{name}_scale_inv"] = torch.ones(2, 2)
    assert "call for floats of the shape [2, 3]" in refusal(source)
    with editing_weights(source / "model.safetensors") as tensors:
        del tensors[f"{name}_scale_inv"]
    assert f"{name}_scale_inv is missing" in refusal(source)


def test_fp8_takes_a_block_of_zeros_and_refuses_nan(tmp_path, refusal):
    source, name = copy_case("minicpm-moe", tmp_path / "source"), "model.layers.0.self_attn.q_proj.weight"
    with editing_weights(source / "model.safetensors") as tensors:
        tensors[name].zero_()
    assert not read_weights(convert(source, tmp_path / "out", quantize="fp8"))[name].float().any()
    with editing_weights(source / "model.safetensors") as tensors:
        tensors[name][5, 5] = torch.nan
    assert f"{name} holds NaN" in refusal(source, "--quantize", "fp8")
