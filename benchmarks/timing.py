import statistics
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


def decode_rate(model: Any, prompt: torch.Tensor, tokens: int, repeats: int = 3, **options: Any) -> float:
    """Tokens per second of `generate`, less the time that the same call takes for its first token."""
    produced = generate(model, prompt, tokens + 1, **options).shape[1] - prompt.shape[1] - 1
    generate(model, prompt, 1, **options)  # A prompt's graph is captured on its second call.
    whole = seconds(lambda: generate(model, prompt, tokens + 1, **options), repeats)
    first = seconds(lambda: generate(model, prompt, 1, **options), repeats)
    return len(prompt) * produced / (whole - first)


def prefill_rate(model: Any, prompt: torch.Tensor, repeats: int = 5, warm_ups: int = 2) -> float:
    with torch.no_grad():
        seconds(lambda: model(prompt, logits_to_keep=1), warm_ups)
        return prompt.numel() / seconds(lambda: model(prompt, logits_to_keep=1), repeats)


def kernel_times(work: Callable[[], Any], most: int = 14) -> str:
    """The GPU time of `work`, by kernel. Kernels that overlap each count their wait."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(work)
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)[:most]
    return "\n".join(f"{e.device_time_total / 1e3:9.2f} ms {e.count:6} x  {e.key[:70]}" for e in events)
