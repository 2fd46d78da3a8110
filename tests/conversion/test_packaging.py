"""The wheel, and the memory that its `convert` takes."""

import shutil
import sys
import zipfile

import pytest
import torch
from safetensors.torch import save_file

from tests.conversion.processes import ROOT, run_python
from tests.tiny import tiny_class, tiny_config

FOLDERS = ("configuration", "conversion_scripts", "hub_kernels", "modeling")
MEASURE = """
import re, sys
from pathlib import Path
from fleetlm.cli import main

def status(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

before = status("VmRSS")
assert main(sys.argv[1:]) == 0
print(status("VmHWM") - before, sys.modules["fleetlm"].__file__)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy, so that the checkout gains no build folders."""
    copy = tmp_path_factory.mktemp("checkout")
    for name in (*FOLDERS, "src", "tests/conversion"):
        shutil.copytree(
            ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for path in (ROOT / "pyproject.toml", ROOT / "README.md", *ROOT.glob("LICENSE*")):
        shutil.copy(path, copy)
    run_python("-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=copy)
    return next(copy.glob("dist/*.whl")), copy


def test_wheel_holds_every_source_file_and_only_the_package(wheel):
    file, copy = wheel
    sources = {f"fleetlm/{path.relative_to(copy)}" for name in FOLDERS for path in (copy / name).rglob("*.py")}
    sources |= {str(path.relative_to(copy / "src")) for path in (copy / "src").rglob("*.py")}
    with zipfile.ZipFile(file) as archive:
        names = set(archive.namelist())
        entry_points = archive.read(next(name for name in names if name.endswith("entry_points.txt"))).decode()
    assert "fleetlm/modeling/layers/norm.py" in sources and "fleetlm/__main__.py" in sources
    assert {name for name in names if ".dist-info/" not in name} == sources
    assert "fleetlm = fleetlm.cli:main" in entry_points


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_installed_convert_never_holds_a_whole_tensor(wheel, tmp_path):
    with zipfile.ZipFile(wheel[0]) as archive:
        archive.extractall(tmp_path / "site")
    config = tiny_config("minicpm", hidden_size=1024, num_hidden_layers=1, intermediate_size=128, vocab_size=200_000)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in tiny_class("minicpm")(config).state_dict().items()}
    del shapes["lm_head.weight"]
    config.save_pretrained(tmp_path / "source")
    tensors = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "source" / "model.safetensors")

    arguments = ("convert", "source", "out", "--dtype", "float16", "--quantize", "fp8")
    growth, package = run_python("-c", MEASURE, *arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")).split(
        maxsplit=1
    )
    assert package.startswith(str(tmp_path / "site"))
    assert int(growth) < tensors["model.embed_tokens.weight"].nbytes
    for name in ("source", "out"):
        shutil.rmtree(tmp_path / name)
