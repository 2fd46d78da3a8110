"""Gradients at the published widths, for each tile size: Triton has miscompiled backward kernels on Hopper."""

import pytest
import torch

from fleetlm.hub_kernels.experts.op import routed_experts
from fleetlm.hub_kernels.operands import Activation
from tests.training.expert_cases import ExpertCase, assert_relatively_close
from tests.training.test_head_loss import compare_with_torch

# Rounding moves values across a clamp, where the gradient jumps, so it is out of reach here.
UNCLAMPED = Activation("clamped_swiglu", 100.0, 1.702)
# layout, (tokens, experts, top-k, width, inner size), trainable, adapter rank
CASES = {
    "gpt-oss, unpacked once": ("mxfp4", (512, 8, 4, 2880, 2880), False, 16),
    "gpt-oss, tiles of 128": ("mxfp4", (256, 8, 4, 2880, 2880), False, 0),
    "gpt-oss, tiles of 64": ("mxfp4", (128, 8, 4, 2880, 2880), False, 0),
    "gpt-oss, tiles of 32": ("mxfp4", (32, 8, 4, 2880, 2880), False, 0),
    "gpt-oss, trainable": ("transposed", (512, 8, 4, 2880, 2880), True, 0),
    "mobius, tiles of 16": ("dense", (96, 128, 8, 2048, 512), True, 4),
    "mobius, tiles of 64": ("dense", (256, 64, 8, 2048, 512), True, 0),
    "minicpm-moe, tiles of 128": ("dense", (600, 8, 2, 2304, 5760), True, 0),
    "mobius, fp8": ("fp8", (48, 64, 8, 2048, 512), False, 0),
}


@pytest.mark.parametrize("name", CASES)
def test_expert_gradients(kernel_device, name):
    layout, sizes, trainable, rank = CASES[name]
    activation = UNCLAMPED if name.startswith("gpt-oss") else None
    case = ExpertCase(kernel_device, torch.bfloat16, layout, sizes, trainable, rank, activation)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = case.by_op()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_relatively_close(results, case.by_definition(), 1.5e-2)


@torch.no_grad()
def test_adapted_experts_replay_from_a_graph(kernel_device):
    case = ExpertCase(kernel_device, torch.bfloat16, "dense", (1, 128, 8, 2048, 512), rank=4)
    arguments = case.x, case.ids, case.weights, case.experts
    routed_experts(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = routed_experts(*arguments)
    case.ids.add_(5).remainder_(128)
    graph.replay()
    assert torch.equal(out, routed_experts(*arguments))


def test_head_loss_gradients(kernel_device):
    compare_with_torch(kernel_device, torch.bfloat16, 1100, 201088, 2880, 2e-2)
