"""Graphs are reused, never go stale, and leave with their model."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
from peft import LoraConfig, get_peft_model
from transformers import GenerationMixin

from benchmarks.models import build_ours
from fleetlm.modeling.generation.capture import GraphRecorder
from tests.cases import ARCHITECTURES, load_expected, load_model, random_ids


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], GraphRecorder.capture

    def count_decode_graphs(self, work):
        made.extend([work] if "DecodeLoop" in work.__qualname__ else [])
        return capture(self, work)

    monkeypatch.setattr(GraphRecorder, "capture", count_decode_graphs)
    return made


def generate(model, columns=12, rows=1, seed=0, tokens=10, **options):
    ids = random_ids(rows, columns, seed, "cuda")
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options)


def assert_matches_stock_loop(model):
    assert torch.equal(generate(model), generate(model, custom_generate=GenerationMixin._sample))


@pytest.mark.parametrize("case", ARCHITECTURES)
def test_one_graph_serves_all_lengths(case, captures):
    model = load_model(case, "cuda")
    assert set(model.kernel_report().values()) == {"triton", "captured"}
    for columns in (20, 11, 15):
        generate(model, columns)
    assert len(captures) == 1


@pytest.mark.parametrize("preset", ["minicpm4-0.5b", "gpt-oss-20b"])
def test_after_the_first_call_no_prompt_length_compiles(preset, monkeypatch):
    model, compiled = build_ours(preset, num_hidden_layers=3, vocab_size=8192), []
    generate(model, 300)
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda src, cache_hit, **_: cache_hit or compiled.append(src.name)
    )
    for columns in (1, 2, 11, 64, 65, 150, 1000, 4096, 9000):
        generate(model, columns)
    assert compiled == []


def test_decoding_after_an_image_is_captured(captures):
    inputs, expected = load_expected("mobius-image", "cuda")
    assert torch.equal(load_model("mobius-image", "cuda").generate(**inputs, max_new_tokens=16), expected["greedy_ids"])
    assert len(captures) == 1


def test_graphs_follow_changes_to_the_model(captures):
    model = load_model("minicpm-dense", "cuda")
    seen = [generate(model)]

    def assert_changed_and_right(model):
        assert_matches_stock_loop(model)
        assert not torch.equal(generate(model), seen[-1])
        seen.append(generate(model))

    for assign in (False, True):
        state = {name: weight + 0.2 * torch.randn_like(weight) for name, weight in model.state_dict().items()}
        model.load_state_dict(state, assign=assign)
        assert_changed_and_right(model)
    assert_matches_stock_loop(model.cpu().cuda())
    model.resize_token_embeddings(300)
    assert_matches_stock_loop(model)

    adapted = get_peft_model(
        model, LoraConfig(r=4, lora_alpha=64, target_modules="all-linear", init_lora_weights=False)
    )
    before = len(captures)
    assert_changed_and_right(adapted.eval())
    assert len(captures) == before + 1
    with adapted.disable_adapter():
        assert_changed_and_right(adapted)
    assert_changed_and_right(adapted.merge_and_unload())


@pytest.mark.parametrize("case", ["gpt-oss-mxfp4", "mobius-mtp"])
def test_unmerged_expert_adapters_decode_from_a_graph(case, captures):
    model = load_model(case, "cuda")
    before = generate(model)
    adapted = get_peft_model(model, model.lora_config(r=4, lora_alpha=64, init_lora_weights=False)).eval()
    assert_matches_stock_loop(adapted)
    assert len(captures) == 2 and not torch.equal(generate(adapted), before)


def test_a_capture_leaves_the_random_numbers_of_a_running_graph_alone():
    recorder, drawn = GraphRecorder(torch.device("cuda", 0)), torch.zeros(64, device="cuda")

    def draw_late():
        torch.cuda._sleep(200_000_000)
        drawn.uniform_()

    torch.manual_seed(0)
    expected = [torch.rand_like(drawn) for _ in range(2)][1]
    graph = recorder.capture(draw_late)
    torch.manual_seed(0)
    torch.rand_like(drawn)
    graph.replay()
    recorder.capture(draw_late)
    assert torch.equal(drawn, expected)


def test_inference_mode_may_come_and_go():
    model = load_model("minicpm-dense", "cuda")
    with torch.inference_mode():
        expected = [generate(model) for _ in range(2)]
    assert all(torch.equal(generate(model), tokens) for tokens in expected)


def test_a_hook_added_later_fires_on_every_step():
    model, calls = load_model("minicpm-dense", "cuda"), []
    generate(model)
    model.model.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    generate(model, tokens=7)
    assert len(calls) == 7
    assert "hooked" in model.kernel_report()["decoding"]


def test_memory_is_freed_with_the_model():
    generate(load_model("mobius-mtp", "cuda"))  # cuBLAS keeps its workspace.
    gc.collect()
    before = torch.cuda.memory_allocated()
    generate(load_model("mobius-mtp", "cuda"))
    gc.collect()
    assert torch.cuda.memory_allocated() == before


def test_the_call_after_an_error_works():
    model = load_model("gpt-oss-mxfp4", "cuda")
    expected = generate(model)
    with pytest.raises(ValueError, match="vocabulary"):
        model.generate(torch.tensor([[5, 9999]], device="cuda"), max_new_tokens=2)

    def exhaust_memory(ids, scores):
        return torch.empty(1 << 40, device="cuda") if ids.shape[1] > 14 else scores

    with pytest.raises(torch.OutOfMemoryError):
        generate(model, logits_processor=[exhaust_memory])
    assert torch.equal(generate(model), expected)


def test_decoding_goes_on_without_memory_for_a_graph(monkeypatch):
    model, capture = load_model("minicpm-dense", "cuda"), GraphRecorder.capture

    def exhaust_memory():
        torch.zeros(1, device="cuda").new_empty(1 << 40)

    monkeypatch.setattr(GraphRecorder, "capture", lambda self, work: capture(self, exhaust_memory))
    assert_matches_stock_loop(model)
    monkeypatch.undo()
    assert_matches_stock_loop(load_model("minicpm-dense", "cuda"))


def test_a_thousand_calls_from_three_threads_equal_serial_ones():
    model, draw = load_model("gpt-oss-mxfp4", "cuda", torch.bfloat16), random.Random(0)
    calls = [(draw.randint(1, 300), draw.choice([1, 1, 2, 5]), seed, draw.randint(1, 12)) for seed in range(100)]
    serial = [generate(model, *call) for call in calls]
    reserved = []
    with ThreadPoolExecutor(3) as pool:
        for _ in range(10):
            assert all(map(torch.equal, pool.map(lambda call: generate(model, *call), calls), serial))
            reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[2] + (16 << 20)
