import logging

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


@pytest.fixture
def transformers_log():
    """The warnings that Transformers logs during the test."""
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("transformers").addHandler(handler)
    yield messages
    logging.getLogger("transformers").removeHandler(handler)
