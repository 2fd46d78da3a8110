"""Times decoding and prefill on the CPU beside stock Transformers. `python -m benchmarks.cpu`"""

import argparse
import statistics

import torch
import transformers

from benchmarks.models import build_ours, build_stock, random_prompt
from benchmarks.timing import StepClock, generate, prefill_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="minicpm4-0.5b")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for dtype in (torch.float32, torch.bfloat16):
        models = {"ours": build_ours(arguments.preset, "cpu", dtype)}
        models["default"] = build_stock(arguments.preset, "cpu", dtype)
        rates: dict[str, list[tuple[float, float]]] = {side: [] for side in models}
        # The sides take turns, because a CPU's speed drifts by more than they differ.
        for _ in range(arguments.rounds):
            for side, model in models.items():
                prompt, clock = random_prompt(model, 1, 512), StepClock()
                generate(model, prompt, 16, streamer=clock)
                rates[side].append((1 / clock.median_step(), prefill_rate(model, prompt, repeats=1, warm_ups=1)))
        for side, rounds in rates.items():
            decoding, prefill = map(statistics.median, zip(*rounds, strict=True))
            print(f"{dtype} {side:8} decoding {decoding:6.1f}, prefill {prefill:6.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
