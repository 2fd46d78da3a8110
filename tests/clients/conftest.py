import functools

import pytest
import torch
import transformers

from tests.conversion.folders import add_tokenizer
from tests.tiny import tiny_model


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A tiny model's stand-alone folder, with a tokenizer. Do not change it."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        tiny_model(name).save_pretrained(folder)
        return add_tokenizer(folder)

    return save


@pytest.fixture
def without_the_package(tmp_path_factory, monkeypatch):
    """The Auto classes forget `import fleetlm`, so that they take a folder's own code, and forget that afterwards."""
    for mapping in (transformers.CONFIG_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        monkeypatch.setattr(mapping, "_extra_content", {})
    modules = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))


@pytest.fixture
def load_folder(without_the_package):
    def from_folder(folder, **options):
        options |= {"dtype": torch.float32, "trust_remote_code": True}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        assert type(model).__module__.startswith("transformers_modules.")
        return model

    return from_folder


@pytest.fixture
def load(folder_of, load_folder):
    return lambda name, **options: load_folder(folder_of(name), **options)


@pytest.fixture
def tokenizer(folder_of):
    return transformers.AutoTokenizer.from_pretrained(folder_of("minicpm"), pad_token="<unk>", padding_side="left")
