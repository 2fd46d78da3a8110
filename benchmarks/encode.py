"""Times Mistral Small as FLUX.2's text encoder: 512 positions, 60 of them real. `python -m benchmarks.encode`"""

import argparse
from pathlib import Path

import torch

from benchmarks.generate import record
from benchmarks.models import build_ours, random_prompt
from benchmarks.timing import seconds

POSITIONS, REAL, PADDING_ID = 512, 60, 11


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    out = parser.parse_args().out
    model = build_ours("mistral-small-24b", encoder_layers=30)
    torch.cuda.reset_peak_memory_stats()
    for side, real in (("left", slice(-REAL, None)), ("right", slice(REAL))):
        mask = torch.zeros(1, POSITIONS, dtype=torch.long, device="cuda")
        mask[:, real] = 1
        ids = random_prompt(model, 1, POSITIONS).masked_fill(mask == 0, PADDING_ID)

        def encode(ids: torch.Tensor = ids, mask: torch.Tensor = mask) -> torch.Tensor:
            states = model(input_ids=ids, attention_mask=mask, output_hidden_states=True, use_cache=False).hidden_states
            return torch.cat([states[layer] for layer in (10, 20, 30)], dim=-1)

        seconds(encode, 2)
        record(out, "flux2-encoder", "ours", (f"{side}-padded", seconds(encode, 9) * 1e3, "ms"))
    record(out, "flux2-encoder", "ours", ("peak memory", torch.cuda.max_memory_allocated() / 1e9, "GB"))


if __name__ == "__main__":
    main()
