"""How time and memory grow from a usual job to one ten times its size. `python -m benchmarks.scaling [JOB...]`

The models are narrow and run on one CPU thread, so that bookkeeping is not hidden behind products. Needs Linux.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.timing import generate
from fleetlm.conversion_scripts.convert import convert
from tests.cases import random_ids
from tests.tiny import tiny_class, tiny_model

FACTOR = 10
CHECKPOINT_STEPS = ("load", "convert", "generate")
ATTENTION_KINDS = ("minicpm", "gpt-oss", "mobius", "openpangu-ultra", "openpangu-pro")


class Job(NamedTuple):
    """`grows` is a config field, or `rows`, `prompt` or `new_tokens`."""

    model: str
    grows: str
    usual: int
    steps: tuple[str, ...] = ("generate",)
    fixed: dict[str, int] = {}


JOBS = {
    "layers": Job("mobius", "num_hidden_layers", 40, CHECKPOINT_STEPS),
    "experts": Job("mobius", "num_experts", 2560, CHECKPOINT_STEPS),
    "tensors-wide": Job("minicpm-moe", "num_experts", 128, CHECKPOINT_STEPS, {"num_hidden_layers": 8}),
    "tensors-deep": Job("minicpm-moe", "num_hidden_layers", 32, CHECKPOINT_STEPS, {"num_experts": 32}),
    **{f"prompt-{name}": Job(name, "prompt", 2000) for name in ATTENTION_KINDS},
    **{f"new-tokens-{name}": Job(name, "new_tokens", 250) for name in ("minicpm", "mobius")},
    "rows": Job("mobius", "rows", 32),
}


def prepare(job: Job, size: int, step: str, folder: Path) -> Callable[[], Any]:
    """The step, ready to run on the checkpoint in `folder`."""
    if step == "convert":
        return lambda: convert(folder, tempfile.mkdtemp(dir=folder.parent))
    if step == "load":
        return lambda: tiny_class(job.model).from_pretrained(folder)
    model = tiny_class(job.model).from_pretrained(folder)
    request = {"rows": 1, "prompt": 64, "new_tokens": 8} | {job.grows: size}
    ids = random_ids(request["rows"], request["prompt"])
    return lambda: generate(model, ids, request["new_tokens"], do_sample=False)


def save(job: Job, size: int, folder: Path) -> None:
    grown = {} if job.grows in ("rows", "prompt", "new_tokens") else {job.grows: size}
    tiny_model(job.model, max_position_embeddings=1 << 16, **job.fixed | grown).save_pretrained(folder)


def resident_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(job: Job, size: int, step: str, folder: Path) -> tuple[float, float]:
    """(CPU seconds, megabytes added at the peak), after a small run that pays for lazy imports."""
    prepare(job, 4, step, folder.with_name("small"))()
    work = prepare(job, size, step, folder)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, start = resident_megabytes("VmRSS"), time.process_time()
    work()
    return time.process_time() - start, resident_megabytes("VmHWM") - before


def settle() -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("ignore", message=".*tokenizer")


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Memory that an earlier step has freed would hide this one's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def table_rows(name: str, job: Job) -> Iterator[str]:
    sizes = job.usual, FACTOR * job.usual
    with tempfile.TemporaryDirectory() as workplace:
        in_new_process(save, job, 4, Path(workplace, "small"))
        for size in sizes:
            in_new_process(save, job, size, Path(workplace, str(size)))
        for step in job.steps:
            results = (in_new_process(measure, job, size, step, Path(workplace, str(size))) for size in sizes)
            (seconds, memory), (more_seconds, more_memory) = results
            yield (
                f"| `{name}` | {sizes[0]:,} → {sizes[1]:,} | {step} | {seconds:.2f} → {more_seconds:.2f} "
                f"| {more_seconds / seconds:.1f} | {memory:.0f} → {more_memory:.0f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)} (default: all)")
    names = parser.parse_args().jobs or list(JOBS)
    if unknown := set(names) - set(JOBS):
        parser.error(f"unknown jobs {', '.join(sorted(unknown))}; there are {', '.join(JOBS)}")
    settle()
    print("| Job | Size | Step | Seconds | Ratio | Added MB |\n|---|---|---|---|---|---|", flush=True)
    for name in names:
        for row in table_rows(name, JOBS[name]):
            print(row, flush=True)


if __name__ == "__main__":
    main()
