"""Times decoding and prefill on the CPU beside stock Transformers. `python -m benchmarks.cpu`"""

import argparse

import torch
import transformers

from benchmarks.models import build_ours, build_stock, random_prompt
from benchmarks.timing import decode_rate, prefill_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", nargs="?", default="minicpm4-0.5b")
    preset = parser.parse_args().preset
    transformers.logging.set_verbosity_error()
    for dtype in (torch.float32, torch.bfloat16):
        for side, build in (("ours", build_ours), ("default", build_stock)):
            model = build(preset, "cpu", dtype)
            decoding = decode_rate(model, random_prompt(model, 1, 64), 64)
            prefill = prefill_rate(model, random_prompt(model, 1, 512), repeats=3, warm_ups=1)
            print(f"{preset} {dtype} {side:8} decoding {decoding:6.1f}, prefill {prefill:6.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
