"""openPangu Pro-MoE V2: attention with learned sink keys on the shared expert stack."""

import torch
from torch import Tensor, nn

from ...configuration.openpangu import PanguProMoEConfig
from ...hub_kernels.operands import NO_SINKS, Sinks
from ..layers.attention import Attention, split_heads
from ..layers.classifier import SequenceClassifier
from ..layers.linear import UNFUSED, Fused, apply_linears, apply_output
from ..layers.rotary import Rotary
from ..layers.tokens import Tokens
from .experts_stack import PanguExpertsForCausalLM, PanguExpertsModel, PanguExpertsPreTrainedModel, pangu_norm


class SinkKeyAttention(Attention):
    """One softmax covers the visible tokens and the sinks, whose keys are normalised but not rotated."""

    def __init__(self, config: PanguProMoEConfig, index: int, window: int | None) -> None:
        super().__init__(config, index, window)
        heads, groups, sinks = config.num_attention_heads, config.key_value_heads, config.param_sink_number
        self.value_size = config.v_channels
        self.widths = [heads * self.head_dim, groups * self.head_dim, groups * self.value_size]
        self.qkv_proj = nn.Linear(config.hidden_size, sum(self.widths), bias=config.has_qkv_bias)
        self.k_layernorm = pangu_norm(config, self.head_dim)
        self.o_proj = nn.Linear(heads * self.value_size, config.hidden_size, bias=config.has_output_bias)
        has_values = sinks and config.param_sink_with_value
        self.param_sink_key = nn.Parameter(torch.empty(sinks, groups, self.head_dim)) if sinks else None
        self.param_sink_value = nn.Parameter(torch.empty(sinks, groups, self.value_size)) if has_values else None

    def sinks(self) -> Sinks:
        if self.param_sink_key is None:
            return NO_SINKS
        keys = self.k_layernorm(self.param_sink_key)
        values = self.param_sink_value
        return Sinks(keys=keys, values=keys.new_zeros(*keys.shape[:2], self.value_size) if values is None else values)

    def forward(self, x: Tensor, tokens: Tokens, fused: Fused = UNFUSED) -> Tensor:
        q, k, v = apply_linears(x, [self.qkv_proj], fused.norm)[0].split(self.widths, dim=-1)
        q, k, v = split_heads(q, self.head_dim), split_heads(k, self.head_dim), split_heads(v, self.value_size)
        out = self.attend(q, k, v, tokens, self.sinks(), k_norm=self.k_layernorm)
        return apply_output(out.reshape(*x.shape[:-1], -1), self.o_proj, fused)


class PanguProMoEV2Model(PanguExpertsModel):
    config_class = PanguProMoEConfig

    def __init__(self, config: PanguProMoEConfig) -> None:
        super().__init__(config)
        self.assemble_with(config, SinkKeyAttention, Rotary(config, interleaved=True))


class PanguProMoEV2ForCausalLM(PanguExpertsForCausalLM):
    config_class = PanguProMoEConfig
    base_class = PanguProMoEV2Model


class PanguProMoEV2ForSequenceClassification(PanguExpertsPreTrainedModel, SequenceClassifier):
    config_class = PanguProMoEConfig
    base_class = PanguProMoEV2Model
