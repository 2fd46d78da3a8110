"""The fixed-size layout of prefill graphs gives what the ordinary one does."""

from types import SimpleNamespace

import pytest
import torch

from fleetlm.modeling.generation.prefill_graphs import PrefillGraphs
from fleetlm.modeling.layers.fixed_tokens import size_class
from fleetlm.modeling.layers.rotary import Rotary
from tests.cases import assert_close, load_model, random_ids
from tests.tiny import tiny_model


@pytest.mark.parametrize("case", ["gpt-oss-bf16", "openpangu-ultra"])
def test_one_size_serves_different_layouts(case, kernel_device, graphs_anywhere, monkeypatch, no_grad):
    model = load_model(case, kernel_device, num_hidden_layers=2)

    def run(ids, mask):
        prefill = model(ids, attention_mask=mask, output_hidden_states=True)
        with monkeypatch.context() as patch:
            patch.setenv("FLEETLM_KERNELS", "torch")
            return [*prefill.hidden_states, model(ids[:, :1], cache=prefill.cache).logits]

    for rows, columns, masked in (
        (1, 33, [0, 9]),
        (2, 25, [0, 1, 2, 30, 49]),
        (1, 40, [0, 1, 2]),  # With the real tokens in one piece, nothing is reordered.
        (2, 17, [0, 33]),
    ):
        ids = random_ids(rows, columns, device=kernel_device)
        mask = torch.ones_like(ids)
        mask.view(-1)[masked] = 0
        with monkeypatch.context() as patch:
            patch.setenv("FLEETLM_KERNELS", "torch")
            patch.setattr(PrefillGraphs, "recorder_for", lambda *_, **__: None)
            expected = run(ids, mask)
        for actual, wanted in zip(run(ids, mask), expected, strict=True):
            assert_close(actual, wanted, 1e-3)
    assert [entry.graph.graph is not None for entry in model.model.prefill_graphs.entries.values()] == [True] * 2


def test_the_last_logits_of_several_rows_come_from_one_graph(graphs_anywhere, monkeypatch, no_grad):
    device = graphs_anywhere
    model = load_model("minicpm-moe", device)
    batches = [random_ids(rows, columns, rows, device) for rows, columns in ((3, 20), (4, 9), (3, 11))]
    masks = [(torch.arange(ids.shape[1]) >= 2 * torch.arange(len(ids))[:, None]).to(device) for ids in batches]
    with monkeypatch.context() as patch:
        patch.setattr(PrefillGraphs, "recorder_for", lambda *_, **__: None)
        expected = [model(ids, mask).logits[:, -1:] for ids, mask in zip(batches, masks, strict=True)]
    for ids, mask, wanted in zip(batches, masks, expected, strict=True):
        assert_close(model(ids, mask, logits_to_keep=1).logits, wanted, 1e-3)
    assert len(model.model.prefill_graphs.entries) == 1


def test_size_classes_waste_little():
    sizes = [size_class(tokens) for tokens in range(1, 8193)]
    assert all(tokens <= size <= max(1.25 * tokens, tokens + 63) for tokens, size in enumerate(sizes, start=1))
    assert len(set(sizes)) < 30


@pytest.mark.parametrize("change", ["hook", "freed weight", "emptied weight", "replaced but kept", "rotary"])
def test_a_change_is_noticed_and_no_graph_reads_freed_weights(change, graphs_anywhere, monkeypatch, no_grad):
    model, ids = load_model("minicpm-dense", graphs_anywhere), random_ids(1, 20, device=graphs_anywhere)
    before = [model(ids).logits for _ in range(3)][-1]
    (entry,) = model.model.prefill_graphs.entries.values()
    replays, weight = [], model.model.layers[1].mlp.down_proj.weight
    monkeypatch.setattr(entry.graph, "graph", SimpleNamespace(replay=lambda: replays.append(1)))
    if change == "hook":
        model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output * 0)
    elif change == "rotary":
        model.model.rotary = Rotary(model.config, interleaved=True)
    else:
        old, weight.data = weight.data, torch.zeros_like(weight)
        if change == "freed weight":
            del old
        elif change == "emptied weight":
            old.untyped_storage().resize_(0)
    after = model(ids).logits
    assert len(replays) == (change in ("hook", "replaced but kept", "rotary"))
    monkeypatch.setattr(PrefillGraphs, "recorder_for", lambda *_, **__: None)
    assert_close(after, model(ids).logits, 1e-3)
    assert not torch.allclose(after, before, atol=1e-2)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_recurrent_layers_replay_and_leave_the_same_cache(
    backend, kernel_device, graphs_anywhere, monkeypatch, no_grad
):
    if backend == "torch" and kernel_device.type == "cuda":
        pytest.skip("The references are never captured.")
    model = tiny_model("mobius").to(kernel_device)

    def run(ids, mask, **options):
        prefill = model(ids, attention_mask=mask, **options)
        with monkeypatch.context() as patch:
            patch.setenv("FLEETLM_KERNELS", "torch")
            return prefill.logits, model(ids[:, :2], cache=prefill.cache).logits

    # Rows shorter than the convolution, one without a real token, and several chunks.
    for seed, lengths in enumerate([(34, 2, 1), (3, 0, 9, 5), (1, 20, 12)]):
        ids = random_ids(len(lengths), max(lengths), seed, kernel_device)
        mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).to(kernel_device)
        ids = ids.masked_fill(~mask, 7)
        options = {"position_ids": random_ids(3 * len(ids), ids.shape[1], seed, kernel_device).view(3, *ids.shape)}
        with monkeypatch.context() as patch:
            patch.setenv("FLEETLM_KERNELS", "torch")
            patch.setattr(PrefillGraphs, "recorder_for", lambda *_, **__: None)
            expected = run(ids, mask, **options)
        monkeypatch.setenv("FLEETLM_KERNELS", backend)
        for actual, wanted in zip(run(ids, mask, **options), expected, strict=True):
            assert_close(actual, wanted, 1e-3)
    (entry,) = model.text_stack.prefill_graphs.entries.values()
    assert entry.graph.graph is not None
