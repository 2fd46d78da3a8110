"""The backward kernels against autograd through the references."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fleetlm.hub_kernels.operands import Activation, Rotation
from fleetlm.hub_kernels.rotary.op import rotate
from tests.kernels.problems import (
    DELTA_WEIGHTS,
    Problem,
    activation_problem,
    assert_matches_reference,
    attention_problem,
    delta_problem,
    norm_problem,
    packed_bounds,
    relative_errors,
    rotary_problem,
    solve,
)

# The first two queries see nothing, and nobody sees keys 3 to 69.
GAPS = np.array([[0, 0, 0, 70, 70], [0, 0, 3, 71, 75]])
PROBLEMS = {
    "norm": lambda: norm_problem((3, 7, 100), offset=1.0),
    "norm, more rows than programs": lambda: norm_problem((19, 2100)),
    "silu": lambda: activation_problem((3, 1100), Activation("silu")),
    "gelu": lambda: activation_problem((2, 3, 50), Activation("gelu")),
    "relu": lambda: activation_problem((3, 50), Activation("relu")),
    "fatrelu": lambda: activation_problem((3, 50), Activation("fatrelu", 0.5)),
    "clamped swiglu": lambda: activation_problem((3, 50), Activation("clamped_swiglu", 2.0, 1.702)),
    "rotary": lambda: rotary_problem((5, 3, 20), 10),
    "rotary, partial with a norm": lambda: rotary_problem((5, 3, 24), 3, has_norm=True),
    "rotary, interleaved at the end": lambda: rotary_problem((5, 1, 24), 4, start=16, interleaved=True),
    "attention, packed": lambda: attention_problem(packed_bounds([70, 1, 20]), 3, 1, 24),
    "attention, window and sink logits": lambda: attention_problem(
        packed_bounds([135], window=9), 4, 2, 16, sink_logits=True
    ),
    "attention, sink keys after a past": lambda: attention_problem(
        packed_bounds([20, 9], past=3), 2, 2, 48, 20, sink_keys=67
    ),
    "attention, both ways": lambda: attention_problem(packed_bounds([5, 66], causal=False), 1, 1, 72),
    "attention, many heads to a key": lambda: attention_problem(packed_bounds([6]), 16, 1, 8),
    "attention, wide heads": lambda: attention_problem(packed_bounds([35]), 1, 1, 200, 136),
    "attention, gaps": lambda: attention_problem(GAPS, 2, 1, 16),
    "attention, gaps and sink logits": lambda: attention_problem(GAPS, 2, 1, 16, sink_logits=True),
}
# Each with the tensors that stay float32 in mixed precision.
MIXED = {
    "norm": (PROBLEMS["norm"], ("weight",)),
    "norm of a float32 stream": (PROBLEMS["norm"], ("x",)),
    "activation": (PROBLEMS["gelu"], ("gate",)),
    "rotary": (PROBLEMS["rotary, partial with a norm"], ("weight",)),
    "sink logits": (PROBLEMS["attention, gaps and sink logits"], ("q", "logits")),
    "sink keys": (lambda: attention_problem(packed_bounds([9]), 2, 1, 16, sink_keys=3), ("k", "keys", "values")),
    "delta": (lambda: delta_problem([7], 1, 2, 12, 20), DELTA_WEIGHTS),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", PROBLEMS)
def test_gradients(kernel_device, name, dtype):
    assert_matches_reference(PROBLEMS[name](), kernel_device, dtype)


@pytest.mark.parametrize(
    ("name", "frozen"),
    [
        ("norm", ["weight"]),
        ("norm", ["x"]),
        ("rotary, partial with a norm", ["weight"]),
        ("rotary, partial with a norm", ["heads"]),
        ("attention, gaps and sink logits", ["q", "k", "v"]),
        ("attention, sink keys after a past", ["k", "keys", "values"]),
    ],
)
def test_frozen_tensors(kernel_device, name, frozen):
    assert_matches_reference(PROBLEMS[name](), kernel_device, torch.float32, frozen=frozen)


@pytest.mark.parametrize("name", MIXED)
def test_autocast_with_checkpointing(kernel_device, name):
    build, wide = MIXED[name]
    problem = build()

    def call(**tensors):
        with torch.autocast(kernel_device.type, torch.float16):
            return checkpoint(problem.call, use_reentrant=False, **tensors)

    actual, expected = (
        solve(Problem(call, problem.tensors), backend, kernel_device, torch.float16, wide=wide)
        for backend in ("triton", "torch")
    )
    for tensor, error in relative_errors(actual, expected).items():
        assert actual[tensor].dtype == expected[tensor].dtype, tensor
        assert error < 1e-2, tensor


def test_trained_rotary_tables_are_declined(kernel_device):
    table = torch.ones(2, 4, device=kernel_device, requires_grad=True)
    with pytest.raises(RuntimeError, match="tables no gradient"):
        rotate(torch.ones(2, 1, 8, device=kernel_device), Rotation(table, table))
