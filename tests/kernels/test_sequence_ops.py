"""The attention kernels and the delta step against their references."""

import numpy as np
import pytest
import torch

from fleetlm.hub_kernels.attention.op import attention
from fleetlm.hub_kernels.attention_step.inputs import AttentionStep
from fleetlm.hub_kernels.attention_step.op import attention_step
from fleetlm.hub_kernels.delta.inputs import DeltaInputs
from fleetlm.hub_kernels.delta.op import delta_step
from fleetlm.hub_kernels.operands import DeltaWeights, Norm, Rotation, Sinks
from fleetlm.modeling.layers.sequences import Sequences


def make_sinks(randn, kind, heads, groups, size, value_size):
    if kind == "keys":
        return Sinks(keys=randn(5, groups, size), values=randn(5, groups, value_size))
    return Sinks(logits=randn(heads) if kind == "logits" else None)


@pytest.mark.parametrize(
    ("window", "is_causal", "sinks", "size", "value_size"),
    [(None, True, None, 16, 16), (150, True, "logits", 24, 24), (None, True, "keys", 48, 20), (9, False, None, 8, 8)],
)
def test_attention_over_padded_and_packed_rows(check, randn, kernel_device, window, is_causal, sinks, size, value_size):
    real, starts = np.ones((1, 330), dtype=bool), np.zeros((1, 330), dtype=bool)
    real[0, :7] = real[0, 20:23] = False
    starts[0, [0, 41]] = True
    ranges = Sequences(real, starts, None, None).key_ranges(window, is_causal, kernel_device)
    q, k, v = randn(330, 2, size), randn(320, 1, size), randn(320, 1, value_size)
    check(attention, q, k, v, ranges, size**-0.5, make_sinks(randn, sinks, 2, 1, size, value_size))


@pytest.mark.parametrize(("own", "shared"), [(32, 16), (32, 6), (24, 24)])
def test_attention_with_a_part_of_the_key_that_all_heads_share(check, randn, kernel_device, own, shared):
    starts = np.arange(210)[None] == 0
    ranges = Sequences(np.ones_like(starts), starts, None, None).key_ranges(None, True, kernel_device)
    k, v = randn(210, 3, own + 16).split([own, 16], dim=-1)
    check(attention, randn(210, 3, own + shared), (k, randn(210, 1, 8 + shared)[..., 8:]), v, ranges, 0.15)


@pytest.mark.parametrize(
    ("lengths", "tokens", "window", "sinks", "size", "value_size", "is_latent"),
    [
        ([300], 1, None, "logits", 16, 16, False),  # several splits
        ([0, 37, 5], 1, None, "keys", 48, 20, False),
        ([3, 45], 3, 8, "logits", 24, 24, False),  # a ring that has wrapped
        ([700], 2, 290, None, 16, 16, False),
        ([70], 2, None, None, 48, 32, True),
        ([9], 1, None, None, 40, 24, True),
    ],
)
def test_attention_step(check, randn, kernel_device, lengths, tokens, window, sinks, size, value_size, is_latent):
    rows, heads, groups = len(lengths), 6, 1 if is_latent or len(lengths) == 1 else 2
    count, slots = rows * tokens, (window or max(lengths)) + tokens + 2
    angles = randn(count, 4).float()
    step = AttentionStep(
        q=randn(count, heads, size),
        k=randn(count, groups, size),
        v=None if is_latent else randn(count, groups, value_size),
        keys=randn(rows, groups, slots, size),
        values=None if is_latent else randn(rows, groups, slots, value_size),
        lengths=torch.tensor(lengths, dtype=torch.int32, device=kernel_device),
        rotation=Rotation(angles.cos(), angles.sin(), size - 8 if is_latent else 0, is_latent or sinks == "keys"),
        scale=size**-0.5,
        value_size=value_size,
        window=window,
        sinks=make_sinks(randn, sinks, heads, groups, size, value_size),
    )
    if not is_latent:
        norms = {"q_norm": Norm(randn(size) / 4, 1e-6, 1.0), "k_norm": Norm(randn(size), 1e-6)}
        step = step._replace(gate=randn(count, heads, value_size), **norms)
    check(attention_step, step)


@pytest.mark.parametrize(
    ("tokens", "slots", "value_size", "taps"), [(1, 1, 70, 4), (3, 1, 20, 4), (3, 4, 70, 4), (2, 2, 20, 1)]
)
def test_delta_step(check, randn, kernel_device, tokens, slots, value_size, taps):
    rows, key_heads, heads, key_size = 2, 2, 4, 12
    channels = 2 * key_heads * key_size + heads * value_size
    inputs = DeltaInputs(*(randn(rows * tokens, width) for width in (channels, heads * value_size, heads, heads)))
    weights = DeltaWeights(randn(channels, taps), randn(heads) - 2, randn(heads), randn(value_size), 1e-6, key_heads)
    lengths = torch.tensor([1, 30], dtype=torch.int32, device=kernel_device)
    states = randn(rows, slots, heads, key_size, value_size).float()
    check(delta_step, inputs, weights, lengths, randn(rows, 8, channels), states)
