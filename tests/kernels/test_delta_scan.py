"""The chunked delta rule's kernels against the reference."""

import pytest
import torch

from tests.kernels.problems import DELTA_WEIGHTS, assert_matches_reference, delta_problem, solve

# (counts, key heads, value heads, key size, value size, taps)
SHAPES = {
    "ragged, with empty sequences": ([0, 67, 0, 2], 1, 2, 12, 20, 4),
    "a whole chunk and single tokens": ([1, 64, 1], 1, 1, 16, 16, 2),
    "several key heads": ([5], 2, 6, 8, 8, 3),
    "heads of several strips": ([9], 1, 1, 72, 40, 5),
}


def assert_forward_matches(problem, device, dtype, tolerance=None):
    assert_matches_reference(problem, device, dtype, tolerance, frozen=problem.tensors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", SHAPES)
def test_outputs_and_gradients(kernel_device, name, dtype):
    # An output near zero makes the output norm magnify rounding, above all in the gradients of small heads.
    tolerance = 2e-2 if dtype == torch.float16 else 1e-4
    assert_matches_reference(delta_problem(*SHAPES[name]), kernel_device, dtype, tolerance)


def test_without_gradients(kernel_device):
    assert_forward_matches(delta_problem(*SHAPES["ragged, with empty sequences"]), kernel_device, torch.float16)


def test_no_tokens_keep_the_state(kernel_device):
    problem = delta_problem([0, 0], 1, 2, 12, 20)
    results = solve(problem, "triton", kernel_device)
    assert results["out"].shape == (0, 40)
    assert torch.equal(results["final state"].cpu(), problem.tensors["state"])
    assert not results["gradient of conv"].any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float16, 1e-2)], ids=str)
def test_nearly_equal_keys_at_full_strength(kernel_device, dtype, tolerance):
    problem = delta_problem([70], 1, 1, 16, 16)
    keys = problem.tensors["qkv"][:, 16:32]
    keys.copy_(keys[0] + 0.01 * keys)
    problem.tensors["b"] += 8
    problem.tensors["a_log"] -= 8
    assert_forward_matches(problem, kernel_device, dtype, tolerance)


def test_decay_too_strong_to_invert(kernel_device):
    problem = delta_problem([40], 1, 1, 16, 16)
    problem.tensors["a"][::3] += 3000  # Each such token multiplies the state by exp(-20).
    assert_matches_reference(problem, kernel_device, torch.float32, 1e-4, frozen={"a_log"})
    # This gradient multiplies what is left of a cancellation by those 20, in the reference too.
    assert_matches_reference(problem, kernel_device, torch.float32, 1e-2, frozen=problem.tensors.keys() - {"a_log"})


@pytest.mark.parametrize("trained", [("qkv", "z", "a", "b"), ("z",), ("a", "state"), DELTA_WEIGHTS], ids=" ".join)
def test_some_tensors_train(kernel_device, trained):
    problem = delta_problem([7], 1, 2, 12, 20)
    assert_matches_reference(problem, kernel_device, torch.float32, 1e-4, frozen=problem.tensors.keys() - trained)


def test_large_heads_are_declined(kernel_device):
    problem = delta_problem([3], 1, 1, 8, 136)
    with pytest.raises(RuntimeError, match="heads are larger than 128"):
        solve(problem, "triton", kernel_device)
