"""openPangu-Embedded: Llama with biases on all four attention projections.

h += Attention(Norm(h));  h += MLP(Norm(h))
"""

from ...configuration.openpangu import PanguEmbeddedConfig
from ..layers.attention import GroupedQueryAttention
from ..layers.block import Block
from ..layers.causal_lm import CausalLM
from ..layers.classifier import SequenceClassifier
from ..layers.decoder import Decoder
from ..layers.mlp import GatedMLP
from ..layers.norm import RMSNorm


class PanguEmbeddedModel(Decoder):
    config_class = PanguEmbeddedConfig

    def __init__(self, config: PanguEmbeddedConfig) -> None:
        super().__init__(config)

        def norm() -> RMSNorm:
            return RMSNorm(config.hidden_size, config.rms_norm_eps)

        def block(index: int) -> Block:
            biases = config.has_qkv_bias, config.has_output_bias
            attention = GroupedQueryAttention(config, index, config.window(index), *biases)
            return Block(attention, GatedMLP(config, config.intermediate_size, config.mlp_bias), (norm(), norm()))

        self.assemble(config, map(block, range(config.num_hidden_layers)), norm())


class PanguEmbeddedForCausalLM(CausalLM):
    config_class = PanguEmbeddedConfig
    base_class = PanguEmbeddedModel


class PanguEmbeddedForSequenceClassification(SequenceClassifier):
    config_class = PanguEmbeddedConfig
    base_class = PanguEmbeddedModel
