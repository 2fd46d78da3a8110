import pytest
from transformers.utils import logging


@pytest.fixture
def warnings_logged(monkeypatch):
    """This package's warnings, also those that an earlier test has used up."""
    messages = []
    monkeypatch.setattr(logging.get_logger("transformers.fleetlm"), "warning_once", messages.append)
    return messages
