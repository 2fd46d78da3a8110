"""What FP8 costs SmolLM2-135M in perplexity, on the CPU. `python -m benchmarks.fp8_perplexity`"""

import argparse
import platform
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.texts import converted_smollm, python_manual

WINDOWS, WINDOW_TOKENS = 16, 512


def spread_windows(tokenizer: Any) -> torch.Tensor:
    ids = torch.tensor(tokenizer(python_manual(), verbose=False).input_ids)
    return ids.unfold(0, WINDOW_TOKENS, len(ids) // WINDOWS)[:WINDOWS]


@torch.no_grad()
def score(model: Any, windows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each window's mean loss, and the likeliest token at each position."""
    losses, choices = [], []
    for window in windows:
        logits = model(window[None], use_cache=False).logits[0, :-1]
        losses.append(F.cross_entropy(logits, window[1:]))
        choices.append(logits.argmax(-1))
    return torch.stack(losses), torch.stack(choices)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name, quantize in (("bfloat16", None), ("fp8", "fp8")):
            # Activations are float32, so that the weights' rounding is the only difference.
            model, tokenizer = converted_smollm(Path(folder, name), torch.float32, quantize)
            losses, choices = score(model, spread_windows(tokenizer))
            results.append((losses, choices))
            print(f"{name} weights: perplexity {losses.mean().exp():.3f}")
    (wide_losses, wide_choices), (losses, choices) = results
    change = losses - wide_losses
    print(f"change: {change.mean().expm1():+.2%} (standard error over windows {change.std() / WINDOWS**0.5:.2%})")
    print(f"same likeliest token: {(choices == wide_choices).float().mean():.1%} of {choices.numel():,} positions")
    print(f"blocks of {model.config.packing.fp8_block}; the manual of Python {platform.python_version()}")


if __name__ == "__main__":
    main()
