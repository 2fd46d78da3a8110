"""Offloaded models equal whole ones, and offloaded experts move only as they are chosen."""

import accelerate
import pytest
import torch
from accelerate.hooks import attach_align_device_hook
from accelerate.utils import OffloadedWeightsLoader
from safetensors.torch import load_file

from fleetlm.hub_kernels.backend import recorded_choices
from fleetlm.modeling.placement import partial_experts
from tests.cases import ARCHITECTURES, REFERENCE, assert_close, load_expected, load_model, model_class, random_ids
from tests.tiny import WITH_DRAFT_HEAD, tiny_model

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:Attempting to save")]


def load_placed(case, folder, device_map, **options):
    arguments = {"dtype": torch.float32, "device_map": device_map, "offload_folder": folder / "offload", **options}
    model = model_class(case).from_pretrained(REFERENCE / case, **arguments)
    model.generation_config.eos_token_id = None
    return model


def stored_tensors(folder):
    return {
        name: tensor
        for path in folder.glob("model*.safetensors")
        for name, tensor in load_file(path).items()
        if "inv_freq" not in name
    }


@pytest.mark.parametrize("placement", ["all on disk", "auto"])
@pytest.mark.parametrize("case", [*ARCHITECTURES, "mobius-image", "mistral3-image"])
def test_offloaded_model_runs_generates_and_saves(case, placement, tmp_path):
    if placement == "auto":
        memory = int(load_model(case).get_memory_footprint() * 0.7)
        model = load_placed(case, tmp_path, "auto", max_memory={"cpu": memory})
        assert set(model.hf_device_map.values()) == {"cpu", "disk"}
    else:
        model = load_placed(case, tmp_path, {"": "disk"})
    inputs, expected = load_expected(case)
    assert_close(model(**inputs).logits, expected["logits"], 1e-3)
    assert torch.equal(model.generate(**inputs, max_new_tokens=3), expected["greedy_ids"][:, :-13])

    model.save_pretrained(tmp_path / "saved", max_shard_size="200KB")
    saved, published = stored_tensors(tmp_path / "saved"), stored_tensors(REFERENCE / case)
    assert saved.keys() == published.keys()
    assert all(torch.equal(saved[name], tensor.to(saved[name].dtype)) for name, tensor in published.items())


@pytest.mark.parametrize("name", ["minicpm", "mistral3", "mobius"])
@pytest.mark.parametrize("embeddings", ["cpu", "disk"])
def test_tied_head(name, embeddings, tmp_path):
    whole = tiny_model(name, tie_word_embeddings=True)
    whole.save_pretrained(tmp_path / "whole")
    stack = next(path for path, module in whole.named_modules() if module is whole.text_stack)
    device_map = {path: "cpu" for path, _ in whole.named_children() if path != "model"}
    device_map |= {
        f"model.{path}": "cpu" for path, child in whole.model.named_children() if child is not whole.text_stack
    }
    device_map |= {f"{stack}.{path}": "disk" for path, _ in whole.text_stack.named_children()}
    device_map |= {f"{stack}.embed_tokens": embeddings, "lm_head": embeddings}
    placed = type(whole).from_pretrained(tmp_path / "whole", device_map=device_map, offload_folder=tmp_path / "offload")
    ids = random_ids(2, 9)
    assert_close(placed(ids).logits, whole(ids).logits)

    placed.save_pretrained(tmp_path / "again")
    again = type(whole).from_pretrained(tmp_path / "again")
    assert again.lm_head.weight is again.get_input_embeddings().weight
    assert_close(again(ids).logits, whole(ids).logits)


@pytest.mark.parametrize("name", WITH_DRAFT_HEAD)
def test_offloaded_draft_head(name):
    model, ids = tiny_model(name), random_ids(1, 9)
    logits, tokens = model.draft_logits(ids), model.generate(ids, max_new_tokens=5)
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert_close(model.draft_logits(ids), logits)
    assert torch.equal(model.generate(ids, max_new_tokens=5, use_mtp=True), tokens)


def test_encoder_offloaded_layer_by_layer():
    expected = load_file(REFERENCE / "mistral3-encoder" / "expected.safetensors")
    model = accelerate.cpu_offload(load_model("mistral3-encoder", encoder_layers=2), torch.device("cpu"))
    present = []
    for block in model.text_stack.layers:
        block.mlp.register_forward_hook(lambda *_: present.extend(not p.is_meta for p in model.parameters()))
    outputs = model(expected["input_ids"], attention_mask=expected["attention_mask"], output_hidden_states=[1, 2])
    assert_close(torch.stack(outputs.hidden_states[1:3]), expected["hidden_states"][1:3], 1e-3)
    assert present and not any(present)


@pytest.fixture
def moves(monkeypatch):
    """The experts of each transfer."""
    seen, fetch = [], partial_experts._fetch
    monkeypatch.setattr(partial_experts, "_fetch", lambda *args: seen.append(args[1].tolist()) or fetch(*args))
    return seen


def test_bank_on_disk_moves_only_the_chosen_experts(moves, monkeypatch, tmp_path):
    model, ids = load_placed("mobius-text", tmp_path, {"": "disk"}), random_ids(1, 1)
    whole_reads, read = [], OffloadedWeightsLoader.__getitem__
    monkeypatch.setattr(OffloadedWeightsLoader, "__getitem__", lambda *args: whole_reads.append(args[1]) or read(*args))
    router_logits = model(ids, output_router_logits=True).router_logits
    top_k = model.config.text_config.num_experts_per_tok
    assert moves == [sorted(logits[0].topk(top_k).indices.tolist()) for logits in router_logits]
    assert whole_reads and not any(".experts." in name for name in whole_reads)


@pytest.mark.parametrize("name", ["mobius", "gpt-oss"])
def test_long_prompt_moves_a_few_experts_at_a_time(name, moves, monkeypatch):
    model, ids = tiny_model(name), random_ids(2, 20)
    expected = model(ids).logits
    experts = next(module for path, module in model.named_modules() if path.endswith(".experts"))
    monkeypatch.setattr(partial_experts, "MOVED_BYTES", 3 * sum(stack[0].nbytes for stack in experts.parameters()))
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert_close(model(ids).logits, expected)
    assert max(map(len, moves)) == 3
    assert len(moves) > model.text_stack.depth


def test_experts_travel_in_pieces(monkeypatch):
    model, ids = tiny_model("mobius"), random_ids(1, 3)
    expected = model(ids).logits
    monkeypatch.setattr(partial_experts, "STAGED_BYTES", 3 * model.text_stack.meta_mlp[0].experts.down_proj[0].nbytes)
    assert_close(accelerate.cpu_offload(model, torch.device("cpu"))(ids).logits, expected)


def test_hook_on_offloaded_experts_still_runs():
    model, ids = tiny_model("minicpm-moe"), random_ids(1, 5)
    model.model.layers[0].mlp.experts.register_forward_hook(lambda module, args, output: 2 * output)
    expected = model(ids).logits
    assert_close(accelerate.cpu_offload(model, torch.device("cpu"))(ids).logits, expected)


def test_adapters_on_offloaded_experts(moves):
    peft = pytest.importorskip("peft")
    model, ids = tiny_model("mobius"), random_ids(1, 5)
    plain = model(ids).logits
    torch.manual_seed(0)
    expected = peft.get_peft_model(model, model.lora_config(r=2, init_lora_weights=False))(ids).logits
    for bank in model.text_stack.meta_mlp:
        attach_align_device_hook(bank.experts.base_layer, torch.device("cpu"), offload=True)
    assert_close(model(ids).logits, expected)
    assert moves and not torch.allclose(plain, expected, atol=1e-2)


def test_split_model_keeps_its_kernels(kernel_device, tmp_path):
    whole, ids = tiny_model("mobius", num_hidden_layers=2), random_ids(1, 2, device=kernel_device)
    whole.save_pretrained(tmp_path)
    main, stack = kernel_device.type, "model.language_model"
    device_map = dict.fromkeys(["lm_head", "mtp", "model.visual"], main)
    device_map |= {
        f"{stack}.{name}": main for name in ("embed_tokens", "layers", "norm", "meta_mlp.0", "meta_mlp.1.gate")
    }
    split = type(whole).from_pretrained(tmp_path, device_map=device_map | {f"{stack}.meta_mlp.1.experts": "disk"})
    with recorded_choices() as choices:
        logits = split(ids).logits
    assert {"experts", "projection", "attention"} <= choices.keys()
    assert set(choices.values()) == {"triton"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLEETLM_KERNELS", "torch")
        assert_close(logits.cpu(), whole(ids.cpu()).logits)
