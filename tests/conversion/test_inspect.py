"""`fleetlm inspect`."""

import re

import pytest

from benchmarks.presets import PRESETS
from fleetlm.conversion_scripts.convert import convert
from tests.cases import CASES, REFERENCE
from tests.conversion.folders import add_tokenizer, copy_case, editing_json, editing_weights


def rows_of(out):
    return dict(re.findall(r"^(\w+) +(.*)$", out, re.MULTILINE))


@pytest.mark.parametrize("case", [*CASES, "gpt-oss-mxfp4/original", "mistral3-image/consolidated"])
def test_sound_folders_have_no_faults(case, command):
    status, out, _ = command("inspect", REFERENCE / case)
    assert (status, rows_of(out)["Faults"]) == (0, "none")


@pytest.mark.parametrize(
    ("preset", "family", "parameters", "token_bytes", "weights"),
    [
        ("minicpm4-0.5b", "MiniCPM", "433,873,920", "12,288", "867.75 MB"),
        ("openpangu-embedded-7b", "openPangu", "8,030,887,936", "139,264", "16.06 GB"),
        ("openpangu-ultra", "openPangu", "733,8", "70,272", "1,467."),
        ("openpangu-r-72b", "openPangu", "76,7", "128,000", "153.5"),
        ("mistral-small-24b", "Mistral3", "24,011,361,280", "163,840", "48.02 GB"),
        ("gpt-oss-20b", "gpt-oss", "20,914,757,184", "24,576", "13.76 GB"),
        ("mobius", "Intern-S2-Mobius", "35,964,405,616", "20,480", "71.93 GB"),
    ],
)
def test_sizes_are_the_published_ones_from_the_config_alone(
    preset, family, parameters, token_bytes, weights, tmp_path, command
):
    PRESETS[preset]().to_json_file(tmp_path / "config.json")
    status, out, _ = command("inspect", tmp_path)
    rows = rows_of(out)
    assert status == 1 and "has no weights" in out
    assert rows["Family"].startswith(family) and rows["Parameters"].startswith(parameters)
    assert rows["Cache"].startswith(f"{token_bytes} bytes a token") and f": {weights}" in rows["Memory"]


def test_memory_counts_windows_and_the_context(tmp_path, command):
    PRESETS["gpt-oss-20b"]().to_json_file(tmp_path / "config.json")
    megabytes = 2048 * 12 * (10_000 + 128) / 1e6
    assert f"{megabytes:.2f} MB of cache for 10,000 tokens" in command("inspect", tmp_path, "--context", 10_000).out


def test_every_fault_is_listed(tmp_path, command):
    folder = convert(add_tokenizer(copy_case("minicpm-moe", tmp_path / "source")), tmp_path / "out")
    assert command("inspect", folder).status == 0
    with editing_weights(folder / "model.safetensors") as tensors:
        dropped = [name for name in tensors if "self_attn" in name or "layernorm" in name]
        for name in dropped:
            del tensors[name]
    with editing_json(folder / "generation_config.json") as settings:
        settings["eos_token_id"] = [2, 999]
    (folder / "tokenizer_config.json").write_text("{")
    (folder / "modeling_layers_norm.py").unlink()
    status, out, _ = command("inspect", folder)
    assert (status, rows_of(out)["Faults"]) == (1, str(len(dropped) + 3))
    for fault in (
        *dropped,
        "[2, 999], outside the vocabulary",
        "tokenizer_config.json",
        "modeling_layers_norm.py is missing",
    ):
        assert fault in out


def test_unusable_config_is_one_message(tmp_path, command):
    with editing_json(copy_case("minicpm-moe", tmp_path / "source") / "config.json") as config:
        config["num_experts_per_tok"] = 9
    status, _, err = command("inspect", tmp_path / "source")
    assert status == 1 and "config.json: `num_experts_per_tok` is 9" in err and len(err.splitlines()) == 1


def test_placement_on_devices_that_need_not_exist(tmp_path, command):
    PRESETS["mistral-small-24b"]().to_json_file(tmp_path / "config.json")
    out = command("inspect", tmp_path, "--devices", "0=30GB,1=30GB").out
    loads = [float(size) for size in re.findall(r"^GPU \d: ([\d.]+) GB", out, re.MULTILINE)]
    assert len(loads) == 2 and max(loads) < 30 and sum(loads) == pytest.approx(48.02, abs=0.02)
    assert "such as 0=24GB" in command("inspect", tmp_path, "--devices", "two").err


def test_a_byte_order_mark_is_named(tmp_path, command):
    path = copy_case("minicpm-dense", tmp_path / "marked") / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    status, _, err = command("inspect", path.parent)
    assert status == 0 and "config.json has a byte-order mark" in err
