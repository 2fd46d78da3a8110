from collections.abc import Sequence

import torch
from torch import Tensor

from ..activation.op import activate
from ..backend import needs_gradient, triton_obstacle, use_triton
from ..dtypes import is_autocast, is_inference
from ..norm.op import rms_norm
from ..operands import Activation, Norm, Weight
from ..unpack.op import format_obstacle, unpack
from .reference import add_scaled, linear_reference

MAX_ROWS = 64  # With more tokens a product is no longer bound by bytes, and cuBLAS wins.
MAX_FP8_ROWS = 128  # FP8 weights must be unpacked for it first.


def _use_kernel(x: Tensor, weights: Sequence[Weight], *operands: object) -> bool:
    most = MAX_ROWS if weights[0].scales is None else MAX_FP8_ROWS
    if not (0 < x.numel() <= most * x.shape[-1] and is_inference(x, weights, *operands)):
        return False
    declined = None
    for weight in weights:
        declined = declined or format_obstacle(weight)
        if not weight.data.is_contiguous():
            declined = "a weight is not contiguous"
        elif weight.columns != x.shape[-1] or weight.data.device != x.device:
            declined = "a weight does not fit its input"
        elif weight.scales is None and weight.data.dtype != x.dtype:
            declined = "a weight and its input differ in dtype"
    return use_triton("projection", x, declined=declined)


def _use_wide_kernel(x: Tensor, weights: Sequence[Weight], *operands: object) -> bool:
    if triton_obstacle(x) is not None or not is_inference(x, weights, *operands):
        return False
    from .wide_kernel import suits_wide

    return suits_wide(x, weights)


def project(x: Tensor, weights: Sequence[Weight], norm: Norm | None = None, in_float32: bool = False) -> list[Tensor]:
    """[W @ norm(x) + b for each weight], for `x` [..., D]. The results may be views of one buffer."""
    if not _use_kernel(x, weights, norm):
        x = rms_norm(x, norm)
        return [linear_reference(x, weight, in_float32) for weight in weights]
    from .kernel import project_triton

    joined = project_triton(x, weights, norm, dtype=torch.float32 if in_float32 else x.dtype)
    return list(joined.split_with_sizes([weight.rows for weight in weights], dim=-1))


def project_gated(x: Tensor, gate: Weight, up: Weight, activation: Activation, norm: Norm | None = None) -> Tensor:
    """act(gate @ norm(x)) * (up @ norm(x))."""
    if gate.block == up.block and _use_kernel(x, (gate, up), norm):
        from .kernel import project_triton

        return project_triton(x, (gate, up), norm, dtype=x.dtype, activation=activation)
    if _use_wide_kernel(x, (gate, up), norm):
        from .wide_kernel import project_wide_triton

        return project_wide_triton(rms_norm(x, norm), (gate, up), activation)
    gate_values, up_values = project(x, (gate, up), norm)
    return activate(gate_values, up_values, activation)


def project_onto(residual: Tensor | None, x: Tensor, weight: Weight, scale: float = 1.0) -> Tensor:
    """residual + scale * (W @ x + b), as a new tensor."""
    if _use_kernel(x, (weight,), residual):
        from .kernel import project_triton

        dtype = x.dtype if residual is None else residual.dtype
        return project_triton(x, (weight,), None, dtype=dtype, residual=residual, scale=scale)
    if residual is not None and _use_wide_kernel(x, (weight,), residual):
        from .wide_kernel import project_wide_triton

        return project_wide_triton(x, (weight,), residual=residual, scale=scale)
    is_bare = weight.bias is None and not is_autocast(x)
    # Autograd would keep an unpacked matrix until the backward pass.
    if x.is_cuda and is_bare and residual is not None and (weight.scales is None or not needs_gradient(x)):
        summed = torch.addmm(residual.flatten(0, -2), x.flatten(0, -2), unpack(weight, x).T, alpha=scale)
        return summed.view(residual.shape)
    return add_scaled(residual, linear_reference(x, weight), scale)
