"""Applies `nn.Linear` modules through the projection ops when they are plain, and calls them otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from ...hub_kernels.backend import record_choice, triton_obstacle
from ...hub_kernels.norm.op import rms_norm
from ...hub_kernels.operands import Norm, Weight
from ...hub_kernels.projection.op import project, project_onto
from ..training.dense_lora import call_linear
from .plain import is_plain


@dataclass(frozen=True)
class Fused:
    """The work around a branch that the branch takes into its own kernels: residual + scale * branch(norm(x))."""

    norm: Norm | None = None
    residual: Tensor | None = None
    scale: float = 1.0

    def for_several_readers(self, x: Tensor) -> tuple[Tensor, "Fused"]:
        """Applies the norm now, unless each kernel can redo it for free, as it can for a single token."""
        if self.norm is None or (x.numel() == x.shape[-1] and triton_obstacle(x) is None):
            return x, self
        return rms_norm(x, self.norm), replace(self, norm=None)


UNFUSED = Fused()


class Branch(nn.Module):
    """Half of a block, called as `branch(x, tokens, fused)`."""


class Projection(nn.Module):
    """A linear map that adapters and quantisers should leave alone, or whose weights are packed."""

    in_float32 = False

    def operand(self) -> Weight:
        return Weight(self.weight, self.bias)  # type: ignore[arg-type]

    def forward(self, x: Tensor) -> Tensor:
        return project(x, [self.operand()], in_float32=self.in_float32)[0]


def weight_of(module: nn.Module) -> Weight | None:
    """The weights of a plain linear module, or None if it has to be called."""
    if is_plain(module, nn.Linear):
        return Weight(module.weight, module.bias)  # type: ignore[arg-type]
    if isinstance(module, Projection) and is_plain(module, Projection):
        return module.operand()
    record_choice("projection", f"torch: a {type(module).__name__} is wrapped, hooked, offloaded or sharded")
    return None


def weights_of(modules: Sequence[nn.Module], x: Tensor) -> list[Weight] | None:
    """The weights of all the modules, if all are plain and on the device of their input."""
    weights = []
    for module in modules:
        if (weight := weight_of(module)) is None or weight.data.device != x.device:
            return None
        weights.append(weight)
    return weights


def apply_linears(x: Tensor, modules: Sequence[nn.Module], norm: Norm | None = None) -> list[Tensor]:
    """[module(norm(x)) for module in modules], in one kernel where possible."""
    if weights := weights_of(modules, x):
        return project(x, weights, norm, getattr(modules[0], "in_float32", False))
    x = rms_norm(x, norm)
    return [call_linear(module, x) for module in modules]


def apply_output(x: Tensor, module: nn.Module, fused: Fused) -> Tensor:
    """fused.residual + fused.scale * module(x)."""
    if weights := weights_of([module], x):
        return project_onto(fused.residual, x, weights[0], fused.scale)
    return call_linear(module, x, fused.residual, fused.scale)


def matrix_of(module: nn.Module, x: Tensor) -> Tensor:
    """The matrix [out, in] by which a linear module without a bias multiplies `x`, adapters included."""
    weights = weights_of([module], x)
    if weights and weights[0].scales is None:
        return weights[0].data
    return module(torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)).T
