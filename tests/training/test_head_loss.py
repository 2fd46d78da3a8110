import pytest
import torch
import torch.nn.functional as F

from fleetlm.hub_kernels.loss.op import head_loss
from tests.training.expert_cases import assert_relatively_close


def compare_with_torch(device, dtype, tokens, vocabulary, width, tolerance):
    torch.manual_seed(0)
    x = torch.randn(tokens, width, device=device).to(dtype).requires_grad_()
    weight = (4 * width**-0.5 * torch.randn(vocabulary, width, device=device)).to(dtype).requires_grad_()
    targets = torch.randint(vocabulary, (tokens,), device=device)
    targets[:2] = torch.tensor([0, vocabulary - 1])

    def results(loss):
        return dict(zip(("loss", "x", "weight"), (loss, *torch.autograd.grad(3 * loss, (x, weight))), strict=True))

    expected = results(F.cross_entropy(0.5 * x.float() @ weight.float().T, targets, reduction="sum"))
    assert_relatively_close(results(head_loss(x, weight, targets, 0.5)), expected, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
def test_reference_over_several_chunks(dtype, tolerance):
    compare_with_torch("cpu", dtype, 600, 101, 16, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3)])
@pytest.mark.parametrize("vocabulary", [101, 9001])
def test_kernel(kernel_device, dtype, tolerance, vocabulary):
    compare_with_torch(kernel_device, dtype, 5, vocabulary, 16, tolerance)
