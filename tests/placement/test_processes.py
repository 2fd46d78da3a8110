"""Two gloo processes on loopback equal one. A single launch runs every check in `ranks.py`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from fleetlm.modeling.layers.linear import Projection
from fleetlm.modeling.placement.parallel_plans import tensor_plan
from tests.placement.ranks import CHECKS, MODELS
from tests.tiny import tiny_model

ROOT = Path(__file__).parents[2]


def run_ranks(folder, checks=(), processes=2):
    """The failures of each process, by check."""
    for name, (kind, overrides) in MODELS.items():
        tiny_model(kind, **overrides).save_pretrained(folder / name)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "-m", "tests.placement.ranks", folder, *checks]
    environment = {"PYTHONPATH": str(ROOT / "src"), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(processes)]


# One test, so that parallel test workers do not each start the processes.
def test_every_architecture_and_plan(tmp_path):
    for results in run_ranks(tmp_path):
        assert results.keys() == CHECKS.keys()
        assert not any(results.values()), "\n".join(f"{name}: {error}" for name, error in results.items() if error)


def test_packed_projection_keeps_its_branch_whole_in_every_layer():
    model = tiny_model("gpt-oss")
    assert "model.layers.*.self_attn.sinks" in tensor_plan(model, 2)
    model.model.layers[1].self_attn.k_proj = Projection()
    assert tensor_plan(model, 2).keys() == {"model.embed_tokens", "lm_head"}
