"""Fine-tunes a model on conversations with LoRA, and saves the result as a stand-alone folder.

Each line of the data is {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}]}.
"""

import argparse
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from chat_data import IGNORED, DataError, Sample, read_samples
from datasets import Dataset
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import fleetlm


def positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return positive_number


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("model", help="a folder or Hub name of a model of one of the five families")
    add("data", type=Path, help="conversations in JSON Lines")
    add("output", type=Path, help="a new folder for the merged model, adapter/, checkpoints/ and loss.png")
    add("--epochs", type=positive(float), default=3, help="passes over the data (default: %(default)s)")
    add("--learning-rate", type=positive(float), default=2e-4, help="default: %(default)s")
    add("--rank", type=positive(int), default=16, help="of the adapters (default: %(default)s)")
    add("--expert-rank", type=int, help="of the experts' adapters, 0 for none (default: --rank, or what fits)")
    add("--batch-size", type=positive(int), default=4, help="samples in one forward (default: %(default)s)")
    add("--accumulation", type=positive(int), default=1, help="forwards in one update (default: %(default)s)")
    add("--max-length", type=positive(int), default=4096, help="tokens in a sample (default: %(default)s)")
    add("--packing", action="store_true", help="fill rows of --max-length tokens with several samples")
    add("--resume", action="store_true", help="continue from the last checkpoint in the output folder")
    add("--check", action="store_true", help="only read the data and show what would be learnt")
    return parser.parse_args(arguments)


def describe(samples: list[Sample], tokenizer: Any) -> str:
    answers = [[label for label in sample["labels"] if label != IGNORED] for sample in samples]
    tokens = sum(len(sample["input_ids"]) for sample in samples)
    return (
        f"{len(samples):,} samples with {tokens:,} tokens, of which {sum(map(len, answers)):,} are learnt.\n"
        f"The first sample teaches {tokenizer.decode(answers[0])!r}."
    )


def load_model(name: str) -> Any:
    placement = {"dtype": torch.float32}
    if torch.cuda.is_available():
        placement = {"dtype": torch.bfloat16, "device_map": "cuda"}
    model = AutoModelForCausalLM.from_pretrained(name, **placement)
    if not hasattr(model, "lora_config"):
        sys.exit(f"{name} is a {type(model).__name__}, which is none of fleetlm's families. See `fleetlm convert`.")
    return model


def new_trainer(options: argparse.Namespace, samples: list[Sample], tokenizer: Any) -> SFTTrainer:
    model = load_model(options.model)
    settings = SFTConfig(
        output_dir=str(options.output / "checkpoints"),
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=options.batch_size,
        gradient_accumulation_steps=options.accumulation,
        max_length=options.max_length,
        packing=options.packing,
        pad_to_multiple_of=None,
        router_aux_loss_coef=0.0,  # The routers are frozen.
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        use_cache=True,  # `Trainer` writes this into the saved config.
        logging_steps=1,
        save_steps=200,
        save_total_limit=1,
        disable_tqdm=False,
        report_to="none",
    )
    adapters = model.lora_config(r=options.rank, lora_alpha=2 * options.rank, expert_rank=options.expert_rank)
    dataset = Dataset.from_list(samples)
    return SFTTrainer(model, settings, train_dataset=dataset, processing_class=tokenizer, peft_config=adapters)


def plot_losses(history: list[dict[str, Any]], path: Path) -> None:
    steps, losses = zip(*((entry["step"], entry["loss"]) for entry in history if "loss" in entry), strict=True)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, losses, marker="." if len(steps) < 100 else None)
    axes.set(title="Training loss", xlabel="update", ylabel="cross-entropy per answer token", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=150)


def save_results(trainer: SFTTrainer, options: argparse.Namespace) -> None:
    model = trainer.model
    model.save_pretrained(options.output / "adapter")  # First, since merging may run out of memory.
    plot_losses(trainer.state.log_history, options.output / "loss.png")
    packing = model.config.packing
    if packing.fp8_block or (packing.has_mxfp4 and options.expert_rank != 0):
        print("Unpacking the weights on the CPU, to merge their adapters.")
        model.cpu().dequantize()
    model.merge_and_unload(safe_merge=True).save_pretrained(options.output)
    trainer.processing_class.save_pretrained(options.output)


def main(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    output, checkpoint = options.output, None
    if options.resume:
        checkpoint = get_last_checkpoint(output / "checkpoints") if (output / "checkpoints").is_dir() else None
        if checkpoint is None:
            sys.exit(f"{output} holds no checkpoint to resume from.")
    elif not options.check and output.exists() and (output.is_file() or any(p.is_file() for p in output.rglob("*"))):
        sys.exit(f"{output} is not empty. Choose another folder, or pass --resume.")

    fleetlm.override_builtin()
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        if not tokenizer.chat_template:
            sys.exit(f"{options.model} has no chat template, so it cannot be trained on conversations.")
        samples = read_samples(options.data, tokenizer, options.max_length)
    except (DataError, OSError) as error:
        sys.exit(str(error))
    print(describe(samples, tokenizer))
    if options.check:
        return
    trainer = new_trainer(options, samples, tokenizer)
    trainer.train(resume_from_checkpoint=checkpoint)
    if trainer.is_world_process_zero():
        save_results(trainer, options)
        print(f"Saved the model in {output}, and the loss curve in {output / 'loss.png'}.")


if __name__ == "__main__":
    main()
