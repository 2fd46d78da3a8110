"""What a `quantization_config` says about weights that stay packed in memory."""

from typing import Any, NamedTuple

from .validation import check_choice, check_integer

MAX_BLOCK = 1 << 16


class Packing(NamedTuple):
    fp8_block: tuple[int, int] | None = None  # rows and columns that share a scale
    has_mxfp4: bool = False  # for the experts


def read_packing(quantization: Any) -> Packing:
    if quantization is None:
        return Packing()
    if not isinstance(quantization, dict):
        raise ValueError(f"`quantization_config` is {quantization!r}; it must be an object with a `quant_method`.")
    check_choice("quant_method", quantization.get("quant_method"), ("fp8", "mxfp4"))
    if quantization["quant_method"] == "mxfp4":
        return Packing(has_mxfp4=True)
    check_choice("activation_scheme", quantization.get("activation_scheme", "dynamic"), ["dynamic"])
    check_choice("expert_dtype", quantization.get("expert_dtype", "fp8"), ["fp8", "mxfp4"])
    block = quantization.get("weight_block_size", [128, 128])
    if not isinstance(block, list | tuple) or len(block) != 2:
        raise ValueError(f"`weight_block_size` is {block!r}; it must list a block's rows and columns.")
    for size in block:
        check_integer("weight_block_size", size, 1, MAX_BLOCK)
    skipped = quantization.get("modules_to_not_convert") or []
    if not isinstance(skipped, list | tuple) or not all(isinstance(name, str) for name in skipped):
        raise ValueError(f"`modules_to_not_convert` is {skipped!r}; it must list names of modules.")
    return Packing((block[0], block[1]), quantization.get("expert_dtype") == "mxfp4")


def fp8_section(config: Any) -> Any:
    """The config, or its text config, if that has FP8 settings; else None."""
    sections = (config, config.get_text_config()) if hasattr(config, "packing") else ()
    return next((section for section in sections if section.packing.fp8_block), None)
