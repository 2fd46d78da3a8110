"""A model split between the GPU and the host gives the tokens of the whole one."""

import gc
import os

import pytest
import torch

from fleetlm.modeling.placement import device_plan, partial_experts
from tests.cases import REFERENCE, assert_close, load_expected, load_model, model_class

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("case", ["mobius-text", "gpt-oss-mxfp4"])
def test_gpu_and_host_give_the_same_tokens(case, monkeypatch):
    monkeypatch.setattr(device_plan, "MOVED_BYTES", 0)  # The room kept for transfers exceeds these models.
    whole = load_model(case, "cuda")
    memory = {0: int(whole.get_memory_footprint() * 0.7), "cpu": "1GB"}
    split = model_class(case).from_pretrained(
        REFERENCE / case, dtype=torch.float32, device_map="auto", max_memory=memory
    )
    assert set(split.hf_device_map.values()) == {0, "cpu"}
    split.generation_config.eos_token_id = None
    inputs, expected = load_expected(case, "cuda")
    assert_close(split(**inputs).logits, expected["logits"], 1e-3)
    tokens = split.generate(**inputs, max_new_tokens=16, do_sample=False)
    assert torch.equal(tokens, whole.generate(**inputs, max_new_tokens=16, do_sample=False))
    assert torch.equal(tokens, expected["greedy_ids"])


@pytest.mark.parametrize("is_locked", [False, True])
def test_bank_in_host_memory_keeps_the_kernels(is_locked, monkeypatch):
    monkeypatch.setattr(partial_experts, "DIRECT_BYTES", 0 if is_locked else 1 << 30)
    case, stack = "mobius-text", "model.language_model"
    names = ["embed_tokens", "layers", "norm", "meta_mlp.0", "meta_mlp.1.gate", "meta_mlp.2", "meta_mlp.3"]
    device_map = dict.fromkeys(["lm_head", "mtp", "model.visual", *(f"{stack}.{name}" for name in names)], 0)
    device_map[f"{stack}.meta_mlp.1.experts"] = "cpu"
    split = model_class(case).from_pretrained(REFERENCE / case, dtype=torch.float32, device_map=device_map)
    split.generation_config.eos_token_id = None
    inputs, expected = load_expected(case, "cuda")
    assert torch.equal(split.generate(**inputs, max_new_tokens=16, do_sample=False), expected["greedy_ids"])
    report = split.kernel_report()
    assert [report[op] for op in ("experts", "attention_step", "delta_step")] == ["triton"] * 3
    assert report["decoding"].startswith("not captured")
    stored = split.text_stack.meta_mlp[1].experts._hf_hook.weights_map["down_proj"]
    assert stored.is_pinned() == is_locked
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    assert not stored.is_pinned()
    assert torch.equal(split.generate(**inputs, max_new_tokens=16, do_sample=False), expected["greedy_ids"])
    assert stored.is_pinned() == is_locked
    del split
    gc.collect()
    assert not stored.is_pinned()


def test_memory_that_cannot_be_locked_leaves_the_gpu_working():
    taken = torch.zeros(1 << 20, pin_memory=True)  # CUDA refuses to lock it twice.
    assert not partial_experts.page_locked(taken, torch.nn.Identity(), torch.device("cuda"))
    assert torch.ones(3, device="cuda").sum() == 3
