"""Past each limit in docs/limits.md the commands refuse by name. The sizes here would exhaust any machine otherwise."""

import shutil

import pytest
import torch

from fleetlm.cli import main
from tests.conversion.folders import editing_json
from tests.tiny import tiny_class

HUGE = 10**9


def nested(levels):
    return [nested(levels - 1)] if levels else 0


# The model, the section of its config, the values put there, and what the message must hold.
PAST_THE_LIMITS = {
    "bytes": ("minicpm", None, {"notes": "x" * (4 << 20)}, "at most 4,194,304"),
    "nesting": ("minicpm", None, {"notes": nested(16)}, "more than 16 levels"),
    "keys": ("minicpm", None, {f"note{index}": 0 for index in range(2000)}, "at most 1,024"),
    "layers": ("gpt-oss", None, {"num_hidden_layers": HUGE, "layer_types": None}, "from 1 to 1024"),
    "banks": ("mobius", "text_config", {"num_blocks": HUGE}, "from 1 to 1024"),
    "vision layers": ("mobius", "vision_config", {"depth": HUGE}, "from 1 to 1024"),
    "experts": ("minicpm-moe", None, {"num_experts": HUGE}, "from 1 to 32768"),
    "draft experts": ("mobius", "text_config", {"mtp_num_experts": HUGE}, "from 1 to 32768"),
    "labels": ("minicpm", None, {"num_labels": 65537}, "from 1 to 65536"),
    "vision labels": ("mistral3", "vision_config", {"num_labels": 65537}, "from 1 to 65536"),
    "head": ("minicpm", None, {"head_dim": HUGE}, "from 2 to 65536"),
    "vision head": ("mistral3", "vision_config", {"head_dim": 65540}, "from 2 to 65536"),
    "any size": ("minicpm", None, {"vocab_size": 2 * HUGE}, "from 1 to 1073741824"),
}


@pytest.fixture
def edited(folder_of, tmp_path):
    def copy(name, section, values):
        folder = shutil.copytree(folder_of(name), tmp_path / "edited")
        with editing_json(folder / "config.json") as config:
            config.get(section, config).update(values)
        return folder

    return copy


@pytest.mark.parametrize("limit", PAST_THE_LIMITS)
def test_every_command_refuses(limit, edited, tmp_path, capsys):
    *change, message = PAST_THE_LIMITS[limit]
    folder = str(edited(*change))
    for command in (
        ["inspect", folder],
        ["convert", folder, str(tmp_path / "out")],
        ["chat", folder, "--prompt", "w30"],
    ):
        assert main(command) == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_missing_layers_are_refused_before_they_take_memory(edited):
    folder = edited("minicpm", None, {"num_hidden_layers": 40})
    with torch.profiler.profile(profile_memory=True) as profile, pytest.raises(ValueError, match="lacks tensors"):
        tiny_class("minicpm").from_pretrained(folder)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert allocated < 4 * (folder / "model.safetensors").stat().st_size
