import pytest
import torch

from tests.tiny import NAMES, tiny_model


@pytest.fixture(autouse=True)
def without_gradients():
    """Tests that want gradients turn them back on."""
    with torch.no_grad():
        yield


@pytest.fixture(params=NAMES)
def name(request):
    return request.param


@pytest.fixture
def model(name):
    return tiny_model(name)
