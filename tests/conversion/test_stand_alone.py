"""Converted and saved folders work in a process that lacks the package."""

import shutil

import pytest
import torch

from fleetlm.configuration import export
from fleetlm.conversion_scripts.convert import convert
from tests.cases import ARCHITECTURES, REFERENCE, assert_close, load_model
from tests.conversion.folders import add_tokenizer, as_words, copy_case, read_json, read_weights
from tests.conversion.processes import run_stand_alone

MESSAGES, IDS = [{"role": "user", "content": "w30 w31 w32"}], [21, 30, 31, 32, 22]
COMMIT = "0" * 40
STOCK = {"GptOssForCausalLM": "gpt-oss-bf16", "Mistral3ForConditionalGeneration": "mistral3-image"}


def task(folder, **extra):
    return {"folder": folder, "messages": MESSAGES, "ids": IDS} | extra


def assert_like_the_package(result, case, new_tokens=4):
    """The package itself is held to the authors' outputs elsewhere."""
    model, ids = load_model(case), torch.tensor([IDS])
    greedy = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, do_sample=False)
    assert result["module"].startswith("transformers_modules.")
    assert result["text"].strip() == as_words(greedy[0, len(IDS) :])
    assert_close(result["logits"], model(ids).logits, 1e-3)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    base = tmp_path_factory.mktemp("converted")
    return {case: convert(add_tokenizer(copy_case(case, base / "from" / case)), base / case) for case in ARCHITECTURES}


def test_folders_together_and_saved_again_without_triton(converted, tmp_path, monkeypatch):
    tasks = {}
    for case, folder in converted.items():
        load_model(case).save_pretrained(saved := add_tokenizer(tmp_path / f"saved-{case}"))
        tasks[f"converted {case}"] = task(folder, save_to=tmp_path / f"again-{case}")
        tasks[f"saved {case}"] = task(saved)
    # Another version of the code in a folder of the same name, loaded last: it must keep to itself.
    sources = export.flatten_sources("modeling.minicpm")
    sources["modeling_minicpm.py"] = sources["modeling_minicpm.py"].replace("config.scale_emb", "2 * config.scale_emb")
    monkeypatch.setattr(export, "flatten_sources", lambda entry: sources)
    other = convert(converted["minicpm-moe"], tmp_path / "other" / "minicpm-moe")
    stock = {name: REFERENCE / case for name, case in STOCK.items()}

    results = run_stand_alone(tmp_path / "first", tasks | {"other": task(other)}, stock=stock)
    for name in tasks:
        assert_like_the_package(results[name], name.split()[1])
    assert (results["other"]["logits"] - results["converted minicpm-moe"]["logits"]).abs().max() > 0.01
    for before, after in zip(results["stock_before"], results["stock_after"], strict=True):
        assert torch.equal(before, after)

    # As repositories in the Hub's cache, from where the loader insists on every file's imports.
    for case in converted:
        repository = tmp_path / "second" / "hub" / f"models--local--{case}"
        shutil.copytree(tmp_path / f"again-{case}", repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(COMMIT)
    again = {case: task(f"local/{case}") for case in converted}
    results = run_stand_alone(tmp_path / "second", again, hidden=["triton", "peft"])
    for case, folder in converted.items():
        assert_like_the_package(results[case], case)
        resaved = tmp_path / f"again-{case}"
        assert read_weights(resaved).keys() == read_weights(folder).keys()
        assert {path.name for path in resaved.glob("*.py")} == {path.name for path in folder.glob("*.py")}
        assert read_json(resaved / "config.json")["auto_map"] == read_json(folder / "config.json")["auto_map"]


def test_folders_bring_their_kernels(converted, tmp_path):
    """One dense model, and one with experts and a delta net: the interpreter is too slow for all."""
    tasks = {case: task(converted[case]) for case in ("minicpm-dense", "mobius-mtp")}
    results = run_stand_alone(tmp_path / "client", tasks, kernels=True, new_tokens=2)
    for case in tasks:
        assert_like_the_package(results[case], case, new_tokens=2)
        assert results[case]["kernels"]["projection"].startswith("triton")
