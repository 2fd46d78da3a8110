"""Mobius's text stack. Layer i mixes tokens with a delta net or with gated attention, and borrows its experts:

x += Mixer(Norm(x));  u = Norm(x);  x += Bank[i mod banks](u) + sigmoid(w . u) * Shared_i(u)
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...configuration.mobius import InternS2MobiusTextConfig
from ...hub_kernels.operands import Routing
from ..layers.attention import GroupedQueryAttention
from ..layers.block import Block
from ..layers.decoder import Decoder
from ..layers.delta_net import GatedDeltaNet
from ..layers.experts import Experts, Mixture, RoutedMLP, Router
from ..layers.linear import UNFUSED, Fused, apply_linears
from ..layers.mlp import GatedMLP, activation_of
from ..layers.norm import RMSNorm
from ..layers.tokens import Tokens


def mobius_norm(config: InternS2MobiusTextConfig, size: int | None = None) -> RMSNorm:
    return RMSNorm(size or config.hidden_size, config.rms_norm_eps, offset=1.0, cast_first=False)


class GatedAttention(GroupedQueryAttention):
    def __init__(self, config: InternS2MobiusTextConfig, index: int) -> None:
        super().__init__(config, index, None, config.attention_bias, config.attention_bias, query_parts=2)
        self.q_norm, self.k_norm = mobius_norm(config, self.head_dim), mobius_norm(config, self.head_dim)

    def mix_heads(self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens) -> Tensor:
        q, gate = q[:, 0::2], q[:, 1::2]  # Each head's query is followed by its gate.
        return self.attend(q, k, v, tokens, q_norm=self.q_norm, k_norm=self.k_norm, gate=gate)


class ExpertBank(RoutedMLP):
    def __init__(self, config: InternS2MobiusTextConfig, experts: int, top_k: int) -> None:
        super().__init__(
            config.hidden_size, config.moe_intermediate_size, experts, Routing(top_k), activation_of(config)
        )


@dataclass(frozen=True)
class Borrowed:
    """A bank's parts as a layer's argument. A bare module there would be moved by accelerate's hooks."""

    gate: Router
    experts: Experts


class MobiusMLP(Mixture):
    def __init__(self, config: InternS2MobiusTextConfig) -> None:
        super().__init__()
        self.shared_expert = GatedMLP(config, config.shared_expert_intermediate_size)
        self.shared_expert_gate = nn.Linear(config.hidden_size, 1, bias=False)

    def forward(self, x: Tensor, tokens: Tokens, fused: Fused = UNFUSED, bank: Borrowed | None = None) -> Tensor:
        """Without a `bank`, this is the draft head's, which has its own `gate` and `experts`."""
        routed: Any = bank or self
        return self.mix(x, tokens, fused, routed.gate, routed.experts, self.shared_expert, self.shared_expert_gate)


class MobiusBlock(Block):
    def __init__(self, config: InternS2MobiusTextConfig, index: int, layer_type: str) -> None:
        mixer: nn.Module
        if layer_type == "full_attention":
            mixer = GatedAttention(config, index)
        else:
            heads = config.linear_num_key_heads, config.linear_num_value_heads
            sizes = config.linear_key_head_dim, config.linear_value_head_dim
            taps = config.linear_conv_kernel_dim
            mixer = GatedDeltaNet(index, config.hidden_size, *heads, *sizes, taps, config.rms_norm_eps)
        super().__init__(mixer, MobiusMLP(config), (mobius_norm(config), mobius_norm(config)))
        self.has_layer_scale = config.layer_scale
        if config.layer_scale:
            self.attn_layer_scale = nn.Parameter(torch.empty(1, 1, config.hidden_size))
            self.ffn_layer_scale = nn.Parameter(torch.empty(1, 1, config.hidden_size))

    def initial_values(self) -> dict[str, float]:
        return {"attn_layer_scale": 0.0, "ffn_layer_scale": 0.0}

    def add_mixer(self, x: Tensor, tokens: Tokens) -> Tensor:
        if not self.has_layer_scale:
            return super().add_mixer(x, tokens)
        return x + (1 + self.attn_layer_scale) * self.mixer(self.input_layernorm(x), tokens)

    def add_mlp(self, x: Tensor, tokens: Tokens, **extra: Any) -> Tensor:
        if not self.has_layer_scale:
            return super().add_mlp(x, tokens, **extra)
        return x + (1 + self.ffn_layer_scale) * self.mlp(self.post_attention_layernorm(x), tokens, **extra)


class InternS2MobiusTextModel(Decoder):
    config_class = InternS2MobiusTextConfig
    _no_split_modules = ["MobiusBlock", "Experts"]  # Not the bank: FSDP gathers what is called, and it never is.

    def __init__(self, config: InternS2MobiusTextConfig) -> None:
        super().__init__(config)
        banks = (ExpertBank(config, config.num_experts, config.num_experts_per_tok) for _ in range(config.num_blocks))
        self.meta_mlp = nn.ModuleList(banks)
        blocks = (MobiusBlock(config, index, kind) for index, kind in enumerate(config.layer_types or []))
        self.assemble(config, blocks, mobius_norm(config))

    def block_arguments(self, index: int) -> dict[str, Any]:
        bank: Any = self.meta_mlp[index % len(self.meta_mlp)]
        return {"bank": Borrowed(bank.gate, bank.experts)}


class MobiusDraftHead(nn.Module):
    """Norm(Block(fc [Norm(next embedding); Norm(hidden)])), where the block has full attention and its own experts."""

    def __init__(self, config: InternS2MobiusTextConfig) -> None:
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = mobius_norm(config), mobius_norm(config)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        block = MobiusBlock(config, 0, "full_attention")
        own = ExpertBank(config, config.mtp_num_experts, config.mtp_num_experts_per_tok)
        block.mlp.gate, block.mlp.experts = own.gate, own.experts
        self.layers = nn.ModuleList([block])
        self.norm = mobius_norm(config)

    def forward(self, hidden: Tensor, next_embeddings: Tensor, tokens: Tokens) -> Tensor:
        joined = torch.cat([self.pre_fc_norm_embedding(next_embeddings), self.pre_fc_norm_hidden(hidden)], dim=-1)
        return self.norm(self.layers[0](apply_linears(joined, [self.fc])[0], tokens))
