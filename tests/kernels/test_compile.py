"""The kernels compile for each GPU generation, within its shared memory, at the published sizes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Between them these launch the kernels of both passes, with the largest heads and every weight format.
PRESETS = ["gpt-oss-20b", "mobius", "openpangu-ultra", "openpangu-r-72b"]


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_kernels_compile_and_fit(capability):
    presets = PRESETS + ["mobius+fp8"] * (capability >= 89)
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(ROOT / "src")}
    command = [sys.executable, "-m", "tests.kernels.compile_models", str(capability), *presets]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    compiled = {line.split()[0] for line in result.stdout.splitlines()}
    assert compiled >= {"_project", "_attend", "_attend_step", "_grouped_product", "_gate_up", "_delta_step", "_select"}
