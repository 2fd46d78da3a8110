"""Making, damaging and reading checkpoint folders."""

import contextlib
import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import fleetlm
from tests.cases import REFERENCE

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def copy_case(case, folder):
    """The config and weights of a reference case, or of a vendor layout inside one."""
    folder.mkdir(parents=True)
    for path in (REFERENCE / case).iterdir():
        if path.is_file() and not path.name.startswith(("expected", "case")):
            shutil.copyfile(path, folder / path.name)
    return folder


def add_tokenizer(folder, chat_template=CHAT_TEMPLATE):
    """The word `w17` has the id 17."""
    words = {index: f"w{index}" for index in range(256)} | {0: "<unk>", 20: "system", 21: "user", 22: "assistant"}
    backend = Tokenizer(models.WordLevel({word: index for index, word in words.items()}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template).save_pretrained(folder)
    return folder


def as_words(ids):
    return " ".join({0: "<unk>", 20: "system", 21: "user", 22: "assistant"}.get(int(i), f"w{int(i)}") for i in ids)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


@contextlib.contextmanager
def editing_json(path):
    values = read_json(path) if path.exists() else {}
    yield values
    path.write_text(json.dumps(values), encoding="utf-8")


@contextlib.contextmanager
def editing_weights(path):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    save_file(tensors, path)


def read_weights(folder):
    files = sorted(folder.glob("model*.safetensors"))
    return {name: tensor for path in files for name, tensor in load_file(path).items()}


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype, name
        assert torch.equal(actual[name].view(torch.uint8), tensor.view(torch.uint8)), name


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def load(folder):
    model_class = getattr(fleetlm, read_json(folder / "config.json")["architectures"][0])
    return model_class.from_pretrained(folder, dtype=torch.float32)
