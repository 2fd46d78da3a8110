from typing import NamedTuple

import pytest
import torch

from fleetlm.cli import main
from fleetlm.conversion_scripts import tensors


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def small_chunks_without_gradients(monkeypatch):
    """Tiny tensors then pass in several chunks that end inside heads and blocks, as real ones do."""
    monkeypatch.setattr(tensors, "CHUNK_VALUES", 1500)
    with torch.no_grad():
        yield


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def refusal(command, tmp_path):
    """The message of a conversion that must fail and leave nothing behind."""

    def run(source, *options):
        before = set(tmp_path.iterdir())
        status, _, err = command("convert", source, tmp_path / "refused", *options)
        assert status == 1
        assert err.count("fleetlm convert: error: ") == 1 and "Traceback" not in err
        assert set(tmp_path.iterdir()) == before
        return err

    return run
