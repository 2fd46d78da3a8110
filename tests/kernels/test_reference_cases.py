"""Every reference case through the Triton kernels."""

import pytest
import torch

from tests.cases import CASES, assert_close, load_expected, load_model


@pytest.mark.parametrize("case", CASES)
def test_logits_and_greedy_ids(case, kernel_device, no_grad):
    model = load_model(case, kernel_device)
    inputs, expected = load_expected(case, kernel_device)
    outputs = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    assert torch.equal(outputs, expected["greedy_ids"])
    assert_close(model(**inputs).logits, expected["logits"], 1e-3)
