"""gpt-oss: attention with a sink logit per head, windows on alternate layers, and MXFP4 experts.

h += Attention(Norm(h));  h += sum over the top k of softmax(router)_e * Expert_e(Norm(h))
"""

import os
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..configuration.gpt_oss import MXFP4_BLOCK, GptOssConfig
from ..hub_kernels.dequantize import dequantize
from ..hub_kernels.operands import Activation, ExpertWeights, Routing, Sinks, Weight
from .layers.attention import GroupedQueryAttention
from .layers.block import Block
from .layers.causal_lm import CausalLM
from .layers.classifier import SequenceClassifier
from .layers.decoder import Decoder
from .layers.experts import Mixture, Router, StackedExperts
from .layers.linear import UNFUSED, Fused
from .layers.norm import RMSNorm
from .layers.pretrained import FleetPreTrainedModel
from .layers.tokens import Tokens


class GptOssAttention(GroupedQueryAttention):
    def __init__(self, config: GptOssConfig, index: int) -> None:
        super().__init__(config, index, config.window(index), config.attention_bias, config.attention_bias)
        self.sinks = nn.Parameter(torch.empty(config.num_attention_heads))

    def mix_heads(self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens) -> Tensor:
        return self.attend(q, k, v, tokens, Sinks(logits=self.sinks))


class GptOssExperts(StackedExperts):
    """Gate and up rows are interleaved. Unpacked matrices are stored [in, out], packed ones [out, in]."""

    is_transposed = True  # PEFT reads this to lay out its adapters.

    def __init__(self, config: GptOssConfig) -> None:
        super().__init__()
        count, width, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        self.activation = Activation("clamped_swiglu", float(config.swiglu_limit), float(config.swiglu_alpha))
        self.is_packed = config.packed_weights is not None
        for name, rows, columns in (("gate_up_proj", 2 * inner, width), ("down_proj", width, inner)):
            self.register_parameter(f"{name}_bias", nn.Parameter(torch.empty(count, rows)))
            if not self.is_packed:
                self.register_parameter(name, nn.Parameter(torch.empty(count, columns, rows)))
                continue
            for part, tail in (("blocks", (MXFP4_BLOCK // 2,)), ("scales", ())):
                data = torch.empty(count, rows, columns // MXFP4_BLOCK, *tail, dtype=torch.uint8)
                self.register_parameter(f"{name}_{part}", nn.Parameter(data, requires_grad=False))

    def _matrix(self, name: str) -> Weight:
        bias = getattr(self, f"{name}_bias")
        if self.is_packed:
            return Weight(getattr(self, f"{name}_blocks").flatten(-2), bias, getattr(self, f"{name}_scales"))
        return Weight(getattr(self, name).mT, bias)

    def operand(self) -> ExpertWeights:
        return ExpertWeights(self._matrix("gate_up_proj"), self._matrix("down_proj"), self.activation, interleaved=True)

    def unpack(self) -> None:
        for name in ("gate_up_proj", "down_proj"):
            packed = self._matrix(name)
            assert packed.bias is not None and packed.scales is not None
            values = packed.bias.new_empty(len(packed.data), packed.columns, packed.rows)
            for expert, (data, scales) in enumerate(zip(packed.data, packed.scales, strict=True)):
                values[expert] = dequantize(Weight(data, scales=scales), values.dtype).T
            delattr(self, f"{name}_blocks")
            delattr(self, f"{name}_scales")
            self.register_parameter(name, nn.Parameter(values, requires_grad=packed.bias.requires_grad))
        self.is_packed = False


class GptOssMLP(Mixture):
    def __init__(self, config: GptOssConfig) -> None:
        super().__init__()
        routing = Routing(config.num_experts_per_tok)
        self.router = Router(config.hidden_size, config.num_local_experts, routing, bias=True)
        self.experts = GptOssExperts(config)

    def forward(self, x: Tensor, tokens: Tokens, fused: Fused = UNFUSED) -> Tensor:
        return self.mix(x, tokens, fused, self.router, self.experts)


class GptOssPreTrainedModel(FleetPreTrainedModel):
    config_class = GptOssConfig

    def unpack_experts(self) -> Self:
        """Expands MXFP4 experts, exactly, to the model's dtype: about four times their memory, and trainable."""
        stacks = [module for module in self.modules() if isinstance(module, GptOssExperts) and module.is_packed]
        for stack in stacks:
            is_placed = hasattr(stack, "_hf_hook")
            if any(type(p) is not nn.Parameter or (p.is_meta and is_placed) for p in stack.parameters()):
                raise ValueError(
                    "Offloaded or sharded experts cannot be unpacked. Unpack the whole model, save it, and place that."
                )
        for stack in stacks:
            stack.unpack()
        self.config.packed_weights = None
        return self

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Also takes Transformers' `quantization_config=Mxfp4Config(dequantize=True)` as a request to unpack."""
        request: Any = kwargs.get("quantization_config")
        options = request.to_dict() | vars(request) if hasattr(request, "to_dict") else request or {}
        is_mxfp4 = options.get("quant_method") == "mxfp4"
        if is_mxfp4:
            del kwargs["quantization_config"]
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if is_mxfp4 and options.get("dequantize"):
            model.unpack_experts()
        elif is_mxfp4 and model.config.packed_weights is None:
            raise ValueError("This checkpoint's experts are not in MXFP4, and quantising to it is not implemented.")
        return loaded


class GptOssModel(GptOssPreTrainedModel, Decoder):
    def __init__(self, config: GptOssConfig) -> None:
        super().__init__(config)

        def norm() -> RMSNorm:
            return RMSNorm(config.hidden_size, config.rms_norm_eps, cast_first=False)

        indices = range(config.num_hidden_layers)
        blocks = (Block(GptOssAttention(config, index), GptOssMLP(config), (norm(), norm())) for index in indices)
        self.assemble(config, blocks, norm())


class GptOssForCausalLM(GptOssPreTrainedModel, CausalLM):
    base_class = GptOssModel


class GptOssForSequenceClassification(GptOssPreTrainedModel, SequenceClassifier):
    base_class = GptOssModel
