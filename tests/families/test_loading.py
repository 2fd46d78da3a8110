"""Published checkpoints load as they are, and damaged ones are refused by name."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

import fleetlm
from tests.cases import ARCHITECTURES, REFERENCE, assert_close, load_expected, load_model, model_class, random_ids
from tests.tiny import tiny_class, tiny_config, tiny_model

every_architecture = pytest.mark.parametrize("case", ARCHITECTURES)
STORED_EXPERTS = {
    "minicpm-moe": "model.layers.1.mlp.experts.",
    "mobius-mtp": "mtp.layers.0.mlp.experts.",
    "openpangu-ultra": "model.layers.1.mlp.experts.",
    "openpangu-pro": "model.layers.3.mlp.experts.",
}


class Checkpoint:
    """A reference case's config and tensors, to be changed and then loaded."""

    def __init__(self, case, folder):
        self.case, self.folder = case, folder
        self.config = json.loads((REFERENCE / case / "config.json").read_text())
        self.text_config = self.config.get("text_config", self.config)
        self.tensors = load_file(REFERENCE / case / "model.safetensors")

    def write(self, weights="model.safetensors"):
        (self.folder / "config.json").write_text(json.dumps(self.config))
        (torch.save if weights.endswith(".bin") else save_file)(self.tensors, self.folder / weights)

    def load(self, weights="model.safetensors", **options):
        self.write(weights)
        return model_class(self.case).from_pretrained(self.folder, dtype=torch.float32, **options)

    def assert_exact(self, model):
        inputs, expected = load_expected(self.case)
        assert_close(model(**inputs).logits, expected["logits"], 1e-3)


@pytest.fixture
def checkpoint(case, tmp_path):
    return Checkpoint(case, tmp_path)


@every_architecture
def test_pickled_weights_and_stored_rotary_tables(checkpoint, transformers_log):
    checkpoint.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(4)
    checkpoint.assert_exact(checkpoint.load("pytorch_model.bin"))
    assert transformers_log == []


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("case", ["minicpm-dense", "minicpm-moe"])
def test_a_pickle_with_code_is_refused(checkpoint, tmp_path):
    checkpoint.tensors["payload"] = Payload(str(tmp_path / "ran"))
    with pytest.raises(OSError, match=r"pytorch_model\.bin .* more than weights"):
        checkpoint.load("pytorch_model.bin")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("case", ["minicpm-dense", "minicpm-moe"])
def test_a_cut_pickle_is_named(case, checkpoint, tmp_path):
    checkpoint.write("pytorch_model.bin")
    (tmp_path / "pytorch_model.bin").write_bytes((tmp_path / "pytorch_model.bin").read_bytes()[:-100])
    with pytest.raises(OSError, match=r"pytorch_model\.bin is damaged"):
        model_class(case).from_pretrained(tmp_path)


@pytest.mark.parametrize("shard_number", [0, 1])
def test_a_cut_or_missing_shard_is_named(model, shard_number, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[shard_number]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(OSError, match=shard.name):
        type(model).from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        type(model).from_pretrained(tmp_path)


@every_architecture
@pytest.mark.parametrize("damage", ["dropped", "misshapen", "unexplained"])
def test_a_wrong_tensor_is_named(checkpoint, damage):
    name = next(name for name in checkpoint.tensors if name.endswith("layers.1.input_layernorm.weight"))
    if damage == "dropped":
        del checkpoint.tensors[name]
    elif damage == "misshapen":
        checkpoint.tensors[name] = checkpoint.tensors[name][1:].clone()
    else:
        checkpoint.tensors[name.replace("weight", "bias")] = checkpoint.tensors[name].clone()
    with pytest.raises(ValueError, match=r"layers\.1\.input_layernorm\."):
        checkpoint.load()


@pytest.mark.parametrize("case", STORED_EXPERTS)
@pytest.mark.parametrize("damage", ["one matrix", "a whole expert", "a gap", "misshapen", "one too many"])
def test_a_wrong_expert_is_named(case, checkpoint, damage):
    tensors, prefix = checkpoint.tensors, STORED_EXPERTS[case]
    names = [name for name in tensors if name.startswith(f"{prefix}2.")]
    if damage in ("a gap", "one too many"):
        tensors |= {name.replace(f"{prefix}2.", f"{prefix}99."): tensors[name].clone() for name in names}
    if damage == "misshapen":
        tensors[names[0]] = tensors[names[0]][1:].clone()
    for name in {"one matrix": names[:1], "a whole expert": names, "a gap": names}.get(damage, []):
        del tensors[name]
    with pytest.raises(ValueError, match=re.escape(f"{prefix}99." if damage == "one too many" else names[0])):
        checkpoint.load()


@every_architecture
def test_too_few_layers_in_the_file_are_refused(checkpoint):
    layers = checkpoint.text_config["num_hidden_layers"] = checkpoint.text_config["num_hidden_layers"] - 1
    if "layer_types" in checkpoint.text_config:
        checkpoint.text_config["layer_types"].pop()
    with pytest.raises(ValueError, match=rf"layers\.{layers}\."):
        checkpoint.load()


@every_architecture
def test_the_user_may_cut_layers_off(case):
    ids = random_ids(1, 9)
    depth = {"scale_depth": load_model(case).model.layers[0].scale * 2**0.5} if case.startswith("minicpm") else {}
    cut, whole = load_model(case, num_hidden_layers=2, **depth), load_model(case)
    assert len(cut.text_stack.layers) == 2
    assert_close(*(model(ids, output_hidden_states=True).hidden_states[1] for model in (cut, whole)))


@pytest.mark.parametrize("case", ["mobius-mtp", "openpangu-ultra", "openpangu-pro"])
def test_a_checkpoint_without_its_draft_head_says_what_to_pass(case, checkpoint):
    prefix, key = ("mtp.", "mtp_num_hidden_layers") if case == "mobius-mtp" else ("model.layers.3.", "num_mtp_layers")
    checkpoint.tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(prefix)}
    with pytest.raises(ValueError, match=f"pass `{key}=0`"):
        checkpoint.load()
    checkpoint.assert_exact(checkpoint.load(**{key: 0}))


@every_architecture
def test_other_tasks_load_from_a_language_model(case, tmp_path):
    whole, ids = load_model(case), random_ids(2, 9)
    hidden = whole.model(ids).last_hidden_state
    base = whole.base_class.from_pretrained(REFERENCE / case, dtype=torch.float32)
    base.save_pretrained(tmp_path)
    for model in (base, whole.base_class.from_pretrained(tmp_path)):
        assert_close(model(ids).last_hidden_state, hidden)
    if not whole.config.tie_word_embeddings:
        with pytest.raises(ValueError, match="lm_head"):
            type(whole).from_pretrained(tmp_path)

    classifier_class = getattr(fleetlm, whole.config.auto_classes["AutoModelForSequenceClassification"])
    classifier = classifier_class.from_pretrained(REFERENCE / case, dtype=torch.float32, num_labels=3)
    assert_close(classifier(ids).logits, classifier.score(hidden[:, -1]))


@pytest.mark.parametrize("case", [case for case in ARCHITECTURES if not case.startswith(("gpt-oss", "mistral3"))])
def test_auto_classes_win_over_the_publishers_code(checkpoint, tmp_path):
    checkpoint.config["auto_map"] = {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}
    checkpoint.write()
    checkpoint.assert_exact(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    assert type(transformers.AutoModel.from_pretrained(tmp_path)) is model_class(checkpoint.case).base_class


@pytest.mark.parametrize("case", ["minicpm-moe"])
def test_minicpm_without_a_model_type_and_with_a_duplicate_head(checkpoint):
    checkpoint.config.pop("model_type", None)
    checkpoint.tensors["lm_head.weight"] = checkpoint.tensors["model.embed_tokens.weight"].clone()
    model = checkpoint.load()
    checkpoint.assert_exact(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("case", ["mistral3-image"])
def test_mistral3_under_its_newer_names(checkpoint, tmp_path):
    published = set(checkpoint.tensors)
    checkpoint.tensors = {
        "lm_head.weight" if "lm_head" in name else "model." + name.replace(".model.", "."): tensor
        for name, tensor in checkpoint.tensors.items()
    }
    model = checkpoint.load()
    checkpoint.assert_exact(model)
    model.save_pretrained(tmp_path / "saved")
    assert set(load_file(tmp_path / "saved" / "model.safetensors")) == published


@pytest.mark.parametrize("case", ["mobius-mtp"])
def test_fused_draft_experts(case, checkpoint):
    def stacked(part):
        return torch.stack([checkpoint.tensors.pop(f"{STORED_EXPERTS[case]}{e}.{part}.weight") for e in range(8)])

    checkpoint.tensors[f"{STORED_EXPERTS[case]}gate_up_proj"] = torch.cat([stacked("gate_proj"), stacked("up_proj")], 1)
    checkpoint.tensors[f"{STORED_EXPERTS[case]}down_proj"] = stacked("down_proj")
    _, expected = load_expected(case)
    assert_close(checkpoint.load().draft_logits(expected["input_ids"]), expected["mtp_logits"], 1e-3)


def test_a_model_built_on_the_meta_device_equals_one_built_directly(name, model):
    with torch.device("meta"):
        empty = tiny_class(name)(tiny_config(name))
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    ids = random_ids(1, 20)
    assert_close(empty.eval()(ids).logits, model(ids).logits, 0)


def test_a_new_model_has_no_uninitialised_value(name):
    torch.use_deterministic_algorithms(True)  # Makes `torch.empty` fill with NaN.
    try:
        model = tiny_class(name)(tiny_config(name))
    finally:
        torch.use_deterministic_algorithms(False)
    assert [key for key, tensor in model.state_dict().items() if not tensor.float().isfinite().all()] == []
    assert model(random_ids(1, 9)).logits.std() > 1e-3


@pytest.mark.parametrize("case", ["gpt-oss-mxfp4", "openpangu-pro"])
def test_loading_keeps_frozen_parameters_frozen_and_their_dtype(case):
    model = load_model(case, dtype=torch.bfloat16)
    frozen = {name.split(".", 3)[-1]: p.dtype for name, p in model.named_parameters() if not p.requires_grad}
    packed = {f"mlp.experts.{a}_proj_{b}": torch.uint8 for a in ("gate_up", "down") for b in ("blocks", "scales")}
    pangu = {"embed_tokens.weight": torch.bfloat16, "shared_head.head.weight": torch.bfloat16}
    assert frozen == (packed if case == "gpt-oss-mxfp4" else pangu | {"mlp.e_score_correction_bias": torch.float32})


def test_loading_never_holds_two_copies_of_all_experts(tmp_path, monkeypatch):
    model = tiny_model("minicpm-moe", num_hidden_layers=8, num_experts=8, intermediate_size=256)
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The profiler sees one thread.
    with torch.profiler.profile(profile_memory=True) as profile:
        loaded = type(model).from_pretrained(tmp_path, dtype=torch.float32)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    peak = torch.tensor([event.self_cpu_memory_usage for event in events]).cumsum(0).max()
    mapped = (tmp_path / "model.safetensors").stat().st_size  # The profiler counts the mapped file as memory.
    assert 1 <= (peak - mapped) / loaded.get_memory_footprint() < 1.3


def test_a_quantiser_that_skips_the_experts_is_reported(monkeypatch):
    class LinearsOnly(HfQuantizer):
        is_trainable = False

        def is_serializable(self):
            return False

    settings = QuantizationConfigMixin("linears-only")
    monkeypatch.setitem(AUTO_QUANTIZER_MAPPING, "linears-only", LinearsOnly)
    with pytest.warns(UserWarning, match="LinearsOnly does not quantise stacked experts"):
        load_model("minicpm-moe", quantization_config=settings)


def test_a_generation_config_is_never_passed_over(tmp_path):
    tiny_model("minicpm").save_pretrained(tmp_path)
    path = tmp_path / "generation_config.json"
    path.write_text('{"eos_token_id": [5, 6]}', encoding="utf-8-sig")
    assert tiny_class("minicpm").from_pretrained(tmp_path).generation_config.eos_token_id == [5, 6]
    path.write_text('{"eos_token_id": [5, 6],}')
    with pytest.raises(ValueError, match=r"generation_config\.json is not valid JSON"):
        tiny_class("minicpm").from_pretrained(tmp_path)


def test_folders_with_accents_and_a_byte_order_mark(tmp_path):
    folder = shutil.copytree(REFERENCE / "minicpm-dense", tmp_path / "modèle à moi", copy_function=shutil.copyfile)
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text("\ufeff" + text, encoding="utf-8", newline="\r\n")
    Checkpoint("minicpm-dense", None).assert_exact(
        model_class("minicpm-dense").from_pretrained(folder, dtype="float32")
    )


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["triton", "peft", "trl", "PIL", "diffusers"]))
from tests.cases import ARCHITECTURES, load_expected, load_model

for case in ARCHITECTURES:
    inputs, expected = load_expected(case)
    assert load_model(case).generate(**inputs, max_new_tokens=16).equal(expected["greedy_ids"]), case
"""


def test_every_family_runs_offline_without_triton_or_other_extras():
    root = REFERENCE.parent.parent
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(root / "src")}
    environment.pop("TRITON_INTERPRET", None)
    subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], cwd=root, env=environment, check=True)
