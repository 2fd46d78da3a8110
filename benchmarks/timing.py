import collections
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch


def seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    """The median wall time, device work included."""
    times = []
    for _ in range(repeats):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def generate(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> torch.Tensor:
    options.setdefault("attention_mask", torch.ones_like(prompt))
    return model.generate(prompt, max_new_tokens=tokens, pad_token_id=0, **options)


def extra_seconds(run: Callable[[int], Any], tokens: int) -> float:
    """What `tokens` further tokens add to a call that makes one. Short runs are repeated for a median."""
    seconds(lambda: run(3), 2)  # compiles and captures
    warm_up = seconds(lambda: run(tokens + 1))  # A cache that grows is captured again.
    first = seconds(lambda: run(1), 3)
    return seconds(lambda: run(tokens + 1), 1 if warm_up > 0.5 else 3) - first


def decode_rate(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> float:
    """Tokens per second of `generate`, without its prompt."""

    def run(count: int) -> None:
        if generate(model, prompt, count, **options).shape[1] != prompt.shape[1] + count:
            raise RuntimeError("The random model drew its stop token; use another prompt.")

    return len(prompt) * tokens / extra_seconds(run, tokens)


def prefill_rate(model: Any, prompt: torch.Tensor, repeats: int = 5, warm_ups: int = 2) -> float:
    with torch.no_grad():
        seconds(lambda: model(prompt, logits_to_keep=1), warm_ups)
        return prompt.numel() / seconds(lambda: model(prompt, logits_to_keep=1), repeats)


class StepClock:
    """After a long prompt the prefill's own spread would drown the steps, so they are timed as they arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def median_step(self) -> float:
        return torch.tensor(self.times, dtype=torch.float64)[2:].diff().median().item()


def kernel_times(work: Callable[[], Any], most: int = 16) -> str:
    """The GPU time of `work`, by kernel and grid. Kernels overlap, so each counts from its predecessor's end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(work)
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        with open(file.name) as trace:
            events = [e for e in json.load(trace)["traceEvents"] if e.get("cat") in ("kernel", "gpu_memcpy")]
    spans, end = collections.defaultdict(list), min(event["ts"] for event in events)
    for event in sorted(events, key=lambda event: event["ts"] + event["dur"]):
        start = max(end, event["ts"])
        spans["idle"].append(start - end)
        end = event["ts"] + event["dur"]
        spans[f"{event['name'][:60]} {event['args'].get('grid', '')}"].append(end - start)
    rows = sorted(spans.items(), key=lambda item: -sum(item[1]))[:most]
    return "\n".join(f"{sum(t) / 1e3:9.2f} ms {len(t):6} x {statistics.median(t):8.1f} us  {name}" for name, t in rows)
