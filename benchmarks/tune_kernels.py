"""Searches the kernels' tilings, one parameter at a time, inside a few layers of a real model.

    python -m benchmarks.tune_kernels minicpm4-8b:1 gpt-oss-20b:32 mobius:prefill

Each job prints, for each call of a tiling rule, what the rule gave and the best found. Jobs run side by side,
because compiling takes most of their time, and take turns at timing.
"""

import fcntl
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.models import build_ours, random_prompt
from fleetlm.hub_kernels.attention import kernel as attention
from fleetlm.hub_kernels.attention_step import kernel as attention_step
from fleetlm.hub_kernels.experts import grouped_kernel, pair_kernel
from fleetlm.hub_kernels.projection import kernel as projection

RULES = {
    "vector_tiling": (projection, {"rows": (1, 2, 4, 8, 16), "depth": (512, 1024, 2048, 4096), "warps": (1, 2, 4, 8), "prefetch": (0, 4096, 8192, 32768)}),
    "tile_tiling": (projection, {"rows": (16, 32, 64, 128), "depth": (64, 128, 256, 512), "splits": (1, 2, 4, 8), "stages": (3, 4, 6), "prefetch": (0, 1024, 4096), "warps": (2, 4, 8)}),
    "pair_tiling": (pair_kernel, {"rows": (2, 4, 8, 16, 32), "depth": (256, 512, 1024, 2048), "warps": (1, 2, 4, 8), "prefetch": (0, 1024, 4096)}),
    "grouped_tiling": (grouped_kernel, {"rows": (32, 64, 128, 256), "depth": (64, 128, 256, 512), "stages": (2, 3, 4, 6), "warps": (2, 4, 8), "prefetch": (0, 512, 4096)}),
    "step_tiling": (attention_step, {"keys": (32, 64, 128), "splits": (1, 4, 8, 16, 32, 64), "warps": (2, 4, 8), "stages": (2, 3)}),
    "attention_tiling": (attention, {"keys": (32, 64, 128), "queries": (64, 128), "warps": (4, 8), "stages": (2, 3, 4)}),
}  # fmt: skip
SECONDS_PER_JOB = 70
LOCK = Path(tempfile.gettempdir(), "fleetlm-tuning.lock")


def timed(run: Callable[[], Any], repeats: int) -> float:
    """The fastest run in microseconds, since other jobs' warm-ups can interrupt any one."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    with LOCK.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run()
        for event in events:
            event.record()
            run()
        torch.cuda.synchronize()
    return min(start.elapsed_time(end) for start, end in zip(events, events[1:], strict=False)) * 1e3


def workload(preset: str, kind: str) -> Callable[[], float]:
    """`kind` is "prefill", a batch size, or "<batch size>x<context>"."""
    is_small = preset == "minicpm4-0.5b"
    overrides: dict[str, Any] = {
        "num_hidden_layers": 12 if is_small else 2 if kind == "prefill" else 4,
        "vocab_size": 8192,
    }
    if preset == "mobius":
        overrides |= {"num_hidden_layers": 4, "num_blocks": 1, "num_experts": 1280, "mtp_num_hidden_layers": 0}
    model = build_ours(preset, **overrides)
    if kind == "prefill":
        prompt = random_prompt(model, 1, 2048 if preset == "mobius" else 4096)
        return lambda: (model(prompt, logits_to_keep=1), timed(lambda: model(prompt, logits_to_keep=1), 3))[1]
    rows, _, context = kind.partition("x")
    prompt = random_prompt(model, int(rows), int(context or (640 if rows == "1" else 192)))
    cache = model(prompt, logits_to_keep=1).cache
    ledger, tokens = cache.layers[0].ledger, prompt[:, :1].clone()
    ledger.reserve(prompt.shape[1] + 8)
    ledger.is_managed = True

    def step() -> None:
        model(tokens, cache=cache)
        ledger.counters -= 1

    def measure() -> float:
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            step()
            graph.capture_end()
        return timed(graph.replay, 8)

    return measure


def intercept_rules(chosen: dict[tuple, Any]) -> None:
    for name, (module, _) in RULES.items():

        def rule(*arguments: Any, name: str = name, original: Any = getattr(module, name)) -> Any:
            return chosen.setdefault((name, *arguments[:-1]), original(*arguments))

        setattr(module, name, rule)


@torch.no_grad()
def tune(job: str) -> None:
    chosen: dict[tuple, Any] = {}
    intercept_rules(chosen)
    measure = workload(*job.split(":"))
    chosen.clear()
    initial_time = best = measure()
    initial, gains, deadline = dict(chosen), dict.fromkeys(chosen, 0.0), time.time() + SECONDS_PER_JOB
    for _ in range(2):
        for key in initial:
            for field, values in RULES[key[0]][1].items():
                for value in values:
                    kept = chosen[key]
                    is_gated_split = field == "splits" and key[0] == "tile_tiling" and not key[5]
                    if value == getattr(kept, field) or is_gated_split or time.time() > deadline:
                        continue
                    chosen[key] = kept._replace(**{field: value})
                    try:
                        elapsed = measure()
                    except Exception:  # Some tilings do not compile, or do not fit.
                        elapsed = float("inf")
                    if elapsed < 0.998 * best:
                        gains[key], best = gains[key] + best - elapsed, elapsed
                    else:
                        chosen[key] = kept
    lines = [f"  {key}: {tuple(initial[key])} -> {tuple(chosen[key])} saves {gains[key]:.0f}" for key in initial]
    print(f"{job}: {initial_time:.0f} -> {best:.0f} us", *lines, sep="\n", flush=True)


if __name__ == "__main__":
    jobs = [multiprocessing.get_context("spawn").Process(target=tune, args=(job,)) for job in sys.argv[1:]]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join()
