"""Times `from_pretrained` onto the GPU beside stock Llama on the same files. `python -m benchmarks.loading PRESET`"""

import argparse
import gc
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.generate import record
from benchmarks.models import build_ours, build_stock
from benchmarks.timing import seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", help="a dense MiniCPM or openPangu preset")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = build_ours(arguments.preset)
        model.save_pretrained(folder)
        weights, own_class = sum(parameter.nbytes for parameter in model.parameters()), type(model)
        stock = {"config": build_stock(arguments.preset, "meta").config, "use_kernels": False}
        del model
        loaders = {
            "ours": lambda: own_class.from_pretrained(folder, device_map="cuda"),
            "default": lambda: transformers.LlamaForCausalLM.from_pretrained(folder, device_map="cuda", **stock),
        }
        for side, load in loaders.items():
            times = []
            for _ in range(3):
                gc.collect()
                torch.cuda.reset_peak_memory_stats()
                times.append(seconds(load))
            record(arguments.out, arguments.preset, side, ("loading", sorted(times)[1], "s"))
            share = 100 * torch.cuda.max_memory_allocated() / weights
            record(arguments.out, arguments.preset, side, ("loading, peak over weights", share, "%"))


if __name__ == "__main__":
    main()
