"""Searches the kernels' tilings, one parameter at a time, inside a few layers of a real model.

    python -m benchmarks.tune_kernels minicpm4-8b:1 gpt-oss-20b:32:grouped,tile mobius+fp8:prefill:attention

Each job prints, for each call of a tiling rule, what the rule gave and the best found. Jobs run side by side,
because compiling takes most of their time, and take turns at timing.
"""

import fcntl
import functools
import itertools
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.models import build_ours, random_prompt
from fleetlm.hub_kernels.attention import kernel as attention
from fleetlm.hub_kernels.attention_step import kernel as attention_step
from fleetlm.hub_kernels.experts import grouped_kernel, grouping, pair_kernel
from fleetlm.hub_kernels.launch import launch
from fleetlm.hub_kernels.projection import kernel
from fleetlm.hub_kernels.projection import plan as projection

# For each rule: its module, and the groups of parameters that are varied together.
RULES: dict[str, tuple[Any, list[dict[str, tuple[int, ...]]]]] = {
    "vector_tiling": (
        projection,
        [{"rows": (2, 1, 4, 8), "depth": (1024, 2048, 4096)}, {"warps": (1, 2, 4, 8)}, {"prefetch": (0, 8192, 32768)}],
    ),
    "tile_tiling": (
        projection,
        [
            {"rows": (32, 64, 128), "splits": (1, 2, 4)},
            {"depth": (64, 128, 256), "stages": (3, 5)},
            {"prefetch": (0, 1024, 4096)},
        ],
    ),
    "gate_up_tiling": (pair_kernel, [{"rows": (2, 4, 8, 16), "depth": (512, 1024, 2048)}, {"warps": (1, 2, 4, 8)}]),
    "down_tiling": (
        pair_kernel,
        [{"rows": (1, 2, 4), "depth": (512, 1024, 2048)}, {"warps": (1, 2, 4, 8)}],
    ),
    "grouped_tiling": (
        grouped_kernel,
        [
            {"rows": (64, 128, 256), "warps": (4, 8)},
            {"depth": (64, 128, 256), "stages": (2, 3, 4)},
            {"splits": (1, 2, 4, 8)},
        ],
    ),
    "step_tiling": (
        attention_step,
        [{"keys": (32, 64, 128), "warps": (4, 8)}, {"splits": (1, 16, 32, 64)}, {"stages": (2, 3, 4)}],
    ),
    "attention_tiling": (
        attention,
        [{"queries": (64, 128), "keys": (64, 128), "warps": (4, 8)}, {"stages": (2, 3, 4)}],
    ),
}
SECONDS_PER_JOB = 35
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
    return min(start.elapsed_time(end) for start, end in itertools.pairwise(events)) * 1e3


def launches_timed(run: Callable[[], Any]) -> Callable[[], float]:
    """Times only the launches of the tuned prefill kernels: a few layers would be bound by the host."""

    def measure() -> float:
        launches: list[Callable[[], None]] = []

        def keep(*arguments: Any, **options: Any) -> None:
            launches.append(lambda: launch(*arguments, **options))
            launches[-1]()

        with mock.patch.object(attention, "launch", keep), mock.patch.object(grouped_kernel, "launch", keep):
            run()
        return timed(captured(lambda: [again() for again in launches]).replay, 2)

    return measure


def captured(run: Callable[[], Any]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        run()
        graph.capture_end()
    return graph


def workload(preset: str, kind: str) -> Callable[[], float]:
    """`kind` is "prefill", "prefill<tokens in an expert tile>", a batch size, or "<batch size>x<context>"."""
    is_small = preset == "minicpm4-0.5b"
    overrides: dict[str, Any] = {
        "num_hidden_layers": 12 if is_small else 1 if kind.startswith("prefill") else 4,
        "vocab_size": 8192,
    }
    if preset.startswith("mobius"):
        overrides |= {
            "num_hidden_layers": 4,
            "num_blocks": 1,
            "num_experts": 2560 if kind == "1" else 640,
            "mtp_num_hidden_layers": 0,
        }
    model = build_ours(preset.removesuffix("+fp8"), fp8=preset.endswith("+fp8"), **overrides)
    if kind.startswith("prefill"):
        if tile := kind.removeprefix("prefill"):
            grouping.tile_tokens = lambda *_: int(tile)
        prompt = random_prompt(model, 1, 2048 if preset == "mobius" else 4096)
        return launches_timed(lambda: model(prompt, logits_to_keep=1, output_router_logits=True))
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
        return timed(captured(step).replay, 8)

    return measure


def intercept_rules(chosen: dict[tuple, Any]) -> None:
    kernel.plan_projection = projection.plan_projection.__wrapped__  # Its cache would hide the trials.

    def rule(name: str, original: Callable[..., Any], *arguments: Any) -> Any:
        return chosen.setdefault((name, *arguments[:-1]), original(*arguments))

    for name, (module, _) in RULES.items():
        setattr(module, name, functools.partial(rule, name, getattr(module, name)))


@torch.no_grad()
def tune(job: str) -> None:
    preset, kind, *only = job.split(":")
    chosen: dict[tuple, Any] = {}
    intercept_rules(chosen)
    measure = workload(preset, kind)
    chosen.clear()
    initial_time = best = min(measure(), measure())
    initial = {key: rule for key, rule in chosen.items() if not only or key[0].startswith(tuple(only[0].split(",")))}
    gains, deadline = dict.fromkeys(initial, 0.0), time.time() + SECONDS_PER_JOB
    for key in [*initial, *initial]:
        may_split = key[0] == "step_tiling" or (
            key[6] if key[0] == "tile_tiling" else key[0] == "grouped_tiling" and key[6]
        )
        for group in RULES[key[0]][1]:
            for values in itertools.product(*group.values()):
                kept = chosen[key]
                trial = kept._replace(**dict(zip(group, values, strict=True)))
                if trial == kept or (trial.splits > 1 and not may_split) or time.time() > deadline:
                    continue
                chosen[key] = trial
                try:
                    elapsed = measure()
                except Exception:  # Some tilings do not compile, or do not fit.
                    elapsed = float("inf")
                if elapsed < 0.997 * best:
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
