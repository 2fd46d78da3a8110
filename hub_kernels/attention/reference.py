import torch
import torch.nn.functional as F
from torch import Tensor

from ..operands import Sinks
from .ranges import KeyRanges

QUERY_CHUNK = 256  # Keeps the mask and the scores linear in the length.

Keys = Tensor | tuple[Tensor, ...]  # [M, G, d], or each head's first channels and the rest [M, 1, r] that all share


def joined_keys(k: Keys) -> Tensor:
    return k if isinstance(k, Tensor) else torch.cat([k[0], k[1].expand(-1, k[0].shape[1], -1)], dim=-1)


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, sinks: Sinks, dropout: float = 0.0
) -> Tensor:
    """SDPA with sinks, for q [B, H, n, d], k and v [B, G, m, d] and `visible` [B, 1, n, m]."""
    k, v, mask = _with_sinks(q, k, v, visible, sinks)
    if mask is None and q.is_cpu:
        # As rows of one product, the heads of a group read their keys once.
        grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])
        return F.scaled_dot_product_attention(grouped, k, v, None, dropout, scale=scale).reshape(*q.shape[:3], -1)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale, enable_gqa=True)


def _with_sinks(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, sinks: Sinks
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Puts the sinks in front of the keys. A sink logit is a zero key and value whose mask adds that logit."""
    if sinks.keys is not None and sinks.values is not None:
        k = torch.cat([sinks.keys.transpose(0, 1).to(k.dtype).expand(len(k), -1, -1, -1), k], dim=2)
        v = torch.cat([sinks.values.transpose(0, 1).to(v.dtype).expand(len(v), -1, -1, -1), v], dim=2)
        return k, v, None if visible is None else F.pad(visible, (len(sinks.keys), 0), value=True)
    if sinks.logits is None:
        return k, v, visible
    mask = q.new_zeros(*q.shape[:3], k.shape[2])
    if visible is not None:
        mask = mask.masked_fill(~visible, -torch.inf)
    logits = sinks.logits.to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)
    return F.pad(k, (0, 0, 1, 0)), F.pad(v, (0, 0, 1, 0)), torch.cat([logits, mask], dim=-1)


def _heads_first(x: Tensor, length: int | None = None) -> Tensor:
    """[N, H, d] as [N / length, H, length, d]."""
    return (x[None] if length is None else x.unflatten(0, (-1, length))).transpose(1, 2)


def _visible(first: Tensor, end: Tensor, keys: range) -> Tensor:
    columns = torch.arange(keys.start, keys.stop, device=first.device)
    return ((first[:, None] <= columns) & (columns < end[:, None]))[None, None]


def attention_reference(
    q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, scale: float, sinks: Sinks, dropout: float = 0.0
) -> Tensor:
    if (size := v.shape[-1]) != k.shape[-1]:  # SDPA would choose a backend that holds all the scores.

        def widen(x: Tensor) -> Tensor:
            return F.pad(x, (0, max(size, k.shape[-1]) - x.shape[-1]))

        if sinks.keys is not None and sinks.values is not None:
            sinks = sinks._replace(keys=widen(sinks.keys), values=widen(sinks.values))
        return attention_reference(widen(q), widen(k), widen(v), ranges, scale, sinks, dropout)[..., :size]

    has_sinks = sinks.logits is not None or sinks.keys is not None
    if ranges.causal_length is not None and not has_sinks:
        q, k, v = (_heads_first(x, ranges.causal_length) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True, scale=scale, enable_gqa=True)
        return out.transpose(1, 2).flatten(0, 1)

    chunks = []
    for start in range(0, len(q), QUERY_CHUNK):
        queries = slice(start, start + QUERY_CHUNK)
        keys = range(ranges.on_host[0, queries][0], ranges.on_host[1, queries][-1])
        visible = _visible(ranges.first[queries], ranges.end[queries], keys)
        parts = (_heads_first(x) for x in (q[queries], k[keys.start : keys.stop], v[keys.start : keys.stop]))
        q_part, k_part, v_part = parts
        if has_sinks:
            out = masked_attention(q_part, k_part, v_part, visible, scale, sinks, dropout)
        elif not keys:
            out = q.new_zeros(*q_part.shape[:3], v.shape[-1])
        else:
            # SDPA's backends disagree about a query that sees no key; its result is zero on all of them here.
            is_blind = ~visible.any(-1, keepdim=True)
            out = masked_attention(q_part, k_part, v_part, visible | is_blind, scale, sinks, dropout)
            out = out.masked_fill(is_blind, 0)
        chunks.append(out[0].transpose(0, 1))
    return torch.cat(chunks)


def attention_with_weights(
    q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, scale: float, sinks: Sinks, dropout: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The equations written out. Also returns the weights [H, N, keys], which leave out the sinks' share."""
    key_count = len(k)
    q, k, v = (_heads_first(x) for x in (q, k, v))
    k, v, mask = _with_sinks(q, k, v, _visible(ranges.first, ranges.end, range(key_count)), sinks)
    assert mask is not None
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT * scale).to(torch.promote_types(q.dtype, torch.float32))
    if mask.dtype == torch.bool:
        weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask
    else:
        weights = (scores + mask).softmax(-1)
    weights = F.dropout(weights.to(v.dtype), dropout)
    return (weights @ v)[0].transpose(0, 1), weights[0, :, :, weights.shape[-1] - key_count :]
