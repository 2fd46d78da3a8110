"""Softmax attention over the tokens of a forward and their cache."""

import numpy as np
import torch
from torch import Tensor, nn

from ...configuration.base import DecoderConfig
from ...hub_kernels.attention.op import attention
from ...hub_kernels.attention.ranges import KeyRanges
from ...hub_kernels.attention.reference import Keys, attention_with_weights, joined_keys
from ...hub_kernels.attention_step.inputs import AttentionStep
from ...hub_kernels.attention_step.op import attention_step
from ...hub_kernels.hub.attention import AttentionNeeds, hub_attention
from ...hub_kernels.hub.table import ATTENTION_KERNELS
from ...hub_kernels.operands import NO_SINKS, Sinks
from ...hub_kernels.rotary.op import rotate
from .cache import KeyValueLayer
from .fixed_tokens import FixedTokens
from .ledger import Ledger
from .linear import UNFUSED, Branch, Fused, apply_linears, apply_output
from .norm import RMSNorm, defer_norm
from .tokens import Tokens


def split_heads(x: Tensor, size: int) -> Tensor:
    """[..., heads * size] to [N, heads, size]. Under tensor parallelism a rank has only some of the heads."""
    return x.reshape(-1, x.shape[-1] // size, size)


class Attention(Branch):
    """What every kind of attention does between its projections. Subclasses own the weights."""

    published_name = "self_attn"

    def __init__(self, config: DecoderConfig, index: int, window: int | None = None) -> None:
        """`index` is this layer's place in the cache."""
        super().__init__()
        self.layer_idx = index
        self.head_dim = config.head_size
        self.scaling = config.head_size**-0.5
        self.sliding_window = window
        self.is_causal = getattr(config, "is_causal", True)
        self.attention_dropout = config.attention_dropout

    def cache_layer(self, ledger: Ledger) -> KeyValueLayer:
        return KeyValueLayer(ledger, self.sliding_window)

    def needs(self) -> AttentionNeeds:
        """What a Hub kernel must support to run this layer."""
        sinks = (getattr(self, name, None) for name in ("sinks", "param_sink_key"))
        has_sink_logits, has_sink_keys = (isinstance(weight, Tensor) for weight in sinks)
        return AttentionNeeds(self.head_dim, has_sink_logits, has_sink_keys, self.attention_dropout > 0)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        tokens: Tokens,
        sinks: Sinks = NO_SINKS,
        q_norm: RMSNorm | None = None,
        k_norm: RMSNorm | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        """Normalises and rotates q [N, H, d] and k [N, G, d], attends, and multiplies by sigmoid(gate)."""
        (q, q_operand), (k, k_operand) = defer_norm(q, q_norm), defer_norm(k, k_norm)
        if tokens.is_step:
            step = self.step_inputs(q, k, v, tokens, v.shape[-1])
            return attention_step(step._replace(sinks=sinks, q_norm=q_operand, k_norm=k_operand, gate=gate))
        rotation = tokens.rotation(q.device)
        keys, values = self.with_cached(rotate(k, rotation, k_operand), v, tokens)
        assert values is not None
        out = self.attend_ranges(rotate(q, rotation, q_operand), keys, values, tokens, sinks)
        return out if gate is None else out * torch.sigmoid(gate)

    @torch.compiler.disable
    def step_inputs(self, q: Tensor, k: Tensor, v: Tensor | None, tokens: Tokens, value_size: int) -> AttentionStep:
        assert tokens.cache is not None and tokens.ledger is not None
        keys, values = tokens.cache.layers[self.layer_idx].storage(k, v)
        lengths, rotation = tokens.ledger.lengths.to(q.device), tokens.rotation(q.device)
        return AttentionStep(q, k, v, keys, values, lengths, rotation, self.scaling, value_size, self.sliding_window)

    @torch.compiler.disable
    def with_cached(self, k: Tensor, v: Tensor | None, tokens: Tokens) -> tuple[Tensor, Tensor | None]:
        return tokens.with_cached(self.layer_idx, k, v)

    def cache_replayed(self, tokens: Tokens, replayed: FixedTokens) -> None:
        assert tokens.sequences is not None
        (k, v), real = replayed.for_cache[self.layer_idx], replayed.real_rows(tokens.sequences)
        tokens.cache_real(self.layer_idx, k[real], None if v is None else v[real])

    def attend_ranges(self, q: Tensor, k: Keys, v: Tensor, tokens: Tokens, sinks: Sinks = NO_SINKS) -> Tensor:
        ranges = tokens.key_ranges(self.sliding_window, self.is_causal, q.device)
        dropout = self.attention_dropout if self.training else 0.0
        if tokens.attentions is None and tokens.backend != "eager" and tokens.backend not in ATTENTION_KERNELS:
            return attention(q, k, v, ranges, self.scaling, sinks, dropout)
        q, k = q.to(v.dtype), joined_keys(k).to(v.dtype)  # Under autocast, norms leave them in float32.
        if tokens.attentions is None and tokens.backend in ATTENTION_KERNELS:
            return self._attend_from_hub((q, k, v), tokens, ranges, sinks, dropout)
        out, weights = attention_with_weights(q, k, v, ranges, self.scaling, sinks, dropout)
        if tokens.attentions is not None:
            tokens.attentions.append(self._weights_by_column(weights, tokens))
        return out

    @torch.compiler.disable
    def _attend_from_hub(
        self, qkv: tuple[Tensor, Tensor, Tensor], tokens: Tokens, ranges: KeyRanges, sinks: Sinks, dropout: float
    ) -> Tensor:
        (q, k, v), sequences, window = qkv, tokens.sequences, self.sliding_window
        assert sequences is not None
        if not sequences.counts.any():
            return attention(q, k, v, ranges, self.scaling, sinks, dropout)
        counts = sequences.counts, sequences.counts + sequences.visible_past(window)
        options = self.scaling, self.is_causal, window, sinks.logits, dropout
        out = hub_attention(tokens.backend, self.needs(), (sequences.only_real(q), k, v), counts, *options)
        if not sequences.has_padding:
            return out
        # Flash kernels have no place for padding, whose outputs an encoder's user may still read.
        rows = np.flatnonzero(~sequences.real)
        index = torch.from_numpy(rows).to(q.device)
        ranges = KeyRanges(ranges.first[index], ranges.end[index], ranges.on_host[:, rows])
        padding = attention(q[index], k, v, ranges, self.scaling, sinks, dropout)
        return sequences.with_padding(out).index_copy(0, index, padding.to(out.dtype))

    def _weights_by_column(self, weights: Tensor, tokens: Tokens) -> Tensor:
        """[H, B * T, keys] to Transformers' [B, H, T, columns]."""
        assert tokens.sequences is not None
        real = np.ones(tokens.shape, dtype=bool) if tokens.real is None else tokens.real
        if tokens.ledger is not None:
            cached, past = tokens.ledger.real_columns(), tokens.sequences.past
            out_of_window = past - tokens.sequences.visible_past(self.sliding_window)
            real = np.concatenate([cached & (cached.cumsum(1) > out_of_window[:, None]), real], axis=1)
        rows, columns = (torch.from_numpy(index).to(weights.device) for index in np.nonzero(real))
        by_row = weights.unflatten(1, tokens.shape)  # [H, B, T, keys]
        spread = weights.new_zeros(len(real), real.shape[1], len(weights), tokens.shape[1])
        spread[rows, columns] = by_row[:, rows, :, torch.arange(len(rows), device=weights.device)]
        return spread.permute(0, 2, 3, 1)


class GroupedQueryAttention(Attention):
    """Separate q, k, v and o projections, as in Llama."""

    def __init__(
        self,
        config: DecoderConfig,
        index: int,
        window: int | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        query_parts: int = 1,
    ) -> None:
        super().__init__(config, index, window)
        query_size, key_size = config.num_attention_heads * self.head_dim, config.key_value_heads * self.head_dim
        self.q_proj = nn.Linear(config.hidden_size, query_parts * query_size, bias=qkv_bias)
        self.k_proj = nn.Linear(config.hidden_size, key_size, bias=qkv_bias)
        self.v_proj = nn.Linear(config.hidden_size, key_size, bias=qkv_bias)
        self.o_proj = nn.Linear(query_size, config.hidden_size, bias=output_bias)

    def mix_heads(self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens) -> Tensor:
        """Where families add their sinks, norms and gates. The arguments are [N, heads, d]."""
        return self.attend(q, k, v, tokens)

    def forward(self, x: Tensor, tokens: Tokens, fused: Fused = UNFUSED) -> Tensor:
        projected = apply_linears(x, [self.q_proj, self.k_proj, self.v_proj], fused.norm)
        q, k, v = (split_heads(part, self.head_dim) for part in projected)
        return apply_output(self.mix_heads(q, k, v, tokens).reshape(*x.shape[:-1], -1), self.o_proj, fused)
