"""The reference cases: tiny checkpoints in the published layouts, with outputs that their authors' code computed.

Each folder's `case.json` says what computed it. Never regenerate an expected file from this project's code.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

import fleetlm

REFERENCE = Path(__file__).parent / "reference"
CASES = sorted(path.name for path in REFERENCE.iterdir())
# One case for each architecture.
ARCHITECTURES = [
    "minicpm-dense",
    "minicpm-moe",
    "gpt-oss-mxfp4",
    "mistral3-encoder",
    "mobius-mtp",
    "openpangu-embedded",
    "openpangu-ultra",
    "openpangu-pro",
]
INPUT_NAMES = (
    "input_ids",
    "attention_mask",
    "pixel_values",
    "image_sizes",
    "image_grid_thw",
    "pixel_values_videos",
    "video_grid_thw",
)


def model_class(case):
    return getattr(fleetlm, json.loads((REFERENCE / case / "config.json").read_text())["architectures"][0])


def load_model(case, device="cpu", dtype=torch.float32, **overrides):
    model = model_class(case).from_pretrained(REFERENCE / case, dtype=dtype, **overrides).to(device)
    model.generation_config.eos_token_id = None
    return model


def load_expected(case, device="cpu"):
    """(the inputs, all expected tensors). Without a mask `generate` would take a padding id in the ids for padding."""
    expected = load_file(REFERENCE / case / "expected.safetensors", device=str(device))
    inputs = {name: expected[name] for name in INPUT_NAMES if name in expected}
    inputs.setdefault("attention_mask", torch.ones_like(inputs["input_ids"]))
    return inputs, expected


def random_ids(rows, columns, seed=0, device="cpu"):
    """Ids that are no special token in any case."""
    return torch.randint(14, 240, (rows, columns), generator=torch.Generator().manual_seed(seed)).to(device)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
