"""The gated delta net: linear attention whose cache is one state matrix per head."""

import torch
from torch import Tensor, nn

from ...hub_kernels.delta.inputs import DeltaInputs
from ...hub_kernels.delta.op import delta_scan, delta_step
from ...hub_kernels.operands import DeltaWeights
from .cache import RecurrentLayer
from .fixed_tokens import FixedTokens
from .ledger import Ledger
from .linear import UNFUSED, Branch, Fused, apply_linears, apply_output
from .norm import RMSNorm
from .plain import weights_at_hand
from .sequences import Sequences
from .tokens import Tokens


class GatedDeltaNet(Branch):
    published_name = "linear_attn"

    def __init__(
        self,
        index: int,
        hidden_size: int,
        key_heads: int,
        value_heads: int,
        key_size: int,
        value_size: int,
        taps: int,
        eps: float,
    ) -> None:
        super().__init__()
        self.layer_idx, self.key_heads, self.taps = index, key_heads, taps
        self.state_shape = (value_heads, key_size, value_size)
        channels = 2 * key_heads * key_size + value_heads * value_size
        self.in_proj_qkv = nn.Linear(hidden_size, channels, bias=False)
        self.in_proj_z = nn.Linear(hidden_size, value_heads * value_size, bias=False)
        self.in_proj_a = nn.Linear(hidden_size, value_heads, bias=False)
        self.in_proj_b = nn.Linear(hidden_size, value_heads, bias=False)
        self.conv1d = nn.Conv1d(channels, channels, taps, groups=channels, bias=False)
        self.A_log = nn.Parameter(torch.empty(value_heads))
        self.dt_bias = nn.Parameter(torch.empty(value_heads))
        self.norm = RMSNorm(value_size, eps)
        self.out_proj = nn.Linear(value_heads * value_size, hidden_size, bias=False)

    def initial_values(self) -> dict[str, float]:
        return {"A_log": 0.0, "dt_bias": -2.0}  # Each token keeps about 88% of the state.

    def cache_layer(self, ledger: Ledger) -> RecurrentLayer:
        return RecurrentLayer(ledger)

    @torch.compiler.disable  # Tracing the index would compile `forward` again for each layer.
    def _cached(self, tokens: Tokens) -> RecurrentLayer | None:
        return None if tokens.cache is None else tokens.cache.layers[self.layer_idx]

    def forward(self, x: Tensor, tokens: Tokens, fused: Fused = UNFUSED) -> Tensor:
        if not isinstance(self.conv1d, nn.Conv1d):
            raise TypeError("`conv1d` runs inside the delta op, so it cannot take an adapter or be replaced.")
        projections = [self.in_proj_qkv, self.in_proj_z, self.in_proj_a, self.in_proj_b]
        inputs = DeltaInputs(*(part.flatten(0, -2) for part in apply_linears(x, projections, fused.norm)))
        layer = self._cached(tokens)
        with weights_at_hand(self.conv1d, self.norm):
            conv = self.conv1d.weight[:, 0]
            weights = DeltaWeights(conv, self.A_log, self.dt_bias, self.norm.weight, self.norm.eps, self.key_heads)
            if isinstance(tokens, FixedTokens):
                out = self._scan_fixed(inputs, weights, tokens)
            elif tokens.sequences is not None:
                real = DeltaInputs(*map(tokens.sequences.only_real, inputs))
                out = tokens.sequences.with_padding(self._scan(real, weights, tokens.sequences, layer))
            else:
                assert layer is not None
                rings = layer.storage(inputs.qkv, self.taps, self.state_shape)
                out = delta_step(inputs, weights, layer.ledger.lengths.to(x.device), *rings)
        return apply_output(out.view(*x.shape[:-1], -1), self.out_proj, fused)

    def _blank(self, qkv: Tensor, sequences: int) -> tuple[Tensor, Tensor]:
        """The convolution's last inputs and the state, before any token."""
        recent = qkv.new_zeros(sequences, self.taps - 1, qkv.shape[-1])
        return recent, qkv.new_zeros(sequences, *self.state_shape, dtype=torch.float32)

    def _scan_fixed(self, inputs: DeltaInputs, weights: DeltaWeights, tokens: FixedTokens) -> Tensor:
        inputs, (counts, chunks) = DeltaInputs(*map(tokens.real_first, inputs)), tokens.chunks()
        out, state = delta_scan(inputs, weights, counts, *self._blank(inputs.qkv, len(counts)), chunks)
        if tokens.keeps_cache:
            tokens.for_cache[self.layer_idx] = tokens.last_of_each(inputs.qkv), state
        return tokens.in_given_order(out)

    def cache_replayed(self, tokens: Tokens, replayed: FixedTokens) -> None:
        recent, state = replayed.for_cache[self.layer_idx]
        layer, sequences, device = self._cached(tokens), tokens.sequences, state.device
        assert layer is not None and sequences is not None
        (history, states), rows = layer.storage(recent, self.taps, self.state_shape), len(sequences.counts)
        history[sequences.ring_places(range(1 - self.taps, 0), history.shape[1], device)] = recent[:rows]
        states[sequences.ring_places(range(1), states.shape[1], device)] = state[:rows, None]

    @torch.compiler.disable
    def _scan(
        self, inputs: DeltaInputs, weights: DeltaWeights, sequences: Sequences, layer: RecurrentLayer | None
    ) -> Tensor:
        qkv, count, device = inputs.qkv, len(sequences.counts), inputs.qkv.device
        recent, state = self._blank(qkv, count)
        if layer is None:
            return delta_scan(inputs, weights, sequences.counts.tolist(), recent, state)[0]

        history, states = layer.storage(qkv, self.taps, self.state_shape)
        rows, length = torch.arange(count, device=device), sequences.lengths_before(device)
        if sequences.past.any():
            state = states[rows, length % states.shape[1]]
        pieces = sequences.pieces(layer.ledger.spare if layer.ledger.is_recording else 0, device)
        fresh = sequences.new_entries(history.shape[1], device)
        out = None
        for index, counts, length_after in pieces:  # A cache that records its past needs the state after each.
            if sequences.past.any() or out is not None:
                recent = self._recent_inputs(qkv, history, sequences, length)
            part = inputs if index is None else DeltaInputs(*(x[index] for x in inputs))
            result, state = delta_scan(part, weights, counts, recent, state)
            states[rows, length_after % states.shape[1]] = state
            length = length_after
            if index is not None:
                result = (torch.zeros_like(inputs.z) if out is None else out).index_copy(0, index, result)
            out = result
        history[fresh.rows, fresh.slots] = qkv[fresh.flat].to(history.dtype)
        assert out is not None
        return out

    def _recent_inputs(self, qkv: Tensor, history: Tensor, sequences: Sequences, length: Tensor) -> Tensor:
        """The convolution's last inputs [S, taps - 1, channels] once each sequence has `length` tokens."""
        device = qkv.device
        wanted = length[:, None] + torch.arange(1 - self.taps, 0, device=device)
        recent = history[torch.arange(len(length), device=device)[:, None], wanted % history.shape[1]].to(qkv.dtype)
        rank = wanted - sequences.lengths_before(device)[:, None]  # From 0 on, the token is in this forward.
        if len(qkv):
            index = (torch.from_numpy(sequences.offsets).to(device)[:, None] + rank).clamp(0, len(qkv) - 1)
            recent = torch.where((rank >= 0)[..., None], qkv[index], recent)
        return recent.masked_fill((wanted < 0)[..., None], 0)
