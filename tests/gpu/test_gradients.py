"""Outputs and gradients in bfloat16 at the published widths: Triton has miscompiled backward kernels on Hopper.

Between them, the cases use every 16-bit launch configuration of these ops. Run with `-s` to see the errors.
"""

import pytest
import torch

from fleetlm.hub_kernels.operands import Activation
from tests.kernels.problems import (
    DELTA_WEIGHTS,
    activation_problem,
    attention_problem,
    delta_problem,
    norm_problem,
    packed_bounds,
    relative_errors,
    rotary_problem,
    solve,
)

FLOOR = 2**-9  # One rounding.
# These hold one sum per head and a few heads dominate, so the ratio of two errors is itself noisy.
PER_HEAD, PER_HEAD_FLOOR = ("gradient of a_log", "gradient of dt_bias", "gradient of logits"), 2**-7
COUNTS = [700, 1, 130, 257]


def mobius_delta():
    return delta_problem([*COUNTS, 0], 16, 32, 128, 128)


# problem, frozen tensors
CASES = {
    "delta": (mobius_delta, ()),
    "delta, frozen": (mobius_delta, (*DELTA_WEIGHTS, "history", "state")),
    "attention, gpt-oss": (lambda: attention_problem(packed_bounds(COUNTS), 64, 8, 64, sink_logits=True), ()),
    "attention, window": (lambda: attention_problem(packed_bounds(COUNTS, 128), 64, 8, 64, sink_logits=True), ()),
    "attention, minicpm": (lambda: attention_problem(packed_bounds(COUNTS), 32, 2, 128), ()),
    "attention, mistral": (lambda: attention_problem(packed_bounds(COUNTS), 32, 8, 128), ()),
    "attention, mobius": (lambda: attention_problem(packed_bounds(COUNTS), 16, 2, 256), ()),
    "attention, images": (lambda: attention_problem(packed_bounds(COUNTS, causal=False), 16, 16, 72), ()),
    "attention, openpangu": (lambda: attention_problem(packed_bounds(COUNTS), 64, 4, 192, 128, sink_keys=128), ()),
    "norm, gpt-oss": (lambda: norm_problem((1100, 2880)), ()),
    "norm, mobius": (lambda: norm_problem((1100, 2048), offset=1.0), ("weight",)),
    "norm, mistral": (lambda: norm_problem((1100, 5120)), ()),
    "activation": (lambda: activation_problem((300, 16384), Activation("silu")), ()),
    "rotary, gpt-oss": (lambda: rotary_problem((300, 64, 64), 32), ()),
    "rotary, mobius": (lambda: rotary_problem((300, 16, 256), 32, has_norm=True), ()),
}


@pytest.mark.parametrize("name", CASES)
def test_error_is_near_that_of_the_reference(name):
    build, frozen = CASES[name]
    problem = build()
    exact = solve(problem, "torch", "cuda", frozen=frozen)
    ours, theirs = (
        relative_errors(solve(problem, backend, "cuda", torch.bfloat16, frozen), exact)
        for backend in ("triton", "torch")
    )
    failed = []
    for tensor, error in ours.items():
        line = f"{name}, {tensor}: {error:.4f}, against {theirs[tensor]:.4f} for the reference"
        print(line)
        if not error <= 1.5 * theirs[tensor] + (PER_HEAD_FLOOR if tensor in PER_HEAD else FLOOR):
            failed.append(line)
    assert not failed, "\n".join(failed)
