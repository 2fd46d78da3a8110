"""The Hub kernels that the models can use, the version of each, and what it can do.

An ability that Transformers' integration does not rely on, and that has not been seen to work, counts as missing.
"""

from typing import NamedTuple


class AttentionKernel(NamedTuple):
    """All of them take windows, packed sequences and head sizes that are multiples of 8. None takes sink keys."""

    version: int
    max_head_size: int
    sink_argument: str | None = None  # how it takes a sink logit per head, for which it gives no gradient
    has_backward: bool = True
    has_dropout: bool = False
    alias: str | None = None  # the name for which Transformers falls back on this repository


class ExpertsKernel(NamedTuple):
    """Transformers fetches and calls these. None takes packed weights."""

    repository: str
    version: int
    activations: tuple[str, ...] | None = None  # None if the activation runs outside the kernel
    has_backward: bool = True


ATTENTION_KERNELS = {
    "kernels-community/flash-attn2": AttentionKernel(4, 256, has_dropout=True, alias="flash_attention_2"),
    "kernels-community/flash-attn3": AttentionKernel(2, 256),
    "kernels-community/vllm-flash-attn3": AttentionKernel(1, 256, "s_aux", False, alias="flash_attention_3"),
    "kernels-community/flash-attn4": AttentionKernel(2, 128, "learnable_sink", alias="flash_attention_4"),
}
EXPERTS_KERNELS = {
    "sonicmoe": ExpertsKernel("kernels-community/sonic-moe", 4, activations=("silu", "relu")),
    "deepgemm": ExpertsKernel("kernels-community/deep-gemm", 2, has_backward=False),
}
BUILT_IN_ATTENTION = ("sdpa", "eager", "paged|eager")  # Continuous batching turns "eager" into the last.
BUILT_IN_EXPERTS = ("auto", "eager", "grouped_mm", "batched_mm")


def attention_name(requested: str | None) -> str:
    """The built-in backend or the repository that an `attn_implementation` stands for."""
    aliases = {kernel.alias: name for name, kernel in ATTENTION_KERNELS.items() if kernel.alias}
    allowed = [*BUILT_IN_ATTENTION, *ATTENTION_KERNELS, *aliases]
    if requested not in (None, *allowed):
        raise ValueError(f"`attn_implementation` is {requested!r}; allowed values are {', '.join(allowed)}.")
    return "sdpa" if requested is None else aliases.get(requested, requested)


def experts_name(requested: str | None) -> str:
    allowed = [*BUILT_IN_EXPERTS, *EXPERTS_KERNELS]
    if requested not in (None, *allowed):
        raise ValueError(f"`experts_implementation` is {requested!r}; allowed values are {', '.join(allowed)}.")
    return requested or "auto"
