import copy

import pytest
import torch

# The interpreter gets bfloat16 wrong, and is too slow to do every test twice.
DTYPES = [torch.float32, torch.bfloat16, torch.float16] if torch.cuda.is_available() else [torch.float32]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture(params=DTYPES, ids=str)
def randn(request, kernel_device):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(*shape, generator=generator).to(kernel_device, request.param)

    draw.dtype = request.param
    return draw


def tensors_of(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in value for tensor in tensors_of(item)] if isinstance(value, tuple | list) else []


@pytest.fixture
def check(monkeypatch, randn, no_grad):
    """Runs an op on its kernel and on its reference, and compares their results and what they did to their inputs."""

    def run(op, *arguments):
        copies = copy.deepcopy(arguments)
        result = op(*arguments)
        with monkeypatch.context() as patch:
            patch.setenv("FLEETLM_KERNELS", "torch")
            expected = op(*copies)
        pairs = zip(tensors_of([result, arguments]), tensors_of([expected, copies]), strict=True)
        for index, (actual, wanted) in enumerate(pairs):
            assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype), f"tensor {index}"
            if wanted.is_floating_point() and not torch.equal(actual, wanted):
                error = (actual.double() - wanted.double()).norm()
                assert error <= TOLERANCES[randn.dtype] * wanted.double().norm(), f"tensor {index}"
            else:
                assert torch.equal(actual, wanted), f"tensor {index}"
        return result

    return run
