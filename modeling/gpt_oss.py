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
from .layers.plain import check_unpackable
from .layers.pretrained import FleetPreTrainedModel
from .layers.tokens import Tokens
from .transformers_fp8_hooks import quantization_request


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
        self.is_packed = config.packing.has_mxfp4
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
        data, _, scales, block = self.stored_weight(name)
        if scales is None or block is None:
            return Weight(data.mT, bias)
        return Weight(data.mT, bias, scales.mT, (block[1], block[0]))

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

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """The same packed or not: a byte of MXFP4 is two parameters, and its scales are none."""
        count = super().num_parameters(only_trainable, exclude_embeddings)
        for name, weight in self.named_parameters():
            if name.endswith("_proj_blocks") and not only_trainable:
                count += weight.numel() - weight.numel() // (MXFP4_BLOCK // 2)  # Each block has one scale.
        return count

    def unpack_experts(self) -> Self:
        """Expands MXFP4 experts, exactly, to the model's dtype: about four times their memory, and trainable."""
        stacks = [module for module in self.modules() if isinstance(module, GptOssExperts) and module.is_packed]
        check_unpackable(stacks)
        for stack in stacks:
            stack.unpack()
        others = {key: value for key, value in (self.config.packed_weights or {}).items() if key != "expert_dtype"}
        if stacks and self.config.packing.fp8_block:
            others["modules_to_not_convert"] = [*(others.get("modules_to_not_convert") or ()), "experts"]
        self.config.packed_weights = others if self.config.packing.fp8_block else None
        return self

    def dequantize(self, dtype: torch.dtype | None = None) -> Self:
        """Expands the MXFP4 experts too."""
        return super().dequantize(dtype).unpack_experts()

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Also takes Transformers' `quantization_config=Mxfp4Config(dequantize=True)` as a request to unpack."""
        request = quantization_request(kwargs, "mxfp4")
        loaded = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if request.get("dequantize"):
            model.unpack_experts()
        elif request and not model.config.packing.has_mxfp4:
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
