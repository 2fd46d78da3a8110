"""Times a LoRA forward and backward pass with activation checkpointing.

python -m benchmarks.finetune gpt-oss-20b --tokens 2048 8192 --expert-ranks 0 4
"""

import argparse
import gc
from pathlib import Path

import torch
from peft import get_peft_model

from benchmarks.generate import record
from benchmarks.models import build_ours, random_prompt
from benchmarks.presets import PRESETS
from benchmarks.timing import kernel_times, seconds


def measure(preset: str, arguments: argparse.Namespace) -> None:
    model = build_ours(preset, arguments.device, **({"num_hidden_layers": 1} if arguments.device == "cpu" else {}))
    model.activation_checkpointing_enable()
    has_experts = getattr(model.text_stack.config, "num_experts_per_tok", 0)
    for rank in arguments.expert_ranks if has_experts else [0]:
        adapted = get_peft_model(model, model.lora_config(r=16, expert_rank=rank)).train()
        for tokens in arguments.tokens:
            ids = random_prompt(model, 1, tokens)

            def step(adapted: torch.nn.Module = adapted, ids: torch.Tensor = ids) -> None:
                adapted(input_ids=ids, labels=ids).loss.backward()
                adapted.zero_grad()

            step()
            if arguments.device == "cpu":
                continue
            torch.cuda.reset_peak_memory_stats()
            name = f"LoRA, {tokens} tokens" + (f", expert rank {rank}" if rank else "")
            record(
                arguments.out, preset, "ours", (name, tokens / seconds(step, 3 if tokens < 10000 else 1), "tokens/s")
            )
            record(arguments.out, preset, "ours", (f"{name}, peak", torch.cuda.max_memory_allocated() / 2**30, "GiB"))
            if arguments.profile:
                print(kernel_times(step))
        model = adapted.unload()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="+", choices=PRESETS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[2048])
    parser.add_argument("--expert-ranks", nargs="+", type=int, default=[0])
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries one layer, untimed")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    for preset in arguments.presets:
        measure(preset, arguments)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
