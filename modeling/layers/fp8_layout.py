"""Which modules of a model are in FP8: by its config when it is built, and by the stored scales when it is loaded."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...configuration.packing import fp8_section
from .fp8 import FP8, SCALE_SUFFIX, can_be_fp8, declare_fp8, is_fp8, scale_grid
from .strict_loading import STORED_EXPERT, check_shapes, listed

# Heads, gates with a few rows, the matrix that latent attention folds into its queries, and everything for images.
NEVER_FP8 = re.compile(
    r"(^|\.)(lm_head|score|shared_expert_gate|in_proj_a|in_proj_b|kv_b_proj|visual|vision_tower|multi_modal_projector)\b"
)


def _spellings(model: Any, path: str) -> Iterator[str]:
    """Every run of whole names in a module's path, as it is here and as it is published."""
    paths = [path, f"{model.base_model_prefix}.{path}"]
    prefixes = model.stored_prefixes.items()
    paths += [stored + path.removeprefix(own) for stored, own in prefixes if path.startswith(own)]
    for names in (spelling.split(".") for spelling in paths):
        yield from (".".join(names[start:end]) for end in range(len(names) + 1) for start in range(end))


def declare_configured(model: Any) -> None:
    section = fp8_section(model.config)
    # Mobius's release lists its delta nets, although the projections inside them are in FP8.
    entries = section.packed_weights.get("modules_to_not_convert") or ()
    skipped = {entry for entry in entries if not entry.endswith(".linear_attn")}
    for path, module in model.named_modules():
        if can_be_fp8(module) and not NEVER_FP8.search(path) and skipped.isdisjoint(_spellings(model, path)):
            if not isinstance(module, nn.Linear):
                module.has_split_scales = model.stored_expert_names is not None and path.endswith("mlp.experts")
            declare_fp8(module, section.packing.fp8_block)


def _checked_scales(stored: Mapping[str, Tensor], block: tuple[int, int]) -> dict[str, Tensor]:
    """The scales of each FP8 tensor, by that tensor's name."""
    scales = {name.removesuffix(SCALE_SUFFIX): value for name, value in stored.items() if name.endswith(SCALE_SUFFIX)}
    packed = {name for name, value in stored.items() if value.dtype == FP8 and value.ndim > 1}
    missing = [name + SCALE_SUFFIX for name in packed - scales.keys()] + list(scales.keys() - stored.keys())
    if missing:
        raise ValueError(f"The checkpoint lacks tensors that its config calls for: {listed(missing)}.")
    if wide := scales.keys() - packed:
        raise ValueError(f"The checkpoint has scales for tensors that are not matrices in {FP8}: {listed(wide)}.")
    if whole := [name + SCALE_SUFFIX for name, value in scales.items() if not value.is_floating_point()]:
        raise ValueError(f"The checkpoint has scales that are not floats: {listed(whole)}.")
    grids = [(name + SCALE_SUFFIX, scales[name].shape, scale_grid(stored[name].shape, block)) for name in scales]
    check_shapes([entry for entry in grids if entry[1] != entry[2]])
    return scales


def declare_stored(model: Any, stored: Mapping[str, Tensor], parameter_of: Callable[[str], str]) -> None:
    """Gives each module of a model on the meta device the format in which its matrices are stored."""
    block, dtype = fp8_section(model.config).packing.fp8_block, model.dtype
    scales = _checked_scales(stored, block)
    # One type for all, since a kernel reads the scales of several matrices.
    scale_dtype = torch.bfloat16 if {value.dtype for value in scales.values()} == {torch.bfloat16} else torch.float32
    matrices: dict[str, list[str]] = {}
    for name, value in stored.items():
        if value.ndim > 1 and not name.endswith((SCALE_SUFFIX, "bias")):
            matrices.setdefault(parameter_of(name).rpartition(".")[0], []).append(name)

    for path, module in model.named_modules():
        names = matrices.get(path, [])
        wide = [name for name in names if name not in scales]
        wants_fp8 = len(wide) < len(names)
        if wants_fp8 and not can_be_fp8(module):
            raise ValueError(f"{listed(names)} is in FP8, but only projections and experts can be.")
        if wants_fp8 and wide:
            raise ValueError(f"Experts must be in FP8 all together, but these matrices are not: {listed(wide)}.")
        if not wants_fp8 and not is_fp8(module):
            continue
        is_split = any(STORED_EXPERT.fullmatch(name) for name in names)
        if any(type(parameter) is not nn.Parameter for parameter in module.parameters()):
            if wants_fp8 == is_fp8(module) and is_split == getattr(module, "has_split_scales", False):
                continue
            raise ValueError(
                f"`{path}` is not stored as `modules_to_not_convert` implies, and has already been split between "
                "processes. Load the model without `distributed_config`, or after `fleetlm convert --unpack`."
            )
        if not wants_fp8:
            module.unpack_fp8(dtype)
            continue
        if not isinstance(module, nn.Linear):
            module.has_split_scales = is_split
        declare_fp8(module, block, scale_dtype)
