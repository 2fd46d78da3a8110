"""MiniCPM: a Llama-style decoder with three constant scalings, and optionally experts.

h = scale_emb * Embed(ids)
h += r * Attention(Norm(h));  h += r * FFN(Norm(h))      with r = scale_depth / sqrt(layers)
logits = Head(Norm(h)) / (hidden_size / dim_model_base)
"""

import math

from ..configuration.minicpm import MiniCPMConfig
from ..hub_kernels.operands import Routing
from .layers.attention import GroupedQueryAttention
from .layers.block import Block
from .layers.causal_lm import CausalLM
from .layers.classifier import SequenceClassifier
from .layers.decoder import Decoder
from .layers.experts import RoutedMLP
from .layers.mlp import GatedMLP, activation_of
from .layers.norm import RMSNorm
from .layers.pretrained import FleetPreTrainedModel


def minicpm_block(config: MiniCPMConfig, index: int) -> Block:
    width, bias = config.hidden_size, config.attention_bias
    attention = GroupedQueryAttention(config, index, qkv_bias=bias, output_bias=bias)
    mlp: GatedMLP | RoutedMLP
    if config.num_experts:
        routing = Routing(config.num_experts_per_tok)
        mlp = RoutedMLP(width, config.intermediate_size, config.num_experts, routing, activation_of(config))
    else:
        mlp = GatedMLP(config, config.intermediate_size)
    norms = RMSNorm(width, config.rms_norm_eps), RMSNorm(width, config.rms_norm_eps)
    return Block(attention, mlp, norms, scale=config.scale_depth / math.sqrt(config.num_hidden_layers))


class MiniCPMPreTrainedModel(FleetPreTrainedModel):
    config_class = MiniCPMConfig
    stored_expert_names = ("w1", "w3", "w2")


class MiniCPMModel(MiniCPMPreTrainedModel, Decoder):
    def __init__(self, config: MiniCPMConfig) -> None:
        super().__init__(config)
        self.embedding_scale = config.scale_emb  # Given `inputs_embeds` are taken as they are.
        blocks = (minicpm_block(config, index) for index in range(config.num_hidden_layers))
        self.assemble(config, blocks, RMSNorm(config.hidden_size, config.rms_norm_eps))


class MiniCPMForCausalLM(MiniCPMPreTrainedModel, CausalLM):
    base_class = MiniCPMModel


class MiniCPMForSequenceClassification(MiniCPMPreTrainedModel, SequenceClassifier):
    base_class = MiniCPMModel
