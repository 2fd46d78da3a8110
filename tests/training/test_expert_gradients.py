import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fleetlm.hub_kernels.experts import differentiable
from fleetlm.hub_kernels.experts.op import routed_experts
from fleetlm.hub_kernels.operands import Activation
from tests.training.expert_cases import ExpertCase, assert_relatively_close

SIZES = (21, 4, 2, 96, 32)  # tokens, experts, top-k, width, inner size
VARIANTS = [("dense", True, 0), ("transposed", True, 0), ("mxfp4", False, 3), ("fp8", False, 0), ("dense", False, 1)]


@pytest.mark.parametrize(("layout", "trainable", "rank"), VARIANTS)
def test_reference_gradients(layout, trainable, rank):
    case = ExpertCase("cpu", torch.float32, layout, SIZES, trainable, rank)
    assert_relatively_close(case.by_op(), case.by_definition(), 1e-5)


@pytest.mark.parametrize(("layout", "trainable", "rank"), VARIANTS)
def test_kernel_gradients(kernel_device, layout, trainable, rank):
    case = ExpertCase(kernel_device, torch.float32, layout, SIZES, trainable, rank)
    assert_relatively_close(case.by_op(), case.by_definition(), 1e-5)


@pytest.mark.parametrize("activation", [Activation("gelu"), Activation("relu"), Activation("fatrelu", 0.3)], ids=str)
def test_kernel_activations_with_one_expert_a_token(kernel_device, activation):
    case = ExpertCase(kernel_device, torch.float32, "dense", (5, 3, 1, 24, 20), activation=activation)
    assert_relatively_close(case.by_op(), case.by_definition(), 1e-5)


@pytest.mark.parametrize("layout", ["mxfp4", "fp8"])
def test_kernel_gradients_when_experts_are_unpacked_once(kernel_device, monkeypatch, layout):
    monkeypatch.setattr("fleetlm.hub_kernels.experts.transposed_kernel.UNPACK_FROM_PAIRS", 1)
    case = ExpertCase(kernel_device, torch.float32, layout, (6, 3, 2, 32, 32))
    assert_relatively_close(case.by_op(), case.by_definition(), 1e-5)


def test_kernel_gradients_of_an_expert_with_several_tiles(kernel_device):
    case = ExpertCase(kernel_device, torch.float32, "transposed", (40, 10, 2, 32, 16), trainable=True)
    assert (case.ids == 0).sum() > 16
    assert_relatively_close(case.by_op(), case.by_definition(), 1e-5)


def test_float32_experts_and_adapters_under_autocast(kernel_device):
    case = ExpertCase(kernel_device, torch.float32, "dense", (6, 3, 2, 160, 72), trainable=True, rank=2)
    with torch.autocast(kernel_device.type, torch.float16):
        results = case.by_op()
    assert (results["out"].dtype, results["down"].dtype) == (torch.float16, torch.float32)
    assert_relatively_close(results, case.by_definition(), 3e-3)


def test_a_checkpoint_does_not_repeat_the_last_frozen_product(kernel_device):
    case = ExpertCase(kernel_device, torch.float32, "mxfp4", (4, 3, 2, 32, 32))
    with mock.patch.object(differentiable, "grouped_product", wraps=differentiable.grouped_product) as product:
        results = case.results(
            checkpoint(routed_experts, case.x, case.ids, case.weights, case.experts, use_reentrant=False)
        )
    assert product.call_count == 3
    assert_relatively_close(results, case.by_definition(), 1e-5)


def test_training_kernels_compile_for_hopper():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.training.compile_backward", "90"]
    options = {"cwd": Path(__file__).parents[2], "env": environment | {"PYTHONPATH": "src"}}
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    assert all(name in process.stdout for name in ("_transposed_product", "_outer_product", "cross_entropy_kernel"))
