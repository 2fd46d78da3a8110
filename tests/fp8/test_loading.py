"""FP8 checkpoints compute what their decoded values do, and stay as they are stored."""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import fleetlm
from fleetlm.conversion_scripts.convert import convert
from tests.cases import ARCHITECTURES, REFERENCE, assert_close, load_expected, model_class, random_ids
from tests.conversion.folders import (
    add_tokenizer,
    assert_same_weights,
    copy_case,
    editing_weights,
    load,
    read_json,
    read_weights,
)
from tests.conversion.processes import run_stand_alone
from tests.fp8.checkpoints import FP8, PARTIAL, PROJECTIONS, encode, fp8_values, write_decoded, write_fp8
from tests.tiny import tiny_class, tiny_config

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = random_ids(2, 9)
SETTINGS = {"quant_method": "fp8", "weight_block_size": [16, 16]}


def greedy(model, **options):
    return model.generate(IDS, attention_mask=torch.ones_like(IDS), max_new_tokens=3, do_sample=False, **options)


@pytest.mark.parametrize("case", [*ARCHITECTURES, "gpt-oss-bf16"])
def test_partial_blocks_load_run_save_and_unpack(case, folders, tmp_path):
    packed, decoded = folders(case)
    model, wide, stored = load(packed), load(decoded), read_weights(packed)
    expected = wide(IDS).logits
    assert fp8_values(model.parameters()) == fp8_values(stored.values()) > 0
    assert_close(model(IDS).logits, expected)
    assert torch.equal(greedy(model), greedy(wide))

    model.to(torch.float64).float().save_pretrained(tmp_path)
    saved = read_weights(tmp_path)
    names = [name for name in stored if stored[name].dtype == FP8 or name.endswith("_scale_inv")]
    assert saved.keys() == {name for name in stored if "rotary_emb" not in name}
    assert_same_weights({name: saved[name] for name in names}, {name: stored[name] for name in names})
    settings = [read_json(folder / "config.json")["quantization_config"] for folder in (tmp_path, packed)]
    assert settings[0] == settings[1]

    assert_close(model.dequantize()(IDS).logits, expected)
    assert {p.dtype for p in model.parameters()} == {torch.float32} and model.config.packed_weights is None


@pytest.mark.parametrize("case", ["mistral3-image", "mobius-image"])
def test_heads_and_vision_towers_may_be_packed_too(case, folders):
    names = rf"{PROJECTIONS}|(lm_head|linear_\w+|attn\.qkv|attn\.proj|in_proj_[ab])\.weight$"
    packed, decoded = folders(case, names=names)
    inputs, _ = load_expected(case)
    model = load(packed)
    assert model.lm_head.weight.dtype == FP8
    assert_close(model(**inputs).logits, load(decoded)(**inputs).logits)


def test_the_scales_decide_and_not_the_skip_list(tmp_path):
    options = {"names": r"(in_proj_qkv|q_proj)\.weight$|meta_mlp.*proj$", "scale_dtype": torch.bfloat16}
    skipped = ["model.language_model.layers.0.linear_attn", "q_proj"]
    packed = write_fp8("mobius-mtp", tmp_path / "fp8", modules_to_not_convert=skipped, **options)
    model = load(packed)
    assert_close(model(IDS).logits, load(write_decoded("mobius-mtp", packed, tmp_path / "wide"))(IDS).logits)
    assert fp8_values(model.parameters()) == fp8_values(read_weights(packed).values())
    assert {p.dtype for name, p in model.named_parameters() if name.endswith("_scale_inv")} == {torch.bfloat16}
    assert all(p.requires_grad == (p.dtype == torch.float32) for p in model.parameters())


def test_layers_can_be_cut_off_whatever_the_skip_list_says(tmp_path):
    packed = write_fp8("minicpm-dense", tmp_path / "fp8", modules_to_not_convert=["mlp"])
    options = {"num_hidden_layers": 1, "dtype": torch.float32}
    folders = packed, write_decoded("minicpm-dense", packed, tmp_path / "wide")
    assert_close(*(fleetlm.MiniCPMForCausalLM.from_pretrained(folder, **options)(IDS).logits for folder in folders))


def test_other_experts_implementations_are_refused(folders):
    with pytest.raises(ValueError, match="fp8 weights"):
        fleetlm.MiniCPMForCausalLM.from_pretrained(folders("minicpm-moe")[0], experts_implementation="grouped_mm")


def test_stacked_draft_experts_stay_stacked(tmp_path):
    """Their blocks hold both gate and up rows."""
    packed, stack = write_fp8("mobius-mtp", tmp_path / "fp8"), "mtp.layers.0.mlp.experts."
    with editing_weights(packed / "model.safetensors") as tensors:
        for name in [name for name in tensors if name.startswith(stack)]:
            del tensors[name]
        for name, values in load(REFERENCE / "mobius-mtp").mtp.layers[0].mlp.experts.named_parameters():
            pair = encode(values.clone(), PARTIAL, torch.Generator().manual_seed(0), torch.float32)
            tensors[stack + name], tensors[f"{stack}{name}_scale_inv"] = pair
    expected = load(write_decoded("mobius-mtp", packed, tmp_path / "wide")).draft_logits(IDS)
    load(packed).save_pretrained(tmp_path / "saved")
    assert_close(load(tmp_path / "saved").draft_logits(IDS), expected)


def test_partial_blocks_of_single_experts_are_not_saved_stacked(folders, tmp_path):
    with pytest.raises(ValueError, match="original format"):
        load(folders("minicpm-moe")[0]).save_pretrained(tmp_path, save_original_format=False)


def test_sixteen_bit_activations_leave_the_packed_tensors_alone(folders):
    packed, decoded = folders("minicpm-moe")
    full = load(packed)
    kept = {name: value.clone() for name, value in full.state_dict().items() if "proj" in name}
    expected = load(decoded)(IDS).logits
    for model in (fleetlm.MiniCPMForCausalLM.from_pretrained(packed, dtype=torch.bfloat16), full.bfloat16()):
        assert_same_weights({name: model.state_dict()[name] for name in kept}, kept)
        logits = model(IDS).logits
        assert model.dtype == logits.dtype == torch.bfloat16
        assert (logits - expected).abs().median() < 0.03 * expected.std()


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("case", ["minicpm-moe", "mobius-mtp"])
def test_offloaded_to_disk(case, folders, tmp_path):
    packed, decoded = folders(case)
    options = {"device_map": {"": "disk"}, "offload_folder": tmp_path / "offload", "dtype": torch.float32}
    model = model_class(case).from_pretrained(packed, **options)
    expected = load(decoded)(IDS).logits
    assert_close(model(IDS).logits, expected)
    with pytest.raises(ValueError, match="cannot be unpacked"):
        model.dequantize()
    model.save_pretrained(tmp_path / "saved")
    assert fp8_values(read_weights(tmp_path / "saved").values()) == fp8_values(read_weights(packed).values())
    assert_close(load(tmp_path / "saved")(IDS).logits, expected)


def test_base_models_and_classifiers(folders):
    packed, decoded = folders("minicpm-moe")
    states = [fleetlm.MiniCPMModel.from_pretrained(f, dtype=torch.float32)(IDS)[0] for f in (packed, decoded)]
    assert_close(*states)
    classifier = fleetlm.MiniCPMForSequenceClassification.from_pretrained(packed, dtype=torch.float32)
    assert classifier.score.weight.requires_grad
    assert_close(classifier.model(IDS)[0], states[1])


DENSE, EXPERT = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.experts.2.w3.weight"
DAMAGES = {
    "no scale": lambda tensors, name: tensors.pop(f"{name}_scale_inv"),
    "no numbers": lambda tensors, name: tensors.pop(name),
    "misshapen scale": lambda tensors, name: tensors.update({f"{name}_scale_inv": torch.ones(1, 7)}),
    "integer scale": lambda tensors, name: tensors.update({f"{name}_scale_inv": tensors[f"{name}_scale_inv"].byte()}),
    "wide numbers": lambda tensors, name: tensors.update({name: tensors[name].float()}),
}


@pytest.mark.parametrize("name", [DENSE, EXPERT])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_named(damage, name, folders, tmp_path):
    folder = copy_case(folders("minicpm-moe")[0], tmp_path / "damaged")
    with editing_weights(folder / "model.safetensors") as tensors:
        DAMAGES[damage](tensors, name)
    with pytest.raises(ValueError, match=name):
        load(folder)


@pytest.mark.parametrize("names", [r"experts\.0\.w1\.weight$", r"mlp\.gate\.weight$"])
def test_what_cannot_be_packed_is_named(names, tmp_path):
    with pytest.raises(ValueError, match=r"model\.layers\.0\.mlp\."):
        load(write_fp8("minicpm-moe", tmp_path / "fp8", names=names))


@pytest.mark.parametrize(
    "change",
    [
        {"weight_block_size": None},
        {"weight_block_size": [0, 16]},
        {"activation_scheme": "static"},
        {"expert_dtype": "mxfp4"},
        {"modules_to_not_convert": "lm_head"},
    ],
)
def test_other_kinds_of_fp8_are_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        tiny_config("minicpm", quantization_config=SETTINGS | change)


def test_transformers_spelling_of_unpacking(folders):
    packed, decoded = folders("minicpm-dense")
    request = transformers.FineGrainedFP8Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(packed, quantization_config=request, dtype=torch.float32)
    assert_same_weights(model.state_dict(), load(decoded).state_dict())
    with pytest.raises(ValueError, match="convert --quantize fp8"):
        type(model).from_pretrained(decoded, quantization_config=transformers.FineGrainedFP8Config())


def test_unpacking_only_the_mxfp4_experts(folders, tmp_path):
    packed, decoded = folders("gpt-oss-mxfp4")
    load(packed).unpack_experts().save_pretrained(tmp_path)
    assert fp8_values(read_weights(tmp_path).values()) == fp8_values(read_weights(packed).values())
    assert_close(load(tmp_path)(IDS).logits, load(decoded)(IDS).logits)


class WideStacks(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        if isinstance(out, torch.Tensor) and not out.is_meta and out.element_size() > 1:
            self.shapes.add(out.shape)
        return out


def test_built_from_a_config_without_wide_weights(tmp_path):
    config = tiny_config("mobius", tie_word_embeddings=True)
    settings = SETTINGS | {"modules_to_not_convert": ["model.language_model.layers.1.self_attn", "fc"]}
    config = type(config).from_dict(config.to_dict() | {"quantization_config": settings})
    with WideStacks() as seen:
        model = tiny_class("mobius")(config).eval()
    stack = model.text_stack
    bank = stack.meta_mlp[0].experts.gate_up_proj
    assert bank.dtype == FP8 and bank.shape not in seen.shapes and model.lm_head.weight.shape in seen.shapes
    assert stack.layers[1].self_attn.q_proj.weight.dtype == model.mtp.fc.weight.dtype == torch.float32
    assert model.lm_head.weight is stack.embed_tokens.weight
    model.save_pretrained(tmp_path)
    assert_close(load(tmp_path)(IDS).logits, model(IDS).logits)
    assert model.dequantize().text_stack.meta_mlp[0].experts.gate_up_proj.std() == pytest.approx(0.02, rel=0.1)


def test_stock_transformers_reads_our_saved_mistral3(tmp_path):
    model = load(convert(add_tokenizer(copy_case("mistral3-image", tmp_path / "in")), tmp_path / "fp8", quantize="fp8"))
    model.save_pretrained(tmp_path / "saved")
    options = {"dtype": torch.float32, "use_kernels": False}
    request = transformers.FineGrainedFP8Config(dequantize=True)  # Its own FP8 kernels come from the Hub.
    stock = transformers.Mistral3ForConditionalGeneration.from_pretrained(
        tmp_path / "saved", quantization_config=request, **options
    )
    inputs, _ = load_expected("mistral3-image")
    assert fp8_values(model.parameters())
    assert_close(model(**inputs).logits, stock(**inputs).logits, 1e-3)


def test_a_converted_folder_stands_alone(tmp_path):
    source = add_tokenizer(copy_case("mobius-mtp", tmp_path / "source"))
    packed = convert(source, tmp_path / "fp8", quantize="fp8")
    task = {"folder": packed, "messages": [{"role": "user", "content": "w30"}], "ids": IDS[0].tolist()}
    tasks = {"fp8": task | {"save_to": tmp_path / "again"}}
    result = run_stand_alone(tmp_path / "client", tasks, hidden=["triton", "peft"])["fp8"]
    assert result["module"].startswith("transformers_modules.")
    assert_close(result["logits"], load(write_decoded("mobius-mtp", packed, tmp_path / "wide"))(IDS[:1]).logits)
    assert fp8_values(read_weights(tmp_path / "again").values()) == fp8_values(read_weights(packed).values()) > 0
