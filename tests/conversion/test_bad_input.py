"""Bad input gets one message that names the cause, and nothing is lost."""

import codecs
import errno
import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from fleetlm.conversion_scripts import convert as conversion
from fleetlm.conversion_scripts import writer
from fleetlm.conversion_scripts.convert import convert
from tests.cases import REFERENCE
from tests.conversion.folders import add_tokenizer, contents, copy_case, editing_json, editing_weights, read_json

NORM, EXPERT = "model.norm.weight", "model.layers.1.mlp.experts.5.w3.weight"


class MakesAFolderWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def source(tmp_path):
    return add_tokenizer(copy_case("minicpm-moe", tmp_path / "source"))


@pytest.fixture
def sharded(source):
    tensors = load_file(source / "model.safetensors")
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, source / file)
    (source / "model.safetensors").unlink()
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return source


def test_missing_misshapen_and_unexplained_tensors_are_all_named(source, refusal):
    with editing_weights(source / "model.safetensors") as tensors:
        tensors[EXPERT.replace(".5.", ".8.")] = tensors.pop(EXPERT)
        tensors[NORM] = tensors[NORM][1:]
        tensors["model.layers.0.input_layernorm.weight"] = torch.ones(64, dtype=torch.int32)
        del tensors["model.layers.0.self_attn.o_proj.weight"]
    message = refusal(source)
    assert f"{EXPERT} is missing" in message and "model.layers.0.self_attn.o_proj.weight is missing" in message
    assert f"{NORM} has the shape [63]; the config calls for [64]" in message
    assert "experts.8.w3.weight is not explained" in message and "input_layernorm.weight has the type int32" in message


def test_head_that_differs_from_its_tied_embedding(source, refusal):
    with editing_weights(source / "model.safetensors") as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["lm_head.weight"][-1, -1] += 1
    assert "tie_word_embeddings" in refusal(source)


def test_missing_and_cut_shards_are_named(sharded, refusal):
    (sharded / "model-0.safetensors").unlink()
    (sharded / "model-1.safetensors").write_bytes((sharded / "model-1.safetensors").read_bytes()[:-100])
    message = refusal(sharded)
    assert "model-0.safetensors is missing" in message and "model-1.safetensors is damaged" in message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight is not explained"),
        ({"num_hidden_layers": 10**9}, "`num_hidden_layers` is 1000000000"),
        ({"num_hidden_layers": 200, "num_experts": 32768}, "more, which `fleetlm inspect` lists"),
        ({"hidden_act": "sliu"}, "`hidden_act` is 'sliu'"),
        ({"model_type": "bert"}, "'bert'"),
        ({"architectures": "MiniCPMForCausalLM"}, "`architectures`"),
        ({"model_type": "minicpm", "architectures": ["RMSNorm"]}, "'RMSNorm'"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
    ],
)
def test_wrong_configs(change, message, source, refusal):
    with editing_json(source / "config.json") as config:
        config.update(change)
    assert message in refusal(source)


@pytest.mark.parametrize(
    ("file", "text"),
    [("config.json", ""), ("config.json", "[" * 10**5), ("tokenizer.json", "[]"), ("generation_config.json", "{,}")],
    ids=["empty", "deep", "tokenizer", "generation"],
)
def test_broken_json_is_named(file, text, source, refusal):
    (source / file).write_text(text)
    assert file in refusal(source)


def test_what_is_no_checkpoint(source, tmp_path, refusal):
    assert "There is no folder" in refusal(tmp_path / "absent")
    assert "is a file" in refusal(source / "model.safetensors")
    (source / "model.safetensors").unlink()
    assert "has no weights" in refusal(source)
    (source / "config.json").unlink()
    assert "neither config.json nor params.json" in refusal(source)


def test_files_as_people_save_them(source, tmp_path):
    (source / "chat_template.jinja").write_text("{{ messages[0].content }}\nassistant\n")
    clean = contents(convert(source, tmp_path / "clean"))
    saved = shutil.copytree(source, tmp_path / "Mes modèles [1]" / "source")
    for path in [*saved.glob("*.json"), saved / "chat_template.jinja"]:
        padding = b"\n\n" if path.suffix == ".json" else b""
        path.write_bytes(codecs.BOM_UTF8 + (padding + path.read_bytes() + padding).replace(b"\n", b"\r\n"))
    assert contents(convert(saved, tmp_path / "résultat")) == clean


@pytest.mark.parametrize("kind", ["code", "nested", "cut"])
def test_pickle_that_is_more_than_weights(kind, source, tmp_path, refusal):
    tensors, file = load_file(source / "model.safetensors"), source / "pytorch_model.bin"
    extra = {"code": {"hook": MakesAFolderWhenUnpickled(tmp_path / "ran")}, "nested": {"step": {"a": 1}}, "cut": {}}
    torch.save(tensors | extra[kind], file)
    if kind == "cut":
        file.write_bytes(file.read_bytes()[:-100])
    (source / "model.safetensors").unlink()
    message = refusal(source)
    assert "pytorch_model.bin" in message and ("cut short" if kind == "cut" else "more than weights") in message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("way", ["relative", "absolute", "link", "linked folder"])
def test_index_that_points_outside_its_folder(way, sharded, tmp_path, refusal):
    outside = (sharded / "model-0.safetensors").rename(tmp_path / "outside.safetensors")
    (sharded / "link.safetensors").symlink_to(outside)
    (sharded / "up").symlink_to(tmp_path)
    names = {"relative": "../", "absolute": f"{tmp_path}/", "linked folder": "up/"}
    name = "link.safetensors" if way == "link" else names[way] + outside.name
    index = sharded / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-0.safetensors", name))
    message = refusal(sharded)
    assert "points outside the folder" in message or "outside its folder" in message


def test_licence_that_links_to_another_file_is_not_copied(source, tmp_path, refusal):
    (tmp_path / "notes").write_text("private")
    (source / "LICENSE").symlink_to(tmp_path / "notes")
    assert "LICENSE links to" in refusal(source)


def test_links_of_the_hub_cache_work(sharded, tmp_path):
    snapshot = tmp_path / "hub" / "models--org--name" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for path in shutil.copytree(sharded, snapshot.parent.parent / "blobs").iterdir():
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    folder = convert(snapshot, tmp_path / "out")
    assert not any(path.is_symlink() for path in folder.iterdir())
    assert (folder / "model.safetensors").read_bytes() == (
        convert(sharded, tmp_path / "plain") / "model.safetensors"
    ).read_bytes()


def test_no_code_or_reference_to_code_comes_from_the_source(source, tmp_path):
    clean = contents(convert(source, tmp_path / "clean"))
    code = f"import os; os.mkdir({str(tmp_path / 'ran')!r})"
    for name in ("foreign_code.py", "modeling_minicpm.py", "LICENSE.py"):
        (source / name).write_text(code)
    with editing_json(source / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "foreign_code.Config", "AutoTokenizer": "foreign_code.Tokenizer"}
        config["custom_pipelines"] = {"text-generation": {"impl": "foreign_code.Pipeline"}}
        config["_attn_implementation_internal"] = config["attn_implementation"] = "foreign_code"
    with editing_json(source / "tokenizer_config.json") as settings:
        settings["auto_map"] = {"AutoTokenizer": ["foreign_code.Tokenizer", None]}
    with pytest.warns(UserWarning, match="own code is left behind"):
        written = contents(convert(source, tmp_path / "out"))
    assert not (tmp_path / "ran").exists() and not any(b"foreign_code." in data for data in written.values())
    assert written.keys() == clean.keys()
    assert all(data == clean[path] for path, data in written.items() if path.name != "tokenizer_config.json")


def test_a_config_cannot_choose_the_exported_code(source, refusal):
    with editing_json(source / "config.json") as config:
        config["modeling_module"] = "cli"
    assert "modeling_module" in refusal(source)


def test_source_is_never_changed(source, tmp_path, command):
    before = contents(source)
    (tmp_path / "alias").symlink_to(source)
    for destination in (source, source / "inside", tmp_path, tmp_path / "alias"):
        status, _, err = command("convert", source, destination, "--overwrite")
        assert status == 1 and "overlaps the source" in err
    assert command("convert", source, tmp_path / "out", "--dtype", "float32").status == 0
    assert contents(source) == before


def test_destination_is_replaced_only_if_asked_and_only_if_it_is_a_model(source, tmp_path, command):
    out = tmp_path / "out"
    out.mkdir()
    (out / "thesis.txt").write_text("years of work")
    assert "no model" in command("convert", source, out, "--overwrite").err
    assert "is a file" in command("convert", source, out / "thesis.txt", "--overwrite").err
    (out / "thesis.txt").unlink()
    assert command("convert", source, out, "--shard-mb", 1).status == 0
    (out / "stale.safetensors").touch()
    before = contents(out)
    assert "--overwrite" in command("convert", REFERENCE / "gpt-oss-bf16", out).err
    assert contents(out) == before
    assert command("convert", REFERENCE / "gpt-oss-bf16", out, "--overwrite").status == 0
    assert read_json(out / "config.json")["model_type"] == "gpt_oss" and not (out / "stale.safetensors").exists()
    assert set(tmp_path.iterdir()) == {source, out}


@pytest.mark.parametrize("mishap", ["full disk", "kill"])
def test_failure_at_the_last_step_keeps_the_old_model_and_leaves_nothing(
    mishap, source, tmp_path, command, monkeypatch
):
    out = convert(source, tmp_path / "out")
    before, seen = contents(out), []

    def write_and_fail(folder, files, write=conversion.write_companions):
        write(folder, files)
        seen.extend(path.name for path in folder.iterdir())
        if mishap == "kill":
            signal.raise_signal(signal.SIGTERM)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(conversion, "write_companions", write_and_fail)
    status, _, err = command("convert", source, out, "--overwrite", "--dtype", "float32")
    assert status != 0 and ("interrupted" if mishap == "kill" else "No space left") in err
    assert contents(out) == before and set(tmp_path.iterdir()) == {source, out}
    # What a kill without any clearing up would have left.
    assert "model.safetensors" in seen and "config.json" not in seen


def test_too_small_a_disk_is_refused_before_writing(source, refusal, monkeypatch):
    monkeypatch.setattr(writer.shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "has 1,000 free" in refusal(source)
