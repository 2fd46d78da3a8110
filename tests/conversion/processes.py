"""Fresh processes. Each costs seconds of imports, so a test gives one many folders."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def run_python(*arguments, cwd, **variables):
    inherited = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "FLEETLM_KERNELS")}
    options = {"cwd": cwd, "env": inherited | variables, "stdin": subprocess.DEVNULL, "capture_output": True}
    process = subprocess.run([sys.executable, *map(str, arguments)], text=True, **options)
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout


def run_stand_alone(workplace, folders, *, stock=None, kernels=False, hidden=(), new_tokens=4):
    """The results of `stand_alone_client.py`, run offline with an empty module cache."""
    workplace.mkdir(exist_ok=True)
    job = {"folders": folders, "stock": stock or {}, "hidden_packages": ["fleetlm", *hidden]}
    job |= {"device": "cuda" if kernels and torch.cuda.is_available() else "cpu", "reports_kernels": kernels}
    job |= {"new_tokens": new_tokens, "results": workplace / "results.pt"}
    (workplace / "job.json").write_text(json.dumps(job, default=str))
    variables = {
        "HF_HUB_CACHE": str(workplace / "hub"),
        "HF_MODULES_CACHE": str(workplace / "modules"),
        "HF_HUB_OFFLINE": "1",
    }
    client = Path(__file__).with_name("stand_alone_client.py")
    run_python("-P", client, "job.json", cwd=workplace, FLEETLM_KERNELS="triton" if kernels else "auto", **variables)
    return torch.load(job["results"])
