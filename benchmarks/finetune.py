"""Times LoRA of rank 16 with activation checkpointing.

    python -m benchmarks.finetune gpt-oss-20b --tokens 2048 8192 --expert-ranks 0 4

`ours`, `default` and `liger` time a forward and a backward pass. `sft` times whole steps of TRL's `SFTTrainer`.
"""

import argparse
import gc
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from benchmarks.generate import record, word_tokenizer
from benchmarks.models import build_ours, build_stock, random_prompt
from benchmarks.presets import PRESETS
from benchmarks.timing import kernel_times, seconds


def pass_seconds(model: Any, ids: torch.Tensor, profile: bool) -> float:
    def step() -> None:
        model(input_ids=ids, labels=ids).loss.backward()
        model.zero_grad()

    seconds(step, 2 if ids.numel() < 10000 else 1)  # compiles, then captures
    if profile:
        print(kernel_times(step))
    return seconds(step, 3 if ids.numel() < 10000 else 1)


def trainer_seconds(model: Any, ids: torch.Tensor) -> float:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            seconds(lambda: None)  # waits for the device
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        options = {"max_length": None, "router_aux_loss_coef": 0.0, "use_cpu": not ids.is_cuda, "disable_tqdm": True}
        settings = SFTConfig(folder, per_device_train_batch_size=1, max_steps=8, save_strategy="no", **options)
        data = Dataset.from_dict({"input_ids": ids.tolist() * 8})
        tokenizer = word_tokenizer(model)
        SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer, callbacks=[Clock()]).train()
    return statistics.median(after - before for before, after in itertools.pairwise(ends))


def adapted_model(preset: str, side: str, expert_rank: int) -> Any:
    if side in ("ours", "sft"):
        model = build_ours(preset)
        config = model.lora_config(r=16, expert_rank=expert_rank)
    else:
        model, config = build_stock(preset), LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    if side == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)  # This also changes every later Llama, so it goes last.
    model.activation_checkpointing_enable()
    return get_peft_model(model, config).train()


def measure(preset: str, side: str, rank: int, arguments: argparse.Namespace) -> None:
    model = adapted_model(preset, side, rank)
    for tokens in arguments.tokens:
        ids = random_prompt(model, 1, tokens)
        torch.cuda.reset_peak_memory_stats()
        elapsed = trainer_seconds(model, ids) if side == "sft" else pass_seconds(model, ids, arguments.profile)
        name = f"LoRA, {tokens} tokens" + (f", expert rank {rank}" if rank else "")
        record(arguments.out, preset, side, (name, tokens / elapsed, "tokens/s"))
        record(arguments.out, preset, side, (f"{name}, peak", torch.cuda.max_memory_allocated() / 2**30, "GiB"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="+", choices=PRESETS)
    parser.add_argument("--sides", nargs="+", choices=("ours", "sft", "default", "liger"), default=["ours"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[2048])
    parser.add_argument("--expert-ranks", nargs="+", type=int, default=[0])
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    for preset in arguments.presets:
        for side in arguments.sides:
            for rank in arguments.expert_ranks:
                measure(preset, side, rank, arguments)
                gc.collect()
                torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
