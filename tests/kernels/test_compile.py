"""The kernels compile for each GPU generation, within its shared memory, at the published sizes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Between them these launch the kernels of both passes, with the largest heads and every weight format.
PRESETS = ["gpt-oss-20b", "mobius", "openpangu-ultra", "openpangu-r-72b"]


def output_of(module, *arguments, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT / "src")} | variables
    command = [sys.executable, "-m", f"tests.kernels.{module}", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout.splitlines()


def test_after_the_first_call_no_prompt_length_compiles(tmp_path):
    presets = [*PRESETS, "minicpm4-8b", "minicpm4-8b+fp8", "minicpm-moe-8x2b", "mistral-small-24b"]
    lines = output_of("rehearse_models", *presets, TRITON_CACHE_DIR=str(tmp_path))
    assert len(lines) == len(presets)
    for line in lines:
        _, rehearsed, late, repeated = line.split(";")
        assert int(rehearsed) > 10 and (late, repeated) == ("[]", "0"), line


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_kernels_compile_and_fit(capability):
    presets = PRESETS + ["mobius+fp8"] * (capability >= 89)
    compiled = {line.split()[0] for line in output_of("compile_models", str(capability), *presets)}
    assert compiled >= {"_project", "_attend", "_attend_step", "_grouped_product", "_gate_up", "_delta_step", "_select"}
