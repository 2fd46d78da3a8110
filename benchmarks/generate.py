"""Times `generate()` and prefill on full-size random models, ours beside stock Transformers.

    python -m benchmarks.generate minicpm4-8b --sides ours default compiled

The method is in docs/speed.md. With `--out`, the rows are appended to a CSV file.
"""

import argparse
import csv
import datetime
import gc
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import torch
import transformers

from benchmarks.byte_limit import BANDWIDTH, step_bytes
from benchmarks.models import build_ours, build_stock, random_prompt
from benchmarks.presets import PRESETS
from benchmarks.timing import StepClock, decode_rate, extra_seconds, generate, kernel_times, prefill_rate, seconds
from fleetlm.modeling.generation.drafters import DraftWidth
from fleetlm.modeling.generation.loop import HEAD_DRAFTS

MEASURES = ("batch1", "batch32", "prefill", "first", "sampling", "streaming", "long", "drafts", "sweep", "plain")
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.95}
Row = tuple[str, float, str]  # what, value, unit


def word_tokenizer(model: Any) -> Any:
    """Has one made-up word for each id."""
    words = {f"w{index}": index for index in range(model.config.get_text_config().vocab_size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w0", eos_token="w2")


def streaming_rate(model: Any, prompt: torch.Tensor, tokens: int) -> float:
    """Through `pipeline` and `TextIteratorStreamer`."""
    tokenizer = word_tokenizer(model)
    pipe = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)
    text = tokenizer.decode(prompt[0])

    def run(count: int) -> None:
        streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
        pipe(text, max_new_tokens=count, min_new_tokens=count, do_sample=False, streamer=streamer)

    return tokens / extra_seconds(run, tokens)


def decoding(model: Any, name: str, prompt: torch.Tensor, tokens: int, **options: Any) -> Iterator[Row]:
    is_ours = hasattr(model, "kernel_report")
    rate = decode_rate(model, prompt, tokens, **options)
    yield name, rate, "tokens/s"
    if is_ours:
        moved, experts = step_bytes(model, generate(model, prompt, 16), prompt.shape[1] + tokens // 2)
        yield f"{name}, share of byte limit", 100 * rate / len(prompt) * moved / BANDWIDTH, "%"
        if experts:
            yield f"{name}, distinct experts", experts, "per layer"


def sweep(model: Any, limit: int) -> Iterator[Row]:
    """Sizes that no tiling was chosen for. The batches are ragged: up to half of each prompt is padding."""
    for rows in (2, 3, 7, 12, 50, 128):
        prompt = random_prompt(model, rows, 90)
        mask = (torch.arange(90) >= (torch.arange(rows) * 17 % 45)[:, None]).long().to(prompt.device)
        generate(model, prompt, 3, attention_mask=mask)
        clock = StepClock()
        generate(model, prompt, 12, attention_mask=mask, streamer=clock)
        yield f"step at batch {rows}", clock.median_step() * 1e3, "ms"
    for tokens in (1, 37, 300, 1500, 9000, 30000):
        if tokens < limit:
            rate = prefill_rate(model, random_prompt(model, 1, tokens), *((1, 1) if tokens > 8192 else (3, 2)))
            yield f"prompt of {tokens}", tokens / rate * 1e3, "ms"


def measure(model: Any, side: str, measures: list[str], tokens: int) -> Iterator[Row]:
    options = {"cache_implementation": "static"} if side == "compiled" else {}
    limit, prompt = model.config.get_text_config().max_position_embeddings, random_prompt(model, 1, 512)
    torch.cuda.reset_peak_memory_stats()
    if "first" in measures or "batch1" in measures:
        # Stock Transformers compiles or plans for each length, so its warm-up has the full one.
        count = 8 if side == "ours" else tokens + 1
        calls = 3 if "first" in measures else 2  # The second one captures the prompt's graph.
        first, *_, later = (seconds(lambda: generate(model, prompt, count, **options)) for _ in range(calls))
    if "first" in measures:
        yield "first call, extra", first - later, "s"
    if "batch1" in measures:
        yield from decoding(model, "batch 1", prompt, tokens, **options)
        yield "batch 1, peak memory", torch.cuda.max_memory_allocated() / 2**30, "GiB"
    if "batch32" in measures:
        batch = random_prompt(model, 32, 128)
        if side != "ours":
            generate(model, batch, tokens // 2 + 1, **options)
        yield from decoding(model, "batch 32", batch, tokens // 2, **options)
    if "prefill" in measures and side != "compiled":
        yield "prefill", prefill_rate(model, random_prompt(model, 1, 4096)), "tokens/s"
    if "sweep" in measures and side != "compiled":
        yield from sweep(model, limit)
    if side != "ours":
        return
    if "plain" in measures:
        with mock.patch.dict(os.environ, FLEETLM_KERNELS="torch"):
            yield "prefill, plain path", prefill_rate(model, random_prompt(model, 1, 4096), 1, 1), "tokens/s"
            clock = StepClock()
            generate(model, prompt, 8, streamer=clock)
            yield "batch 1, plain path", 1 / clock.median_step(), "tokens/s"
    if "sampling" in measures:
        yield "sampling", decode_rate(model, prompt, tokens, **SAMPLING), "tokens/s"
    if "streaming" in measures:
        yield "streaming", streaming_rate(model, prompt, tokens), "tokens/s"
    if "long" in measures:
        long_prompt = random_prompt(model, 1, min(limit, 32768) - 70)
        clock = StepClock()
        torch.cuda.reset_peak_memory_stats()
        generate(model, long_prompt, 33, streamer=clock)
        yield f"step after {long_prompt.shape[1]} tokens", clock.median_step() * 1e3, "ms"
        yield f"step after {long_prompt.shape[1]} tokens, peak", torch.cuda.max_memory_allocated() / 2**30, "GiB"
    if "drafts" in measures:
        generate(model, prompt, tokens, prompt_lookup_num_tokens=4, **SAMPLING)  # Each draft width has its own graph.
        yield "prompt lookup", decode_rate(model, prompt, tokens, prompt_lookup_num_tokens=4, **SAMPLING), "tokens/s"
        if getattr(model, "draft_block", None) is not None:
            with mock.patch.object(DraftWidth, "next", lambda self: HEAD_DRAFTS):
                yield f"round of {HEAD_DRAFTS} drafts", 1e3 / decode_rate(model, prompt, 64, use_mtp=True), "ms"
            yield "draft head, none accepted", decode_rate(model, prompt, tokens, use_mtp=True), "tokens/s"


def print_profiles(model: Any) -> None:
    for rows, length, tokens in ((1, 2, 21), (32, 1, 6), (1, 4096 - 1, 1)):
        prompt = random_prompt(model, rows, length)
        generate(model, prompt, tokens)
        print(f"{rows} x {length} + {tokens} tokens")
        print(kernel_times(lambda prompt=prompt, tokens=tokens: generate(model, prompt, tokens), most=10))


def print_round_profile(model: Any) -> None:
    prompt = random_prompt(model, 1, 2)
    with mock.patch.object(DraftWidth, "next", lambda self: HEAD_DRAFTS):
        generate(model, prompt, 4, use_mtp=True)
        print(f"20 rounds of {HEAD_DRAFTS} drafts")
        print(kernel_times(lambda: generate(model, prompt, 21, use_mtp=True)))


def record(path: Path | None, preset: str, side: str, row: Row) -> None:
    what, value, unit = row
    print(f"{preset:22} {side:9} {what:34} {value:12,.2f} {unit}", flush=True)
    if path is not None:
        versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
        with path.open("a", newline="") as file:
            fields = [preset, side, what, f"{value:.2f}", unit, torch.cuda.get_device_name(), versions]
            csv.writer(file, lineterminator="\n").writerow([*fields, datetime.date.today()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="+", choices=PRESETS)
    parser.add_argument(
        "--sides", nargs="+", choices=("ours", "default", "compiled"), default=["ours", "default", "compiled"]
    )
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=list(MEASURES[:3]))
    parser.add_argument("--tokens", type=int, default=128, help="new tokens at batch 1; batch 32 takes half")
    parser.add_argument("--fp8", action="store_true", help="give our model FP8 weights")
    parser.add_argument("--profile", action="store_true", help="also print our time by kernel")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU; `python -m benchmarks.cpu` times the CPU path")
    transformers.logging.set_verbosity_error()
    for preset in arguments.presets:
        for side in arguments.sides:
            try:
                model = build_ours(preset, fp8=arguments.fp8) if side == "ours" else build_stock(preset)
            except ValueError as error:
                print(error)
                continue
            for row in measure(model, side, arguments.measures, arguments.tokens):
                record(arguments.out, preset + "+fp8" * (arguments.fp8 and side == "ours"), side, row)
            if arguments.profile and side == "ours":
                print_profiles(model)
                if getattr(model, "draft_block", None) is not None:
                    print_round_profile(model)
            del model
            torch.compiler.reset()
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
