import os

import pytest
import torch

from tests.kernels.interpreter import speed_up

# Triton reads this when it is first imported. Kernels still run only where a test asks for them.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Tiny models gain nothing from threads, and the tests already run in several processes.
torch.set_num_threads(1)


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def kernel_device(monkeypatch):
    """Forces the Triton kernels, and gives the device they run on: the GPU, or the CPU through the interpreter."""
    monkeypatch.setenv("FLEETLM_KERNELS", "triton")
    if torch.cuda.is_available():
        return torch.device("cuda")
    speed_up(monkeypatch)
    return torch.device("cpu")
