"""What a source layout has to say about itself."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from ..tensors import Tensors

Values = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """The defaults describe a folder in Transformers' own layout."""

    name: str
    config_values: Callable[[Values], Values]
    # Given the checked config. Tensors that it cannot place keep their names, for the tensor check to report.
    tensors: Callable[[Tensors, Any], Tensors] = lambda tensors, config: tensors
    config_file: str = "config.json"
    weight_files: tuple[str, ...] = (SAFE_WEIGHTS_NAME, WEIGHTS_NAME)


def take(values: Values, names: Mapping[str, str], where: str) -> Values:
    """The values of the keys of `names`, all of which must be there, under their new names."""
    if missing := [key for key in names if key not in values]:
        raise ValueError(f"{where} lacks {', '.join(f'`{key}`' for key in missing)}.")
    return {new: values[old] for old, new in names.items()}


def renamed(name: str, rules: Mapping[str, str]) -> str:
    """Applies each rule, a regular expression and its replacement, in order."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name
