"""Compiling ahead never stands in a generation's way. What it compiles is checked in kernels/test_compile.py."""

import pytest
import torch

from fleetlm.hub_kernels import ahead
from fleetlm.modeling.generation import rehearsal
from tests.tiny import tiny_model

CPU = torch.device("cpu")


@pytest.fixture
def attempts(monkeypatch):
    """Runs the weightless model on the references, and notes how that ends."""
    outcomes = []

    def run_as_it_is(work, description, device):
        outcomes.append("failed")
        work()
        outcomes[-1] = "ran"

    monkeypatch.setattr(ahead, "compile_ahead", run_as_it_is)
    monkeypatch.setattr(rehearsal, "MIN_WIDTH", 0)
    monkeypatch.setattr(rehearsal, "LENGTHS", (1, 3))
    return outcomes


def test_a_model_that_cannot_run_without_weights_is_left_as_it_was(attempts, no_grad):
    model, ids = tiny_model("minicpm-moe"), torch.tensor([[5, 6, 7]])
    expected = model(ids).logits
    rehearsal.rehearse(model.model, 1, CPU)
    assert attempts == ["failed"] and torch.equal(model(ids).logits, expected)


def test_kernels_of_other_origin_get_no_meta_tensors(attempts):
    experts, attention = tiny_model("minicpm-moe"), tiny_model("minicpm")
    experts.set_experts_implementation("grouped_mm")
    attention.config._attn_implementation = "kernels-community/flash-attn3"
    for model in (experts, attention):
        rehearsal.rehearse(model.model, 1, CPU)
    assert attempts == []
