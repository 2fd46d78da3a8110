"""FP8 checkpoints written block by block, as a publisher might, and the float32 checkpoints that they stand for."""

import itertools
import math
import re

import torch
from safetensors.torch import save_file

from tests.conversion.folders import copy_case, editing_json, read_json, read_weights

FP8 = torch.float8_e4m3fn
PARTIAL = (20, 32)  # Its rows divide hardly any matrix of the reference cases.
PROJECTIONS = r"(_proj(_qkv|_z|_with_mqa)?|\.w[123]|\.fc)\.weight$|experts\.(gate_up|down)_proj$"


def blocks_of(shape, block):
    counts = [math.ceil(size / step) for size, step in zip(shape[-2:], block, strict=True)]
    for down, across in itertools.product(*map(range, counts)):
        rows, columns = (slice(i * step, (i + 1) * step) for i, step in zip((down, across), block, strict=True))
        yield (..., down, across), (..., rows, columns)


def decode(numbers, scales, block):
    values = numbers.float()
    for cell, part in blocks_of(numbers.shape, block):
        values[part] *= scales[cell].float()[..., None, None]
    return values


def encode(values, block, generator, scale_dtype):
    """Neighbouring scales differ up to eightfold, so that a block read with the wrong one shows."""
    counts = [math.ceil(size / step) for size, step in zip(values.shape[-2:], block, strict=True)]
    spread = 8 ** torch.rand(*values.shape[:-2], *counts, generator=generator)
    scales = (spread * values.abs().max().float() / 400).to(scale_dtype)
    return decode(values, 1 / scales.float(), block).to(FP8), scales


def write_fp8(case, folder, block=PARTIAL, names=PROJECTIONS, scale_dtype=torch.float32, **settings):
    """Packs the tensors whose names match. Like Mobius's release, the config does not say which they are."""
    tensors, generator = read_weights(copy_case(case, folder)), torch.Generator().manual_seed(0)
    for name in [name for name in tensors if re.search(names, name) and tensors[name].ndim in (2, 3)]:
        tensors[name], tensors[f"{name}_scale_inv"] = encode(tensors[name].clone(), block, generator, scale_dtype)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with editing_json(folder / "config.json") as config:
        if "quantization_config" in config:
            settings["expert_dtype"] = "mxfp4"
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": list(block), **settings}
    return folder


def write_decoded(case, source, folder):
    """The case's own config, with the values of the FP8 checkpoint `source`."""
    block = read_json(source / "config.json")["quantization_config"]["weight_block_size"]
    tensors = read_weights(source)
    for name in [name for name, tensor in tensors.items() if tensor.dtype == FP8]:
        tensors[name] = decode(tensors[name], tensors.pop(f"{name}_scale_inv"), block)
    save_file(tensors, copy_case(case, folder) / "model.safetensors")
    return folder


def fp8_values(tensors):
    return sum(tensor.numel() for tensor in tensors if tensor.dtype == FP8)
