"""The fixed-size layout of prefill graphs gives what the ordinary one does."""

import pytest
import torch

from fleetlm.modeling.generation.prefill_graphs import PrefillGraphs
from fleetlm.modeling.layers.fixed_tokens import size_class
from tests.cases import assert_close, load_model, random_ids


class Rerunning:
    """Stands in for CUDA graphs on a CPU."""

    memory_budget = 1 << 30

    def capture(self, work):
        return type("Graph", (), {"replay": staticmethod(work)})


@pytest.mark.parametrize("case", ["gpt-oss-bf16", "openpangu-ultra"])
def test_one_size_serves_different_layouts(case, kernel_device, monkeypatch, no_grad):
    model, recorder = load_model(case, kernel_device, num_hidden_layers=2), Rerunning()
    if kernel_device.type == "cpu":
        monkeypatch.setattr(PrefillGraphs, "recorder_for", lambda self, stack: recorder)

    def run(ids, mask):
        prefill = model(ids, attention_mask=mask, output_hidden_states=True)
        with monkeypatch.context() as patch:
            patch.setenv("FLEETLM_KERNELS", "torch")
            return [*prefill.hidden_states, model(ids[:, :1], cache=prefill.cache).logits]

    for rows, columns, masked in ((1, 33, [0]), (2, 25, [0, 1, 2, 30, 49])):
        ids = random_ids(rows, columns, device=kernel_device)
        mask = torch.ones_like(ids)
        mask.view(-1)[masked] = 0
        with monkeypatch.context() as patch:
            patch.setenv("FLEETLM_KERNELS", "torch")
            patch.setattr(PrefillGraphs, "recorder_for", lambda self, stack: None)
            expected = run(ids, mask)
        for actual, wanted in zip(run(ids, mask), expected, strict=True):
            assert_close(actual, wanted, 1e-3)
    (entry,) = model.model.prefill_graphs.entries.values()
    assert entry.graph.graph is not None


def test_the_last_logits_of_several_rows_come_from_one_graph(monkeypatch, no_grad):
    device, recorder = "cuda" if torch.cuda.is_available() else "cpu", Rerunning()
    model = load_model("minicpm-moe", device)
    batches = [random_ids(rows, columns, rows, device) for rows, columns in ((3, 20), (4, 9), (3, 11))]
    masks = [(torch.arange(ids.shape[1]) >= 2 * torch.arange(len(ids))[:, None]).to(device) for ids in batches]
    with monkeypatch.context() as patch:
        patch.setattr(PrefillGraphs, "recorder_for", lambda self, stack: None)
        expected = [model(ids, mask).logits[:, -1:] for ids, mask in zip(batches, masks, strict=True)]
    if device == "cpu":
        monkeypatch.setattr(PrefillGraphs, "recorder_for", lambda self, stack: recorder)
    for ids, mask, wanted in zip(batches, masks, expected, strict=True):
        assert_close(model(ids, mask, logits_to_keep=1).logits, wanted, 1e-3)
    assert len(model.model.prefill_graphs.entries) == 1


def test_size_classes_waste_little():
    sizes = [size_class(tokens) for tokens in range(1, 8193)]
    assert all(tokens <= size <= max(1.25 * tokens, tokens + 63) for tokens, size in enumerate(sizes, start=1))
    assert len(set(sizes)) < 30
