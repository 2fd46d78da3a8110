"""The manual's Python examples run, and its links lead somewhere.

A page's examples share their variables. They run in a folder where each model that they name is a small local one.
"""

import re
from pathlib import Path

import peft
import pytest
import torch
import transformers

import fleetlm
from fleetlm.conversion_scripts.convert import convert
from tests.cases import REFERENCE, load_expected, load_model
from tests.smollm import smollm_folder  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [str(path.relative_to(ROOT)) for path in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]]
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

REFERENCE_CASES = {
    "internlm/Intern-S2-Mobius": "mobius-mtp",
    "mistralai/Mistral-Small-3.2-24B-Instruct-2506": "mistral3-image",
    "openai/gpt-oss-20b": "gpt-oss-mxfp4",
    "openbmb/MiniCPM4-8B": "minicpm-dense",
    "path/to/openPangu-Embedded-7B": "openpangu-embedded",
}
# An example with one of these needs a GPU, several processes or an image model, and is only checked for syntax.
NOT_RUN = ('"cuda"', "max_memory={0:", "kernels-community/", "torchrun", "Flux2Pipeline")


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page):
    """Each one padded, so that a traceback has the page's line numbers."""
    text = read(page)
    blocks = (block for block in CODE_BLOCK.finditer(text) if block[1] == "python")
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks]


@pytest.fixture(scope="module")
def workplace(tmp_path_factory, smollm_folder):  # noqa: F811
    folder = tmp_path_factory.mktemp("examples")
    sources = {name: REFERENCE / case for name, case in REFERENCE_CASES.items()}
    for name, source in (sources | {"models/smollm2": smollm_folder, "smollm": smollm_folder}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(source)
    convert(REFERENCE / "minicpm-dense", folder / "minicpm-fp8", quantize="fp8")
    model = load_model("gpt-oss-mxfp4")
    peft.get_peft_model(model, model.lora_config()).save_pretrained(folder / "adapter")
    return folder


@pytest.fixture
def given(workplace, monkeypatch):
    """The names that an excerpt may take for granted."""
    monkeypatch.chdir(workplace)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    # Undoes `override_builtin`.
    auto_classes = (getattr(transformers, name) for name in fleetlm.Mistral3Config.auto_classes)
    for mapping in (transformers.CONFIG_MAPPING, *(auto._model_mapping for auto in auto_classes)):
        monkeypatch.setattr(mapping, "_extra_content", dict(mapping._extra_content))
    return {
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "PeftModel": peft.PeftModel,
        "path": "internlm/Intern-S2-Mobius",
        "model": load_model("gpt-oss-mxfp4"),
        "inputs": load_expected("gpt-oss-mxfp4")[0],
    }


@pytest.mark.filterwarnings("ignore:.*no tokenizer")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page, given):
    torch.manual_seed(0)
    for example in examples(page):
        code = compile(example, ROOT / page, "exec")
        if not any(mark in example for mark in NOT_RUN):
            exec(code, given)


def anchors(page):
    """As GitHub names them."""
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`]*`", "", CODE_BLOCK.sub("", read(page)))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
