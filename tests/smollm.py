"""Real weights: SmolLM2-135M-Instruct, a Llama. Use as `from tests.smollm import smollm_folder  # noqa: F401`."""

import functools

import pytest

from fleetlm.conversion_scripts.convert import convert

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def converted_smollm(base, to):
    """Cached, because pytest makes a new fixture for every module that imports one."""
    return convert(SMOLLM, base / f"smollm-{to}", to=to)


@pytest.fixture(scope="session")
def smollm_folder(tmp_path_factory):
    """The model as a stand-alone MiniCPM folder, with its tokenizer. Do not change it."""
    return converted_smollm(tmp_path_factory.getbasetemp(), "minicpm")
