"""Before a model first generates, compiles the kernels for prompts of every length, so that no later one waits."""

import functools
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

from ..layers.twin import twin_of

logger = logging.get_logger("transformers.fleetlm")

MIN_WIDTH = 256  # A narrower model is a test's, which meets few lengths.
# The ops pick their tiles by the token count, in classes that each hold one of these.
LENGTHS = (1, *((1 << power) + 1 for power in range(20)))


def _weightless(module: nn.Module) -> Any:
    return twin_of(module, lambda weight: nn.Parameter(torch.empty_like(weight, device="meta"), requires_grad=False))


def _kind(block: Any) -> tuple:
    weights = tuple((name, weight.shape, weight.dtype) for name, weight in block.named_parameters())
    return getattr(block.mixer, "sliding_window", None), weights


def _compile_all(stack: Any, rows: int, device: torch.device) -> None:
    """Runs one block of each kind, without weights, on each class of prompt and on a step of `rows`."""
    from ...hub_kernels.ahead import compile_ahead

    kinds = {_kind(block): index for index, block in enumerate(stack.active_blocks)}
    limit = stack.config.max_position_embeddings

    @torch.no_grad()
    def work() -> None:
        twin = _weightless(stack)
        twin.layers = nn.ModuleList(twin.layers[index] for index in kinds.values())
        for index, block in enumerate(twin.layers):
            block.mixer.layer_idx = index
        ids = torch.zeros(rows, LENGTHS[-1], dtype=torch.long, device="meta")
        run = functools.partial(twin, return_dict=True, output_hidden_states=False)
        run(ids[:, :1], cache=run(ids[:, :1], use_cache=True).cache)
        for length in sorted({min(length, limit) for length in LENGTHS}):
            run(ids[:1, :length], use_cache=False)

    compile_ahead(work, repr((stack.config.to_json_string(use_diff=False), list(kinds))), device)


def rehearse(stack: Any, rows: int, device: torch.device) -> None:
    """Only saves time later, so a model that cannot run without weights just compiles its kernels as it meets them."""
    has_own_experts = all(getattr(module, "implementation", "auto") == "auto" for module in stack.modules())
    # Others' kernels would take the meta tensors for real ones.
    if stack.config.hidden_size < MIN_WIDTH or stack.config._attn_implementation != "sdpa" or not has_own_experts:
        return
    try:
        _compile_all(stack, rows, device)
    except Exception as error:  # Some references read their tensors' values.
        logger.info(f"Kernels will be compiled on first use, because compiling ahead failed: {error!r}")
