"""Attention through a flash-attention kernel from the Hub."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import kernels
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import needs_gradient, record_choice
from .table import ATTENTION_KERNELS


class AttentionNeeds(NamedTuple):
    """What a layer asks of a kernel."""

    head_size: int
    has_sink_logits: bool
    has_sink_keys: bool
    has_dropout: bool


@functools.cache
def _fetch(repository: str) -> Callable[..., Any]:
    version = ATTENTION_KERNELS[repository].version
    try:
        return kernels.get_kernel(repository, version=version).flash_attn_varlen_func
    except Exception as error:
        error.add_note(f"While loading version {version} of {repository}. HF_HUB_OFFLINE=1 uses a cached copy.")
        raise


def load_attention_kernel(repository: str, needs: AttentionNeeds) -> Callable[..., Any]:
    """Fetches nothing if the kernel would compute something other than the layer does."""
    kernel, lack = ATTENTION_KERNELS[repository], None
    if needs.has_sink_keys:
        lack = "sink keys"
    elif needs.has_sink_logits and kernel.sink_argument is None:
        lack = "attention sinks"
    elif needs.head_size > kernel.max_head_size or needs.head_size % 8:
        lack = f"head size of {needs.head_size}"
    elif needs.has_dropout and not kernel.has_dropout:
        lack = "attention dropout"
    if lack is not None:
        raise ValueError(f"{repository} does not support this model's {lack}. Use the default `attn_implementation`.")
    return _fetch(repository)


def hub_attention(
    repository: str,
    needs: AttentionNeeds,
    qkv: tuple[Tensor, Tensor, Tensor],
    counts: tuple[np.ndarray, np.ndarray],
    scale: float,
    is_causal: bool,
    window: int | None,
    sink_logits: Tensor | None,
    dropout: float,
) -> Tensor:
    """Attention of q [N, H, d] over k and v [M, G, size], for sequences with `counts` queries and keys.

    A sequence's queries belong to its last keys.
    """
    run, kernel, (q, k, v) = load_attention_kernel(repository, needs), ATTENTION_KERNELS[repository], qkv
    if needs_gradient(qkv, sink_logits) and (sink_logits is not None or not kernel.has_backward):
        raise ValueError(
            f"{repository} gives no gradient{'' if sink_logits is None else ' for attention sinks'}. Train with the "
            "default `attn_implementation`, or run under `torch.no_grad()`."
        )
    record_choice("attention", repository)
    options: dict[str, Any] = {"causal": is_causal, "softmax_scale": scale}
    for side, lengths in zip("qk", counts, strict=True):
        options[f"cu_seqlens_{side}"] = torch.tensor([0, *lengths.cumsum()], dtype=torch.int32, device=q.device)
        options[f"max_seqlen_{side}"] = int(lengths.max())
    if window is not None:
        options["window_size"] = (window - 1, window - 1)
    if sink_logits is not None:
        options[str(kernel.sink_argument)] = sink_logits.to(q.dtype)
    if dropout:
        options["dropout_p"] = dropout
    size = v.shape[-1]
    out = run(q, k, v if size == q.shape[-1] else F.pad(v, (0, q.shape[-1] - size)), **options)
    return (out[0] if isinstance(out, tuple) else out)[..., :size]
