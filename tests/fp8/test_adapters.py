"""LoRA on FP8 weights behaves as it does on their decoded values."""

import pytest
import torch
from peft import HRAConfig, KasaConfig, LoraConfig, OFTConfig, PeftModel, get_peft_model
from trl.trainer.utils import add_fused_lm_head

from tests.cases import assert_close, random_ids
from tests.conversion.folders import load, read_weights
from tests.fp8.checkpoints import PROJECTIONS, fp8_values

IDS = random_ids(2, 9)


def adapted(folder, make_config):
    model = load(folder)
    torch.manual_seed(0)
    return get_peft_model(model, make_config(model))


def trained(folder, make_config):
    model = adapted(folder, make_config).train()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.5)
    for _ in range(2):
        optimizer.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    return model.eval()


@pytest.mark.parametrize("case", ["minicpm-moe", "mobius-mtp", "gpt-oss-bf16", "openpangu-ultra"])
def test_train_save_reload_and_merge(case, folders, tmp_path):
    packed, decoded = folders(case)
    model, wide = (trained(folder, lambda model: model.lora_config(r=4)) for folder in (packed, decoded))
    expected, base = wide(IDS).logits, load(packed)
    assert (expected - base(IDS).logits).abs().max() > 0.05
    assert any(p.grad.any() for name, p in model.named_parameters() if ".experts.lora_B" in name)
    assert_close(model(IDS).logits, expected, 1e-3)

    model.save_pretrained(tmp_path / "adapter")
    model = PeftModel.from_pretrained(base, tmp_path / "adapter", config=base.lora_config(tmp_path / "adapter"))
    with pytest.raises(ValueError, match=r"dequantize\(\)"):
        model.merge_and_unload()
    assert_close(model(IDS).logits, expected, 1e-3)
    model.dequantize()
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(load(tmp_path / "merged")(IDS).logits, expected, 1e-3)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_pefts_own_config_works_and_cannot_lose_an_update(options, safe_merge, folders):
    packed, decoded = folders("minicpm-dense")
    model, wide = (
        trained(folder, lambda _: LoraConfig(target_modules="all-linear", **options)) for folder in (packed, decoded)
    )
    expected = wide(IDS).logits
    assert_close(model(IDS).logits, expected, 1e-3)
    with pytest.raises(ValueError, match=r"dequantize\(\)"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert fp8_values(model.parameters())
    assert_close(model(IDS).logits, expected, 1e-3)
    model.dequantize()
    assert_close(model.merge_and_unload(safe_merge=safe_merge)(IDS).logits, expected, 1e-3)


@pytest.mark.parametrize(
    "make_config",
    [
        lambda model: model.lora_config(init_lora_weights="orthogonal"),
        lambda model: model.lora_config(init_lora_weights="pissa"),
        lambda _: LoraConfig(target_modules=["q_proj"], init_lora_weights="orthogonal"),
        lambda _: LoraConfig(target_modules=["q_proj"], kasa_config=KasaConfig()),
        lambda _: LoraConfig(target_modules=["q_proj"], modules_to_save=["down_proj"]),
        lambda _: OFTConfig(target_modules=["q_proj"], oft_block_size=8),
        lambda _: HRAConfig(target_modules=["q_proj"]),
    ],
)
def test_what_would_misread_the_weights_needs_them_unpacked(make_config, folders):
    packed, _ = folders("minicpm-dense")
    with pytest.raises(ValueError, match=r"dequantize\(\)"):
        adapted(packed, make_config)
    model = load(packed).dequantize()
    assert get_peft_model(model, make_config(model))(IDS).logits.isfinite().all()


def test_target_parameters_are_refused_rather_than_left_untrained(folders):
    config = LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.raises(ValueError, match="lora_config"):
        adapted(folders("minicpm-moe")[0], lambda _: config)(IDS)


def test_transformers_loads_an_adapter_onto_packed_weights(folders, tmp_path):
    packed, _ = folders("minicpm-dense")
    tuned = trained(packed, lambda model: model.lora_config())
    tuned.save_pretrained(tmp_path)
    model = load(packed)
    model.load_adapter(tmp_path)
    assert_close(model(IDS).logits, tuned(IDS).logits)


def test_trl_gets_the_values_of_a_packed_head(folders):
    packed, decoded = folders("openpangu-embedded", names=rf"{PROJECTIONS}|lm_head\.weight$")
    model = load(packed)
    add_fused_lm_head(model)
    assert_close(model.train()(IDS, labels=IDS, fused_lm_head=True).loss, load(decoded)(IDS, labels=IDS).loss)


def test_a_trainer_can_resume_from_the_published_names(folders):
    packed, decoded = folders("minicpm-moe")
    model = load(packed)
    for name, parameter in model.named_parameters():
        if "experts" in name:
            parameter.view(torch.uint8).zero_()
    model.load_state_dict(read_weights(packed), strict=False)
    assert_close(model(IDS).logits, load(decoded)(IDS).logits)
