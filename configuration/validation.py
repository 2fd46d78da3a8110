"""Checks on config values. Every error names the field and says what would be right."""

import difflib
import json
import math
import os
import types
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, get_args, get_origin

from transformers.activations import ACT2FN

# Far above any real model, and low enough that a broken file is refused before it costs time or memory.
MAX_CONFIG_BYTES = 4 << 20
MAX_CONFIG_DEPTH = 16
MAX_CONFIG_KEYS = 1024
MAX_LAYERS = 1024
MAX_EXPERTS = 32768
MAX_LABELS = 1 << 16
MAX_HEAD_SIZE = 1 << 16
MAX_SIZE = 1 << 30

ROPE_FIELDS = {
    "default": (),
    "dynamic": (),  # Differs from "default" only past the context limit, where models refuse to run.
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "longrope": ("original_max_position_embeddings",),
}


def read_config_file(path: str | os.PathLike[str], max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """Reads a JSON object within the size and nesting limits."""
    size = Path(path).stat().st_size
    if size > max_bytes:
        raise ValueError(f"{path} has {size:,} bytes; a file of its kind may have at most {max_bytes:,}.")
    too_deep = ValueError(f"{path} is nested more than {MAX_CONFIG_DEPTH} levels deep.")
    try:
        values = json.loads(Path(path).read_bytes())
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(values).__name__}.")
    level: list[Any] = [values]
    for _ in range(MAX_CONFIG_DEPTH):
        containers = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for children in containers for child in children if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return values


def check_section(values: dict[str, Any]) -> None:
    """What must hold before a config class sees these values, since it does work for each key and each label."""
    if len(values) > MAX_CONFIG_KEYS:
        raise ValueError(f"A section of the config has {len(values):,} keys; it may have at most {MAX_CONFIG_KEYS:,}.")
    check_integer("num_labels", values.get("num_labels") or 1, 1, MAX_LABELS)


def check_choice(field: str, value: object, allowed: Collection[object]) -> None:
    if value not in list(allowed):
        raise ValueError(f"`{field}` is {value!r}; allowed values are {', '.join(map(repr, allowed))}.")


def check_integer(field: str, value: object, lowest: int, highest: int = MAX_SIZE) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not lowest <= value <= highest:
        raise ValueError(f"`{field}` is {value!r}; it must be an integer from {lowest} to {highest}.")


def check_number(field: str, value: object, *, may_be_zero: bool = False) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
    if not is_number or (value == 0 and not may_be_zero):
        raise ValueError(f"`{field}` is {value!r}; it must be a number {'from' if may_be_zero else 'above'} 0.")


def check_annotated(field: str, value: object, annotation: Any, *, may_be_zero: bool) -> None:
    """Checks a field declared as `int`, `float`, `bool` or `list`, each optionally `| None`."""
    kinds = set(get_args(annotation)) if isinstance(annotation, types.UnionType) else {annotation}
    if value is None and type(None) in kinds:
        return
    kinds = {get_origin(kind) or kind for kind in kinds} - {type(None)}
    if kinds == {int}:
        check_integer(field, value, 0 if may_be_zero else 1)
    elif kinds == {float}:
        check_number(field, value, may_be_zero=may_be_zero)
    elif kinds == {bool}:
        check_choice(field, value, (True, False))
    elif kinds == {list} and not isinstance(value, list | tuple):
        raise ValueError(f"`{field}` is {value!r}; it must be a list.")


def check_multiple(field: str, value: int, divisor_name: str, divisor: int) -> None:
    if value % divisor:
        raise ValueError(f"`{field}` is {value}; it must be a multiple of {divisor_name} ({divisor}).")


def check_experts(count_field: str, count: int, top_k_field: str, top_k: int) -> None:
    check_integer(count_field, count, 1, MAX_EXPERTS)
    check_integer(top_k_field, top_k, 1, count)


def check_tower(vision: Any, depth_field: str, size_fields: Iterable[str]) -> None:
    """Checks the config of a vision tower from Transformers."""
    check_choice("vision_config.hidden_act", vision.hidden_act, ACT2FN)
    check_integer(f"vision_config.{depth_field}", getattr(vision, depth_field), 1, MAX_LAYERS)
    for field in ("hidden_size", "intermediate_size", "patch_size", *size_fields):
        check_integer(f"vision_config.{field}", getattr(vision, field), 1)
    check_multiple("vision_config.hidden_size", vision.hidden_size, "its heads", vision.num_attention_heads)


def check_layer_types(layer_types: list[str], layers: int, allowed: Collection[str]) -> None:
    for layer_type in layer_types:
        check_choice("layer_types", layer_type, allowed)
    if len(layer_types) != layers:
        raise ValueError(f"`layer_types` has {len(layer_types)} entries, but `num_hidden_layers` is {layers}.")


def check_rope(rope: dict[str, Any], head_size: int, rotary_dim: int) -> None:
    check_choice("rope_type", rope.get("rope_type"), ROPE_FIELDS)
    for field in ("rope_theta", *ROPE_FIELDS[rope["rope_type"]]):
        check_number(field, rope.get(field))
    for field in ("beta_fast", "beta_slow", "attention_factor"):
        if rope.get(field) is not None:
            check_number(field, rope[field])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        raise ValueError("YaRN's `mscale` and `mscale_all_dim` are not implemented; state `attention_factor` instead.")
    check_integer("head_dim", head_size, 2, MAX_HEAD_SIZE)
    if not 2 <= rotary_dim <= head_size or rotary_dim % 2:
        raise ValueError(
            f"The config rotates {rotary_dim} of a head's {head_size} channels, which must be whole pairs."
        )
    if rope["rope_type"] == "longrope":
        for field in ("short_factor", "long_factor"):
            factors = rope.get(field)
            if not isinstance(factors, list) or len(factors) != rotary_dim // 2:
                raise ValueError(f"LongRoPE's `{field}` must list {rotary_dim // 2} numbers, one per rotated pair.")
            for factor in factors:
                check_number(field, factor)


def report_near_misses(unknown: Iterable[str], known: Collection[str]) -> None:
    """Warns about keys that look like misspellings. Other unknown keys are kept without comment."""
    for key in unknown:
        if key not in known and (close := difflib.get_close_matches(key, known, n=1, cutoff=0.9)):
            warnings.warn(f"The config key `{key}` has no effect. Did you mean `{close[0]}`?", stacklevel=2)
