import copy

import accelerate
import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model

import fleetlm
from fleetlm.hub_kernels.backend import recorded_choices
from fleetlm.modeling.generation.session import waits_for_host
from fleetlm.modeling.training.dense_lora import AdaptedLinear, call_linear
from tests.cases import assert_close, load_model, random_ids
from tests.tiny import NAMES, tiny_class, tiny_config, tiny_model
from tests.training.helpers import assert_same_tensors, gradients_of

IDS = random_ids(2, 10)


def adapted(name, **options):
    """With adapters that already change the result."""
    model = tiny_model(name)
    torch.manual_seed(0)
    return get_peft_model(model, model.lora_config(**{"r": 4, "lora_alpha": 2, "init_lora_weights": False} | options))


@pytest.mark.parametrize("name", NAMES)
def test_adapted_reloaded_merged_and_saved_models_are_equal(name, tmp_path):
    model = adapted(name, expert_rank=3)
    gradients = gradients_of(model.train(), model(input_ids=IDS, labels=IDS).loss)
    assert gradients.keys() == {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert all(gradient.any() for gradient in gradients.values())
    expected, base = model.eval()(input_ids=IDS).logits, tiny_model(name)
    with model.disable_adapter():
        assert_close(model(input_ids=IDS).logits, base(IDS).logits)
    assert (expected - base(IDS).logits).abs().max() > 0.1

    model.save_pretrained(tmp_path / "adapter")
    reloaded = PeftModel.from_pretrained(base, tmp_path / "adapter", config=base.lora_config(tmp_path / "adapter"))
    assert_close(reloaded(input_ids=IDS).logits, expected)
    if name == "gpt-oss":
        reloaded.unpack_experts()
    merged = reloaded.merge_and_unload()
    assert_close(merged(IDS).logits, expected)
    merged.save_pretrained(tmp_path / "merged")
    assert_close(tiny_class(name).from_pretrained(tmp_path / "merged")(IDS).logits, expected)


def test_each_bank_has_one_adapter_and_idle_parts_none():
    names = [name for name, _ in adapted("mobius").named_parameters() if "lora_A" in name]
    assert sum(".experts." in name for name in names) == 2 * 2  # banks, matrices
    assert not any(part in name for name in names for part in ("visual", "mtp", "lm_head", "expert_gate"))


@pytest.mark.parametrize(("name", "head"), [("mobius", "mtp.layers.0"), ("openpangu-pro", "model.layers.2")])
def test_a_draft_head_with_a_loss_is_adapted(name, head):
    base = tiny_model(name, mtp_loss_coef=0.1)
    model = get_peft_model(base, base.lora_config()).train()
    gradients = gradients_of(model, model(input_ids=IDS, labels=IDS).loss)
    assert gradients[f"base_model.model.{head}.mlp.experts.lora_B.default.down"].any()


@pytest.mark.parametrize("targets", [["q_proj"], r".*\.q_proj"])
@pytest.mark.parametrize(("expert_rank", "expected"), [(None, {"q_proj", "experts"}), (0, {"q_proj"})])
def test_own_targets_keep_the_experts(targets, expert_rank, expected):
    model = adapted("minicpm-moe", target_modules=targets, expert_rank=expert_rank)
    assert {name.rpartition(".")[2] for name in model.targeted_module_names} == expected


def test_own_targets_leave_an_idle_draft_head_alone():
    model = adapted("openpangu-ultra", target_modules=["embed_tokens", "o_proj"], expert_rank=0)
    layers = [f"model.layers.{index}.self_attn.o_proj" for index in range(2)]
    assert model.targeted_module_names == ["model.embed_tokens", *layers]


@pytest.mark.parametrize(("family", "rank"), [("InternS2MobiusForCausalLM", 4), ("GptOssForCausalLM", 16)])
def test_default_expert_rank_at_full_size(family, rank):
    model_class = getattr(fleetlm, family)
    with torch.device("meta"):
        config = model_class(model_class.config_class()).lora_config(r=16, lora_alpha=32)
    assert (config.rank_pattern.get("experts", 16), config.alpha_pattern.get("experts", 32)) == (rank, 2 * rank)


def test_merging_into_packed_experts_raises_and_loses_nothing():
    model = adapted("gpt-oss")
    expected = model(input_ids=IDS).logits
    with pytest.raises(ValueError, match="unpack_experts"):
        model.merge_and_unload()
    assert_close(model(input_ids=IDS).logits, expected)
    model.unpack_experts()
    assert_close(model.merge_and_unload()(IDS).logits, expected)


@pytest.mark.parametrize("name", ["openpangu-embedded", "gpt-oss", "mobius"])
def test_peft_cannot_rewrite_a_checkpoint_that_is_offloaded_to_disk(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapted(name).save_pretrained("adapter")
    tiny_model(name).save_pretrained("base")
    stored = (tmp_path / "base/model.safetensors").read_bytes()
    placement = {"max_memory": {"cpu": "70KB"}, "offload_folder": "offload"}
    base = tiny_class(name).from_pretrained("base", device_map="auto", **placement)
    with pytest.raises(ValueError, match="offloaded"):
        PeftModel.from_pretrained(base, "adapter", config=base.lora_config("adapter"), **placement)
    assert (tmp_path / "base/model.safetensors").read_bytes() == stored


@pytest.mark.parametrize("name", ["minicpm", "mobius"])
def test_adapters_go_on_before_offloading(name):
    base = accelerate.cpu_offload(tiny_model(name), torch.device("cpu"))
    with pytest.raises(ValueError, match="offloaded"):
        get_peft_model(base, base.lora_config())
    model = adapted(name)
    expected = model(input_ids=IDS).logits
    assert_close(accelerate.cpu_offload(model, torch.device("cpu"))(input_ids=IDS).logits, expected)


@pytest.mark.parametrize("target", ["down_proj", "1.mlp.experts.gate_up_proj"])
def test_target_parameters_on_packed_experts_raise(target):
    with pytest.raises(ValueError, match="packed"):
        get_peft_model(tiny_model("gpt-oss"), LoraConfig(target_modules="all-linear", target_parameters=[target]))


def test_a_config_that_skips_the_experts_is_reported(warnings_logged):
    adapted("minicpm-moe", expert_rank=0)
    get_peft_model(tiny_model("minicpm"), LoraConfig(target_modules="all-linear"))
    assert not warnings_logged
    get_peft_model(tiny_model("minicpm-moe"), LoraConfig(target_modules="all-linear"))
    assert "routed experts" in warnings_logged[0]


def test_frozen_packed_weights_are_reported(warnings_logged):
    adapted("gpt-oss").train()
    tiny_model("gpt-oss").dequantize().train()
    assert not warnings_logged
    tiny_model("gpt-oss").train()
    assert "frozen" in warnings_logged[0]


def test_prompt_tuning_sees_scaled_embeddings():
    base, virtual = tiny_model("minicpm"), IDS[:1, :3]
    expected = base(torch.cat([virtual.expand(2, -1), IDS], dim=1)).logits
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, prompt_tuning_init="SAMPLE_VOCAB")
    model = get_peft_model(base, config)
    model.prompt_encoder["default"].embedding.weight.data = base.text_stack.embed(virtual)[0]
    assert_close(model(input_ids=IDS).logits, expected)
    assert torch.equal(model.generate(input_ids=IDS, max_new_tokens=1)[:, -1], expected[:, -1].argmax(-1))


def test_two_adapters_merge_and_unmerge():
    model = adapted("mobius")
    first = model(input_ids=IDS).logits
    model.add_adapter("second", model.lora_config(r=2, init_lora_weights=False, use_rslora=True))
    assert_close(model(input_ids=IDS).logits, first)
    model.base_model.set_adapter(["default", "second"])
    both = model(input_ids=IDS).logits
    model.merge_adapter(safe_merge=True)
    assert_close(model(input_ids=IDS).logits, both)
    model.unmerge_adapter()
    model.set_adapter("default")
    model.delete_adapter("second")
    assert_close(model(input_ids=IDS).logits, first)


@pytest.mark.parametrize("name", ["mobius", "gpt-oss"])
def test_plain_target_parameters(name):
    base = tiny_model(name, quantization_config=...)
    before = base(IDS).logits
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(base, LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False))
    expected = model(input_ids=IDS).logits
    assert (expected - before).abs().max() > 0.1
    assert any(gradient.any() for gradient in gradients_of(model, expected.square().mean()).values())
    assert_close(model.merge_and_unload()(IDS).logits, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"use_dora": True}, "use_dora"), ({"init_lora_weights": "pissa"}, "pissa"), ({"expert_rank": -1}, "expert_rank")],
)
def test_unsupported_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tiny_model("minicpm-moe").lora_config(**options)


def test_a_head_with_an_adapter_is_trained():
    model = adapted("openpangu-embedded", target_modules=["lm_head"]).train()
    logits = model(input_ids=IDS).logits
    expected = gradients_of(model, torch.nn.functional.cross_entropy(logits[:, :-1].mT, IDS[:, 1:]))
    assert_same_tensors(gradients_of(model, model(input_ids=IDS, labels=IDS).loss), expected)


def test_a_classifier_trains_its_head_beside_the_adapters():
    base = fleetlm.MiniCPMForSequenceClassification(tiny_config("minicpm-moe"))
    model = get_peft_model(base, base.lora_config())
    names = " ".join(gradients_of(model, model(input_ids=IDS, labels=torch.tensor([0, 1])).loss))
    assert "score.modules_to_save" in names and "experts.lora_B" in names


def test_a_checkpoint_does_not_repeat_its_last_product(monkeypatch):
    model = load_model("minicpm-dense")
    model.activation_checkpointing_enable()
    model, calls, forward = get_peft_model(model, model.lora_config(r=2)).train(), [], AdaptedLinear.forward
    monkeypatch.setattr(AdaptedLinear, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    ids = random_ids(1, 6)
    model(ids, labels=ids).loss.backward()
    assert len(calls) == 3 * (7 + 6)  # three layers of seven projections


@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.5}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_dense_adapters_equal_pefts_own_forward(options):
    layer = adapted("openpangu-embedded", **options).train().get_base_model().model.layers[0].self_attn.o_proj
    x, residual = torch.randn(2, 5, 32, requires_grad=True), torch.randn(2, 5, 32)
    results = []
    for run in (lambda: residual + 0.5 * layer(x), lambda: call_linear(layer, x, residual, 0.5)):
        torch.manual_seed(0)
        x.grad, out = None, run()
        results.append(gradients_of(layer, out.square().mean()) | {"x": x.grad, "out": out})
    assert_same_tensors(*results)


@pytest.mark.parametrize("name", ["gpt-oss", "mobius"])
def test_unmerged_adapters_generate_as_merged_ones(name):
    model, options = adapted(name), {"max_new_tokens": 4, "do_sample": False}
    merged = copy.deepcopy(model)
    if name == "gpt-oss":
        merged.unpack_experts()
    assert torch.equal(model.generate(input_ids=IDS, **options), merged.merge_and_unload().generate(IDS, **options))


def test_a_step_with_expert_adapters_can_be_captured(kernel_device):
    experts = adapted("gpt-oss").to(kernel_device).get_base_model().model.layers[0].mlp.experts
    ids, weights = torch.tensor([[0, 3]], device=kernel_device), torch.ones(1, 2, device=kernel_device)
    with torch.no_grad(), recorded_choices() as choices:
        experts(torch.ones(1, 32, device=kernel_device), ids, weights)
    assert "experts" in choices and waits_for_host(choices) is None
