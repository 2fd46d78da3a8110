"""Reads conversations from JSON Lines and turns them into samples whose labels are the assistant's turns."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from trl.data_utils import common_prefix_length

ROLES = ("system", "developer", "user", "assistant", "tool")
IGNORED = -100
MAX_REPORTED = 10

Sample = dict[str, list[int]]


class DataError(ValueError):
    """A fault in the data file. The message names its lines."""


def without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice in one object")
    return values


def checked_message(message: Any, number: int) -> dict[str, Any]:
    """The message with its content as one string, and without the null fields that table exports add."""
    role = message.get("role") if isinstance(message, dict) else None
    if role not in ROLES:
        raise ValueError(f"message {number} has the role {role!r}, but a `role` is one of {', '.join(ROLES)}")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"message {number} has a part that is not text")
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise ValueError(f"message {number} needs text as its `content`, but has {content!r}")
    if role == "assistant" and not content.strip() and not message.get("tool_calls"):
        raise ValueError(f"message {number} is an empty answer")
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def parse_record(line: str) -> tuple[list[dict[str, Any]], list[Any] | None]:
    """(messages, tools)."""
    try:
        record = json.loads(line, object_pairs_hook=without_repeated_keys)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno} ({error.msg}); each line must hold one record") from None
    if not isinstance(record, dict) or not isinstance(record.get("messages"), list):
        raise ValueError('a record must look like {"messages": [{"role": "user", "content": "..."}, ...]}')
    if not isinstance(record.get("tools") or [], list):
        raise ValueError("`tools` must be a list")
    messages = [checked_message(message, number) for number, message in enumerate(record["messages"], 1)]
    return messages, record.get("tools") or None


def samples_of(messages: list[dict[str, Any]], tools: list[Any] | None, tokenizer: Any) -> list[Sample]:
    """Each answer follows the tokens that would precede it in generation.

    A template may rewrite earlier turns, for instance to drop their reasoning. That starts another sample.
    """

    def tokens(count: int, **options: bool) -> list[int]:
        return tokenizer.apply_chat_template(messages[:count], tools=tools, return_dict=False, **options)

    samples: list[Sample] = []
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or index == 0:
            continue
        ids = tokens(index + 1)
        prompt = common_prefix_length(tokens(index, add_generation_prompt=True), ids)
        if prompt == len(ids):
            raise ValueError(f"the chat template leaves out message {index + 1}")
        labels = [IGNORED] * prompt + ids[prompt:]
        if samples and samples[-1]["input_ids"] == ids[: len(samples[-1]["input_ids"])]:
            earlier = samples.pop()["labels"]
            labels[: len(earlier)] = earlier
        samples.append({"input_ids": ids, "labels": labels})
    if not samples:
        raise ValueError("there is no assistant answer to learn from")
    return samples


def read_samples(path: Path, tokenizer: Any, max_length: int) -> list[Sample]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line_number}: not UTF-8; save the file in that encoding") from None
    samples, faults = [], []
    for number, line in enumerate(text.split("\n"), 1):  # `splitlines` would also cut at separators inside strings.
        if not line.strip():
            continue
        try:
            new = samples_of(*parse_record(line), tokenizer)
            if (longest := max(len(sample["input_ids"]) for sample in new)) > max_length:
                raise ValueError(f"{longest:,} tokens are more than --max-length {max_length}")
            samples += new
        except (ValueError, TypeError, RecursionError, TemplateError) as error:
            faults.append(f"{path}, line {number}: {error}")
    if len(faults) > MAX_REPORTED:
        faults[MAX_REPORTED:] = [f"and {len(faults) - MAX_REPORTED:,} more bad lines"]
    if faults or not samples:
        raise DataError("\n".join(faults) or f"{path} has no records")
    return samples
