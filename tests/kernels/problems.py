"""Seeded calls of the differentiable ops, and a way to run one on either backend."""

import os
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from fleetlm.hub_kernels.activation.op import activate
from fleetlm.hub_kernels.attention.op import attention
from fleetlm.hub_kernels.attention.ranges import KeyRanges
from fleetlm.hub_kernels.delta.inputs import DeltaInputs
from fleetlm.hub_kernels.delta.op import delta_scan
from fleetlm.hub_kernels.norm.op import rms_norm
from fleetlm.hub_kernels.operands import DeltaWeights, Norm, Rotation, Sinks
from fleetlm.hub_kernels.rotary.op import rotate

DELTA_WEIGHTS = ("conv", "a_log", "dt_bias", "norm")


class Problem(NamedTuple):
    call: Callable  # takes the tensors by name, and returns its outputs by name
    tensors: dict


def random(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def strided(x):
    """The same values as part of a wider tensor, which is how a joint projection leaves them."""
    return torch.cat([x, x], dim=-1)[..., : x.shape[-1]]


def norm_problem(shape, offset=0.0):
    def call(x, weight):
        return {"out": rms_norm(strided(x), Norm(weight, 1e-5, offset))}

    return Problem(call, random(x=shape, weight=shape[-1:]))


def activation_problem(shape, activation):
    def call(gate, up):
        return {"out": activate(strided(gate * 2), up * 2, activation)}

    return Problem(call, random(gate=shape, up=shape))


def rotary_problem(shape, pairs, start=0, interleaved=False, has_norm=False):
    angles = random(angles=(shape[0], pairs))["angles"] * 3

    def call(heads, weight=None):
        turns = angles.to(heads.device)
        rotation = Rotation(turns.cos() * 1.2, turns.sin() * 1.2, start, interleaved)
        return {"out": rotate(strided(heads), rotation, None if weight is None else Norm(weight, 1e-6, 1.0))}

    return Problem(call, random(heads=shape, **{"weight": shape[-1:]} if has_norm else {}))


def packed_bounds(counts, window=None, causal=True, past=0):
    """[2, N]: the key ranges of sequences of `counts` queries, each after `past` earlier keys."""
    bounds, start = [], 0
    for count in counts:
        for index in range(count):
            end = start + past + (index + 1 if causal else count)
            bounds.append((max(start, end - window) if window else start, end))
        start += past + count
    return np.array(bounds, dtype=np.int32).T


def attention_problem(bounds, heads, groups, size, value_size=None, sink_logits=False, sink_keys=0):
    bounds, value_size = np.ascontiguousarray(bounds, dtype=np.int32), value_size or size
    keys = int(bounds.max())
    shapes = {"q": (bounds.shape[1], heads, size), "k": (keys, groups, size), "v": (keys, groups, value_size)}
    if sink_logits:
        shapes["logits"] = (heads,)
    if sink_keys:
        shapes |= {"keys": (sink_keys, groups, size), "values": (sink_keys, groups, value_size)}

    def call(q, k, v, **sinks):
        ranges = KeyRanges(*(torch.from_numpy(bound).to(q.device) for bound in bounds), bounds)
        return {"out": attention(q, k, strided(v), ranges, size**-0.5, Sinks(**sinks))}

    return Problem(call, random(**shapes))


def delta_problem(counts, key_heads, heads, key_size, value_size, taps=4):
    tokens, channels = sum(counts), 2 * key_heads * key_size + heads * value_size
    tensors = random(
        qkv=(tokens, channels), z=(tokens, heads * value_size), a=(tokens, heads), b=(tokens, heads),
        conv=(channels, taps), dt_bias=(heads,), norm=(value_size,),
        history=(len(counts), taps - 1, channels), state=(len(counts), heads, key_size, value_size),
    )  # fmt: skip
    tensors["a_log"] = torch.linspace(-5, 1, heads)  # From a memory of hundreds of tokens to one of none.
    tensors["conv"] *= 0.5
    tensors["state"] *= 0.1

    def call(qkv, z, a, b, history, state, **weights):
        inputs = DeltaInputs(*map(strided, (qkv, z, a, b)))
        out, state = delta_scan(inputs, DeltaWeights(**weights, eps=1e-6, key_heads=key_heads), counts, history, state)
        return {"out": out, "final state": state}

    return Problem(call, tensors)


def solve(problem, backend, device, dtype=torch.float32, frozen=(), wide=()):
    """The outputs, and the gradients of the tensors that are not `frozen`. Those in `wide` stay float32."""
    tensors = {
        name: x.to(device, torch.float32 if name in (*wide, "state") else dtype, copy=True)
        for name, x in problem.tensors.items()
    }
    trained = {name: x.requires_grad_() for name, x in tensors.items() if name not in frozen}
    with mock.patch.dict(os.environ, FLEETLM_KERNELS=backend):
        results = problem.call(**tensors)
        if trained:
            # The first draw is skipped, or it would repeat the problem's first tensor.
            shapes = {name: x.shape for name, x in results.items()}
            directions = random(skipped=(17,), **shapes)
            sum((x.float() * directions[name].to(device)).sum() for name, x in results.items()).backward()
    return results | {f"gradient of {name}": x.grad for name, x in trained.items()}


def relative_errors(actual, expected):
    """By name: the length of the error over the length of the expected tensor."""
    assert {name: x.shape for name, x in actual.items()} == {name: x.shape for name, x in expected.items()}
    return {
        name: ((actual[name].float() - x.float()).norm() / x.float().norm().clamp(min=1e-30)).item()
        for name, x in expected.items()
    }


def assert_matches_reference(problem, device, dtype, tolerance=None, **options):
    """The kernels against the reference, on the same rounded inputs."""
    errors = relative_errors(*(solve(problem, backend, device, dtype, **options) for backend in ("triton", "torch")))
    for name, error in errors.items():
        assert error < (tolerance or (2e-5 if dtype == torch.float32 else 3e-3)), f"{name}: {errors}"
