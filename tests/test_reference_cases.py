"""Every architecture against its authors' outputs, on the plain path."""

import pytest
import torch
from safetensors.torch import load_file

from tests.cases import CASES, REFERENCE, assert_close, load_expected, load_model

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("case", CASES)
def test_logits_and_greedy_ids(case, attention):
    model = load_model(case, attn_implementation=attention)
    inputs, expected = load_expected(case)
    assert_close(model(**inputs).logits, expected["logits"], 1e-3)
    assert torch.equal(model.generate(**inputs, max_new_tokens=16, do_sample=False), expected["greedy_ids"])


@pytest.mark.parametrize("file", ["expected", "expected_right_padded"])
def test_encoder_hidden_states_at_padded_positions_too(file):
    expected = load_file(REFERENCE / "mistral3-encoder" / f"{file}.safetensors")
    model = load_model("mistral3-encoder")
    outputs = model(expected["input_ids"], attention_mask=expected["attention_mask"], output_hidden_states=True)
    assert_close(torch.stack(outputs.hidden_states), expected["hidden_states"], 1e-3)


@pytest.mark.parametrize("case", ["mobius-image", "mobius-video"])
def test_multimodal_positions(case):
    inputs, expected = load_expected(case)
    assert torch.equal(load_model(case).model.prompt_positions(**inputs), expected["position_ids_3d"])


@pytest.mark.parametrize("case", ["mobius-mtp", "openpangu-ultra", "openpangu-pro"])
def test_draft_logits(case):
    _, expected = load_expected(case)
    assert_close(load_model(case).draft_logits(expected["input_ids"]), expected["mtp_logits"], 1e-3)


def test_chained_drafts():
    model = load_model("mobius-mtp")
    _, expected = load_expected("mobius-mtp")
    length = expected["input_ids"].shape[1]
    hidden, following = model.model(expected["input_ids"]).last_hidden_state, expected["greedy_ids"][:, 1 : length + 1]
    cache = model.new_draft_cache()
    for step in range(4):
        hidden = model.draft(hidden, model.text_stack.embed(following), cache=cache)[:, -1:]
        assert_close(model.head(hidden)[:, 0], expected["mtp_chain_logits"][:, step], 1e-3)
        following = expected["mtp_chain_ids"][:, step, None]
