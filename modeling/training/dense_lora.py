"""PEFT's LoRA on a linear module as three products, without its float32 passes over the activations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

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


class KeptInput(torch.autograd.Function):
    """Saves a tensor for the next node. A checkpoint's second run stops at the last thing that its block saves,
    so saving ahead of the block's last product spares that product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.is_kept_input = True
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class AdaptedLinear(torch.autograd.Function):
    """x W^T + b + scaling * (dropped A^T) B^T as one node: launching the parts takes longer than running them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        w: Tensor,
        b: Tensor | None,
        a: Tensor,
        widen: Tensor,
        scaling: float,
    ) -> Tensor:
        a, widen = a.to(x.dtype), widen.to(x.dtype)
        thin = F.linear(x if dropped is None else dropped, a).view(-1, a.shape[0])
        out = F.linear(x, w.to(x.dtype), None if b is None else b.to(x.dtype))
        out.view(thin.shape[0], -1).addmm_(thin, widen.T, alpha=scaling)
        ctx.keeper = x.grad_fn if dropped is None and hasattr(x.grad_fn, "is_kept_input") else None
        if ctx.keeper is None:
            ctx.save_for_backward(x, dropped)
        ctx.small = w, a, widen, thin, scaling  # weights, or too thin to be worth a checkpoint's hooks
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved: Any = ctx.saved_tensors if ctx.keeper is None else (*ctx.keeper.saved_tensors, None)
        x, dropped = saved
        w, a, widen, thin, scaling = ctx.small
        needs, rows = ctx.needs_input_grad, x.reshape(thin.shape[0], -1)
        gradient = gradient.reshape(thin.shape[0], -1)
        widen_grad = torch.addmm(widen, gradient.T, thin, beta=0, alpha=scaling) if needs[5] else None
        thin_grad = torch.addmm(thin, gradient, widen, beta=0, alpha=scaling)
        a_grad = thin_grad.T @ (rows if dropped is None else dropped.reshape(rows.shape)) if needs[4] else None
        x_grad = gradient @ w.to(x.dtype) if needs[0] else None
        if x_grad is not None:
            x_grad = (x_grad.addmm_(thin_grad, a) if dropped is None else x_grad).view(x.shape)
        dropped_grad = (thin_grad @ a).view(x.shape) if needs[1] else None
        w_grad, b_grad = gradient.T @ rows if needs[2] else None, gradient.sum(0) if needs[3] else None
        return x_grad, dropped_grad, w_grad, b_grad, a_grad, widen_grad, None


def call_linear(module: Any, x: Tensor, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """residual + scale * module(x), for a module that is not plain.

    An adapter's thin products run in the dtype of the large one, as they do under autocast.
    """
    name = _only_adapter(module, x)
    if name is None:
        return add_scaled(residual, module(x).to(x.device), scale)
    base, dropout = module.base_layer, module.lora_dropout[name]
    x = x.to(product_dtype(x))
    dropped = None if type(dropout) is nn.Identity or not dropout.training else dropout(x)
    if residual is not None and x.requires_grad and dropped is None:
        x = KeptInput.apply(x)
    factors = module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name]
    return add_scaled(residual, AdaptedLinear.apply(x, dropped, base.weight, base.bias, *factors), scale)
