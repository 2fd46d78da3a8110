"""Real weights and real text, for what random ones cannot measure."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoTokenizer

import fleetlm
from fleetlm.conversion_scripts.convert import convert

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def python_manual() -> str:
    """The language reference that comes with Python, without repeated paragraphs. It varies with Python's version."""
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def converted_smollm(folder: Path, dtype: torch.dtype, quantize: str | None = None) -> tuple[Any, Any]:
    """SmolLM2 as a MiniCPM model on the CPU, and its tokenizer."""
    convert(SMOLLM, folder, to="minicpm", quantize=quantize)
    model = fleetlm.MiniCPMForCausalLM.from_pretrained(folder, dtype=dtype)
    return model, AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
