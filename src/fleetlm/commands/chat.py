"""Hold a conversation with a model, or answer one prompt."""

import argparse
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig, TextStreamer, set_seed

from ..conversion_scripts.checkpoint import Checkpoint, raise_faults, recognise
from ..conversion_scripts.companions import has_tokenizer, read_companions, write_companions
from ..conversion_scripts.layouts.published import PUBLISHED
from ..conversion_scripts.precision import DTYPES
from ..conversion_scripts.source import Source
from .arguments import add_checkpoint, positive_integer

# gpt-oss reasons first and marks its answer so. Without the marks, the two would run into each other.
FINAL_CHANNEL = "<|channel|>final<|message|>"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser)
    parser.add_argument("--prompt", help="answer this and exit")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--max-new-tokens", type=positive_integer, default=1024, help="default: %(default)s")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: the checkpoint's settings)")
    parser.add_argument("--seed", type=int, help="makes sampling repeatable")
    parser.add_argument("--dtype", choices=DTYPES, help="default: as stored")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: all GPUs, or the CPU if there is none)")


class TimedStreamer(TextStreamer):
    """Prints the answer and notes when each part of it came."""

    def __init__(self, tokenizer: Any) -> None:
        has_channels = "<|channel|>" in tokenizer.get_added_vocab()
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=not has_channels)
        self.started = time.perf_counter()
        self.arrivals: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.arrivals += [time.perf_counter()] * value.numel()
        super().put(value)

    def summary(self) -> str:
        count = len(self.arrivals)
        first = self.arrivals[0] - self.started
        # The first token waits for the prompt, so it is left out of the rate unless it is the only one.
        rate = (
            (count - 1) / (self.arrivals[-1] - self.arrivals[0]) if self.arrivals[-1] > self.arrivals[0] else 1 / first
        )
        return f"[{count} tokens, {rate:.1f} tokens/s, the first after {first:.2f} s]"


def load(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """(model, tokenizer). Both come from checked values and this package's classes, never from the folder's code."""
    source = Source(arguments.source, arguments.revision)
    checkpoint = Checkpoint(source, recognise(source))
    if checkpoint.layout is not PUBLISHED:
        raise ValueError(f"{source.name} is in {checkpoint.layout.name} layout. Run `fleetlm convert` on it first.")
    model_class = type(checkpoint.blueprint.model)
    if not model_class.can_generate():
        raise ValueError(f"{source.name} is a {model_class.__name__}, which has no language head to chat with.")
    faults: list[str] = []
    files = read_companions(checkpoint, faults)
    if not faults and not has_tokenizer(files):
        raise FileNotFoundError(f"{source.name} has no tokenizer, without which there is no text.")
    checkpoint.read_tensors(faults)
    raise_faults(source, faults)

    with tempfile.TemporaryDirectory() as folder:
        write_companions(Path(folder), files)
        tokenizer = AutoTokenizer.from_pretrained(folder, config=checkpoint.config, trust_remote_code=False)
    settings = files.get("generation_config.json")
    model = model_class.from_pretrained(
        source.folder,
        config=checkpoint.config,
        generation_config=GenerationConfig.from_dict(settings) if settings else None,
        dtype=DTYPES.get(arguments.dtype, "auto"),
        device_map=arguments.device or ("auto" if torch.cuda.is_available() else "cpu"),
        trust_remote_code=False,
    )
    return model, tokenizer


def answer(model: Any, tokenizer: Any, messages: list[dict[str, str]], arguments: argparse.Namespace) -> str:
    """Streams the next message and returns it. A model without a chat template continues the text."""
    if tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer("\n".join(message["content"] for message in messages), return_tensors="pt")
    settings = model.generation_config
    listed = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    stops = [token for token in (*listed, tokenizer.eos_token_id) if token is not None]
    options: dict[str, Any] = {"max_new_tokens": arguments.max_new_tokens, "eos_token_id": stops or None}
    if stops and settings.pad_token_id is None:
        options["pad_token_id"] = stops[0]
    if arguments.temperature is not None:
        options |= (
            {"do_sample": True, "temperature": arguments.temperature} if arguments.temperature else {"do_sample": False}
        )

    ids, streamer = inputs["input_ids"].to(model.device), TimedStreamer(tokenizer)
    new_ids = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **options)[0, ids.shape[1] :]
    print(streamer.summary(), file=sys.stderr)
    _, mark, final = tokenizer.decode(new_ids).rpartition(FINAL_CHANNEL)
    return tokenizer.decode(
        tokenizer.encode(final, add_special_tokens=False) if mark else new_ids, skip_special_tokens=True
    )


def run(arguments: argparse.Namespace) -> int:
    if not 0 <= (arguments.temperature or 0) < math.inf:
        raise ValueError(f"`--temperature` is {arguments.temperature}; it must be 0 or more.")
    if arguments.prompt is not None and not arguments.prompt.strip():
        raise ValueError("`--prompt` is empty.")
    model, tokenizer = load(arguments)
    if arguments.seed is not None:
        set_seed(arguments.seed)
    if not tokenizer.chat_template:
        print("warning: there is no chat template, so the model continues the text.", file=sys.stderr)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    if arguments.prompt is not None:
        answer(model, tokenizer, [*opening, {"role": "user", "content": arguments.prompt}], arguments)
        return 0

    print("/clear starts afresh, Ctrl-C drops an answer, and /exit or Ctrl-D ends.", file=sys.stderr)
    history = opening
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
        except EOFError:
            return 0
        if line == "/exit":
            return 0
        if line == "/clear":
            history = opening
        elif line:
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": answer(model, tokenizer, asked, arguments)}]
            except KeyboardInterrupt:
                print("\n[dropped]", file=sys.stderr)
            except ValueError as error:  # Such as a full context, which /clear mends.
                if not sys.stdin.isatty():
                    raise
                print(f"error: {error}", file=sys.stderr)
