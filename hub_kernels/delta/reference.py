"""Per value head, with decay a_t, strength b_t and a float32 state S [key size, value size]:

S = a_t * S;  S += k_t (b_t (v_t - S^T k_t))^T;  o_t = S^T q_t
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dtypes import without_autocast
from ..operands import DeltaWeights
from .inputs import DeltaInputs

CHUNK = 64


def _operands(inputs: DeltaInputs, weights: DeltaWeights, history: Tensor) -> tuple[Tensor, ...]:
    """Float32 q, k, v [S, heads, T, size], and log decay and strength [S, heads, T, 1], for inputs [S, T, ...]."""
    heads, value_size = len(weights.a_log), len(weights.norm)
    padded = torch.cat([history.to(inputs.qkv.dtype), inputs.qkv], dim=1).float()
    taps, length = weights.conv.float().unbind(-1), inputs.qkv.shape[1]
    mixed = padded[:, :length] * taps[0]
    for shift, tap in enumerate(taps[1:], start=1):
        mixed = torch.addcmul(mixed, padded[:, shift : shift + length], tap)
    key_width = (mixed.shape[-1] - heads * value_size) // 2
    qk, v = F.silu(mixed).split([2 * key_width, heads * value_size], dim=-1)
    qk = qk.unflatten(-1, (2 * weights.key_heads, -1))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + 1e-6)
    q, k = qk.repeat_interleave(heads // weights.key_heads, dim=2).transpose(1, 2).chunk(2, dim=1)
    v = v.unflatten(-1, (heads, value_size)).transpose(1, 2)
    log_decay = -weights.a_log.float().exp() * F.softplus(inputs.a.float() + weights.dt_bias.float())
    return q * q.shape[-1] ** -0.5, k, v, log_decay.mT[..., None], inputs.b.float().sigmoid().mT[..., None]


def _gated_norm(out: Tensor, z: Tensor, weights: DeltaWeights) -> Tensor:
    """[S, heads, T, value size] to [S * T, heads * value size]."""
    out = out.transpose(1, 2)
    out = out * torch.rsqrt(out.square().mean(-1, keepdim=True) + weights.eps) * weights.norm.float()
    return (out.flatten(-2) * F.silu(z.float())).to(z.dtype).flatten(0, 1)


def _chunk(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, strength: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The recurrence over one chunk as matrix products: its corrected values solve a triangular system."""
    total = log_decay.cumsum(-2)
    between = (total - total.mT).tril().exp().tril()  # decay from token j to token i
    system = (strength * (k @ k.mT) * between).tril(-1)
    targets = strength * (v - (k * total.exp()) @ state)
    corrected = torch.linalg.solve_triangular(system, targets, upper=False, unitriangular=True)
    out = (q * total.exp()) @ state + ((q @ k.mT) * between) @ corrected
    last = total[..., -1:, :]
    return out, state * last.exp() + (k * (last - total).exp()).mT @ corrected


def _scan(inputs: DeltaInputs, weights: DeltaWeights, history: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for q, k, v, log_decay, strength in zip(
        *(x.split(CHUNK, 2) for x in _operands(inputs, weights, history)), strict=True
    ):
        out, state = _chunk(q, k, v, log_decay, strength, state)
        outputs.append(out)
    return _gated_norm(torch.cat(outputs, dim=2), inputs.z, weights), state


def delta_scan_reference(
    inputs: DeltaInputs, weights: DeltaWeights, counts: list[int], history: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    with without_autocast(state):
        if min(counts) == max(counts) > 0:
            return _scan(DeltaInputs(*(x.unflatten(0, (len(counts), -1)) for x in inputs)), weights, history, state)
        outputs, states = [inputs.z[:0]], list(state.split(1))
        for index, parts in enumerate(zip(*(x[None].split(counts, dim=1) for x in inputs), strict=True)):
            if counts[index]:
                out, states[index] = _scan(DeltaInputs(*parts), weights, history[index, None], states[index])
                outputs.append(out)
        return torch.cat(outputs), torch.cat(states)


def delta_step_reference(
    inputs: DeltaInputs, weights: DeltaWeights, lengths: Tensor, history: Tensor, states: Tensor
) -> Tensor:
    inputs = DeltaInputs(*(x.unflatten(0, (len(lengths), -1)) for x in inputs))
    rows = torch.arange(len(lengths), device=lengths.device)
    earlier = lengths[:, None] + torch.arange(1 - weights.conv.shape[1], 0, device=lengths.device)
    recent = history[rows[:, None], earlier % history.shape[1]].masked_fill((earlier < 0)[..., None], 0)
    state = states[rows, lengths % states.shape[1]]
    outputs = []
    with without_autocast(state):
        by_token = zip(*(x.split(1, dim=2) for x in _operands(inputs, weights, recent)), strict=True)
        for token, (q, k, v, log_decay, strength) in enumerate(by_token):
            state = state * log_decay.exp()
            state = torch.addcmul(state, k.mT, strength * (v - k @ state))
            outputs.append(q @ state)
            history[rows, (lengths + token) % history.shape[1]] = inputs.qkv[:, token].to(history.dtype)
            states[rows, (lengths + token + 1) % states.shape[1]] = state
    return _gated_norm(torch.cat(outputs, dim=2), inputs.z, weights)
