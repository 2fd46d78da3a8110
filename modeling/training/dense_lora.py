"""PEFT's LoRA on a linear module as three products, without its float32 passes over the activations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...hub_kernels.dtypes import product_dtype
from ...hub_kernels.projection.reference import add_scaled
from ..layers.plain import is_intercepted, is_plain


def _only_adapter(module: Any, x: Tensor) -> str | None:
    """The adapter's name, if the module adds exactly one ordinary LoRA term to a plain linear map."""
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or is_intercepted(module):
        return None
    active = module.active_adapters
    if module.disable_adapters or module.merged or len(active) != 1:
        return None
    name = active[0]
    if name not in module.lora_A or name in module.lora_variant or module.lora_bias[name]:
        return None
    parts = module.base_layer, module.lora_A[name], module.lora_B[name]
    return name if all(is_plain(part, nn.Linear) and part.weight.device == x.device for part in parts) else None


def call_linear(module: Any, x: Tensor, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """residual + scale * module(x), for a module that is not plain.

    An adapter's thin products run in the dtype of the large one, as they do under autocast.
    """
    name = _only_adapter(module, x)
    if name is None:
        return add_scaled(residual, module(x).to(x.device), scale)
    dtype, base = product_dtype(x), module.base_layer
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    thin = F.linear(module.lora_dropout[name](rows), module.lora_A[name].weight.to(dtype)) * module.scaling[name]
    widen = module.lora_B[name].weight.to(dtype)
    out = F.linear(thin, widen) if base.bias is None else torch.addmm(base.bias.to(dtype), thin, widen.T)
    # The large product comes last: a checkpoint's second run stops before its block's last product.
    out.addmm_(rows, base.weight.to(dtype).T)
    return add_scaled(residual, out.view(*x.shape[:-1], -1), scale)
