import os
from types import SimpleNamespace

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


class Rerunning:
    """Stands in for CUDA graphs on a CPU."""

    memory_budget = 1 << 30

    def capture(self, work):
        return type("Graph", (), {"replay": staticmethod(work)})


@pytest.fixture
def graphs_anywhere(monkeypatch):
    """The device to use, on which models then keep graphs."""
    from fleetlm.modeling.generation import capture  # Only now: importing it may import Triton.

    if torch.cuda.is_available():
        return "cuda"
    monkeypatch.setattr(capture, "device_obstacle", lambda *_: None)
    monkeypatch.setattr(capture, "waits_for_host", lambda choices: None)
    monkeypatch.setattr(capture, "GraphRecorder", lambda device: Rerunning())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: SimpleNamespace(cuda_stream=0))
    return "cpu"
