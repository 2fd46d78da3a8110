"""Everything that Ultra and Pro share, which is all but their attention. With sandwich norms:

x += Norm(Attention(Norm(x)));  x += Norm(M(Norm(x)))
M(u) = s * sum over the top k of sigmoid(router)_e * Expert_e(u) + Shared(u), or a dense MLP
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...configuration.openpangu import PanguProMoEConfig, PanguUltraMoEConfig
from ...hub_kernels.operands import Routing
from ..layers.attention import Attention
from ..layers.block import Block, run_branch
from ..layers.decoder import Decoder
from ..layers.drafting import DraftingLM
from ..layers.experts import RoutedMLP
from ..layers.linear import UNFUSED, Fused, apply_linears
from ..layers.mlp import GatedMLP, activation_of
from ..layers.norm import RMSNorm
from ..layers.pretrained import FleetPreTrainedModel
from ..layers.rotary import Rotary
from ..layers.tokens import Tokens

Config = PanguUltraMoEConfig | PanguProMoEConfig


def pangu_norm(config: Config, size: int | None = None) -> RMSNorm:
    return RMSNorm(size or config.hidden_size, config.rms_norm_eps)


class PanguMoE(RoutedMLP):
    def __init__(self, config: Config) -> None:
        top_k, count = config.num_experts_per_tok, config.n_routed_experts
        routing = Routing(top_k, True, config.norm_topk_prob and top_k > 1, float(config.routed_scaling_factor))
        super().__init__(config.hidden_size, config.moe_intermediate_size, count, routing, activation_of(config))
        self.shared_experts = GatedMLP(config, config.shared_width) if config.shared_width else None
        bias = nn.Parameter(torch.empty(count, dtype=torch.float32), requires_grad=False)
        self.e_score_correction_bias = bias if config.router_enable_expert_bias else None

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`.to(dtype)` and its kin leave the bias in float32: rounded, it would choose other experts."""
        exact = None if self.e_score_correction_bias is None else self.e_score_correction_bias.data
        super()._apply(*args, **kwargs)
        if exact is not None and (bias := self.e_score_correction_bias) is not None and bias.dtype != exact.dtype:
            bias.data = exact.to(bias.device)
        return self

    def forward(self, x: Tensor, tokens: Tokens, fused: Fused = UNFUSED) -> Tensor:
        bias = self.e_score_correction_bias
        return self.mix(x, tokens, fused, self.gate, self.experts, self.shared_experts, choice_bias=bias)


class PanguBlock(Block):
    def __init__(self, config: Config, attention: Attention, is_dense: bool) -> None:
        mlp = GatedMLP(config, config.intermediate_size, config.mlp_bias) if is_dense else PanguMoE(config)
        super().__init__(attention, mlp, (pangu_norm(config), pangu_norm(config)))
        self.is_sandwich = config.sandwich_norm
        if self.is_sandwich:
            self.pre_mlp_layernorm, self.post_mlp_layernorm = pangu_norm(config), pangu_norm(config)

    def add_mixer(self, x: Tensor, tokens: Tokens) -> Tensor:
        if not self.is_sandwich:
            return super().add_mixer(x, tokens)
        return x + self.post_attention_layernorm(run_branch(x, self.input_layernorm, self.mixer, tokens, None, 1))

    def add_mlp(self, x: Tensor, tokens: Tokens, **extra: Any) -> Tensor:
        if not self.is_sandwich:
            return super().add_mlp(x, tokens)
        return x + self.post_mlp_layernorm(run_branch(x, self.pre_mlp_layernorm, self.mlp, tokens, None, 1))


class PanguDraftBlock(PanguBlock):
    """Norm(Block(eh_proj [Norm(next embedding); Norm(hidden)])).

    Its embedding and head are copies of the model's, kept only so that a save has every published tensor.
    """

    def __init__(self, config: Config, attention: Attention) -> None:
        super().__init__(config, attention, is_dense=False)
        self.enorm, self.hnorm = pangu_norm(config), pangu_norm(config)
        self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.embed_tokens = StoredCopy(config)
        self.shared_head = nn.ModuleDict({"norm": pangu_norm(config), "head": StoredCopy(config)})

    def branches(self, x: Tensor, tokens: Tokens, kept: Tensor | None = None, **extra: Any) -> Tensor:
        joined = torch.cat([self.enorm(extra["next_embeddings"]), self.hnorm(x)], dim=-1)
        return self.shared_head["norm"](super().branches(apply_linears(joined, [self.eh_proj])[0], tokens, kept))


class StoredCopy(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size), requires_grad=False)


class PanguExpertsPreTrainedModel(FleetPreTrainedModel):
    stored_expert_names = ("gate_proj", "up_proj", "down_proj")
    _no_split_modules = ["PanguBlock", "PanguDraftBlock"]
    _keep_in_fp32_modules_strict = ["e_score_correction_bias"]


class PanguExpertsModel(PanguExpertsPreTrainedModel, Decoder):
    def assemble_with(self, config: Config, attention_class: Any, rotary: Rotary) -> None:
        indices = range(config.num_hidden_layers)
        blocks = [PanguBlock(config, attention_class(config, i, config.window(i)), config.is_dense(i)) for i in indices]
        # A draft layer has a cache of its own, in which it is layer 0.
        for index in range(len(blocks), len(blocks) + config.num_mtp_layers):
            blocks.append(PanguDraftBlock(config, attention_class(config, 0, config.window(index))))
        self.assemble(config, blocks, pangu_norm(config), rotary)


class PanguExpertsForCausalLM(PanguExpertsPreTrainedModel, DraftingLM):
    @property
    def draft_block(self) -> Any:
        return self.model.layers[self.config.num_hidden_layers] if self.config.num_mtp_layers else None

    def run_draft_head(self, hidden: Tensor, next_embeddings: Tensor, tokens: Tokens) -> Tensor:
        return self.draft_block(hidden, tokens, next_embeddings=next_embeddings)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Embedding:
        embeddings = super().resize_token_embeddings(*args, **kwargs)
        for block in self.model.layers[self.config.num_hidden_layers :]:
            for copy, original in ((block.embed_tokens, embeddings), (block.shared_head["head"], self.lm_head)):
                if copy.weight.shape != original.weight.shape:
                    copy.weight = nn.Parameter(original.weight.detach().clone(), requires_grad=False)
        return embeddings
