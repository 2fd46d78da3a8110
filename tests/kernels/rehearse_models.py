"""`python -m tests.kernels.rehearse_models PRESET[+fp8] ...`: prints what prompts would compile after a rehearsal.

Nothing is really compiled: Triton's hook notes each kernel that it is asked for, and stops it there.
"""

import contextlib
import random
import sys
from unittest import mock

import torch
import triton

from benchmarks.models import build_ours
from fleetlm.modeling.generation.rehearsal import rehearse
from tests.kernels.compile_only import compiling_for


def late_kernels(preset, asked):
    model = build_ours(preset.removesuffix("+fp8"), "meta", fp8=preset.endswith("+fp8"), num_hidden_layers=6)
    limit, draw = model.text_stack.config.max_position_embeddings, random.Random(0)

    def prompt(length):
        model(torch.zeros(1, min(length, limit), dtype=torch.long, device="meta"), logits_to_keep=1)

    rehearse(model.text_stack, 1, torch.device("cpu"))
    rehearsed = len(asked)
    prompt(512)
    known = set(asked)
    for length in [1, 2, 16, 64, 80, 4096, 100_000, *(int(2 ** draw.uniform(0, 16)) for _ in range(20))]:
        prompt(length)
    late = sorted(name for name, _ in asked - known)
    rehearse(model.text_stack, 3, torch.device("cpu"))  # The cache has its mark, so this asks for no step of 3 rows.
    return rehearsed, late, len(asked - known) - len(late)


if __name__ == "__main__":
    asked = set()
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: asked.add((fn.name, key)) or True
    with torch.no_grad(), compiling_for(90), mock.patch.object(torch.cuda, "device", contextlib.nullcontext):
        for preset in sys.argv[1:]:
            asked.clear()
            print(preset, *late_kernels(preset, asked), sep=";")
