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

# Far above any real model, and low enough that a broken file is refused before it costs time or memory.
MAX_CONFIG_BYTES = 4 << 20
MAX_CONFIG_DEPTH = 16
MAX_LAYERS = 1024
MAX_EXPERTS = 32768
MAX_SIZE = 1 << 30

ROPE_FIELDS = {
    "default": (),
    "dynamic": (),  # Differs from "default" only past the context limit, where models refuse to run.
    "linear": ("factor",),
    "yarn": ("factor", "original_max_position_embeddings"),
    "longrope": ("original_max_position_embeddings",),
}


def read_config_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a JSON object within the size and nesting limits."""
    size = Path(path).stat().st_size
    if size > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} has {size:,} bytes; a config may have at most {MAX_CONFIG_BYTES:,}.")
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


def check_layer_types(layer_types: list[str], layers: int, allowed: Collection[str]) -> None:
    for layer_type in layer_types:
        check_choice("layer_types", layer_type, allowed)
    if len(layer_types) != layers:
        raise ValueError(f"`layer_types` has {len(layer_types)} entries, but `num_hidden_layers` is {layers}.")


def check_rope(rope: dict[str, Any], rotary_dim: int) -> None:
    check_choice("rope_type", rope["rope_type"], ROPE_FIELDS)
    for field in ("rope_theta", *ROPE_FIELDS[rope["rope_type"]]):
        check_number(field, rope.get(field))
    if rotary_dim < 2 or rotary_dim % 2:
        raise ValueError(f"Rotary positions need an even number of channels per head; the config gives {rotary_dim}.")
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
