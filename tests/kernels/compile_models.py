"""`python -m tests.kernels.compile_models CAPABILITY [PRESET[+fp8] ...]`: compiles what full-size models launch.

Prints each kernel's shared memory, and fails if one needs more than that GPU has.
"""

import sys

import torch

from benchmarks.models import build_ours
from benchmarks.presets import PRESETS
from fleetlm.hub_kernels.sampling.op import choose_tokens, commit_tokens
from fleetlm.hub_kernels.sampling.state import SamplingPlan
from fleetlm.modeling.generation.session import Session
from tests.kernels.compile_only import HARDWARE, compiling_for

# (rows, prompt tokens, tokens of the step that follows)
CALLS = ((1, 512, 1), (32, 128, 1), (3, 20, 5))
LAYERS = 5  # enough for every kind of layer


def run_calls(preset, calls):
    model = build_ours(preset.removesuffix("+fp8"), "meta", fp8=preset.endswith("+fp8"), num_hidden_layers=LAYERS)
    config = model.config
    for rows, prompt, step in calls:
        limit = config.get_text_config().max_position_embeddings
        ids = torch.zeros(rows, min(prompt, limit - step), dtype=torch.long, device="meta")
        cache = model(ids, logits_to_keep=1).cache
        logits = model(ids[:, :step], cache=cache).logits
    with torch.enable_grad():
        model.train().model(ids.new_zeros(1, 512)).last_hidden_state.sum().backward()
    return cache, logits


def run_sampling(cache, logits):
    session = Session(None, cache, len(logits), None)
    session.allocate(logits.shape[-1], logits.device)
    for plan in (SamplingPlan(), SamplingPlan(*[True] * 6)):
        commit_tokens(choose_tokens(logits, plan, session.state), session.state)


def compile_presets(capability, presets, calls=CALLS):
    with torch.no_grad(), compiling_for(capability) as compiled:
        for preset in presets:
            cache, logits = run_calls(preset, calls)
        run_sampling(cache, logits)
    return list(compiled.values())


if __name__ == "__main__":
    capability = int(sys.argv[1])
    kernels = compile_presets(capability, sys.argv[2:] or PRESETS)
    for kernel in kernels:
        print(kernel.name, kernel.metadata.shared)
    sys.exit(any(kernel.metadata.shared > HARDWARE[capability].shared_bytes for kernel in kernels))
