"""openPangu-Ultra-MoE: latent attention on the shared expert stack."""

import torch
from torch import Tensor, nn

from ...configuration.openpangu import PanguUltraMoEConfig
from ...hub_kernels.attention_step.op import attention_step
from ...hub_kernels.rotary.op import rotate
from ..layers.attention import Attention, split_heads
from ..layers.classifier import SequenceClassifier
from ..layers.linear import UNFUSED, Fused, apply_linears, apply_output, matrix_of
from ..layers.norm import defer_norm
from ..layers.rotary import Rotary
from ..layers.tokens import Tokens
from .experts_stack import PanguExpertsForCausalLM, PanguExpertsModel, PanguExpertsPreTrainedModel, pangu_norm


class LatentAttention(Attention):
    """Every head's key and value come from one latent c, and all heads share the key's rotated part r:

    [key_h | value_h] = kv_b_h Norm(c),  score = q_h . [key_h | r].  The cache holds only [Norm(c) | r].
    """

    def __init__(self, config: PanguUltraMoEConfig, index: int, window: int | None) -> None:
        super().__init__(config, index)  # Latent attention takes no window.
        width, heads, query_rank = config.hidden_size, config.num_attention_heads, config.attention_q_lora_dim
        self.rank, self.rotated = config.attention_kv_lora_dim, config.attention_qk_rope_dim
        self.unrotated, self.value_size = config.attention_qk_dim, config.attention_v_dim
        self.has_query_rank = query_rank is not None
        if query_rank is None:
            self.q_proj = nn.Linear(width, heads * self.head_dim, bias=False)
        else:
            self.q_a_proj = nn.Linear(width, query_rank, bias=False)
            self.q_a_layernorm = pangu_norm(config, query_rank)
            self.q_b_proj = nn.Linear(query_rank, heads * self.head_dim, bias=False)
        self.kv_a_proj_with_mqa = nn.Linear(width, self.rank + self.rotated, bias=False)
        self.kv_a_layernorm = pangu_norm(config, self.rank)
        self.kv_b_proj = nn.Linear(self.rank, heads * (self.unrotated + self.value_size), bias=False)
        self.o_proj = nn.Linear(heads * self.value_size, width, bias=False)

    def forward(self, x: Tensor, tokens: Tokens, fused: Fused = UNFUSED) -> Tensor:
        first = self.q_a_proj if self.has_query_rank else self.q_proj
        q, latent = apply_linears(x, [first, self.kv_a_proj_with_mqa], fused.norm)
        if self.has_query_rank:
            q, norm = defer_norm(q, self.q_a_layernorm)
            (q,) = apply_linears(q, [self.q_b_proj], norm)
        latent, shared_key = split_heads(latent, latent.shape[-1]).split([self.rank, self.rotated], dim=-1)
        latent = torch.cat([self.kv_a_layernorm(latent), shared_key], dim=-1)  # [N, 1, rank + rotated]
        attend = self._absorbed if tokens.is_step else self._expanded
        out = attend(split_heads(q, self.head_dim), latent, tokens)
        return apply_output(out.reshape(*x.shape[:-1], -1), self.o_proj, fused)

    def _expanded(self, q: Tensor, latent: Tensor, tokens: Tokens) -> Tensor:
        rotation = tokens.rotation(q.device)
        latent, _ = self.with_cached(rotate(latent, rotation._replace(start=self.rank)), None, tokens)
        (expanded,) = apply_linears(latent[:, 0, : self.rank], [self.kv_b_proj])
        k, v = split_heads(expanded, self.unrotated + self.value_size).split([self.unrotated, self.value_size], -1)
        return self.attend_ranges(rotate(q, rotation), (k, latent[..., self.rank :]), v, tokens)

    def _absorbed(self, q: Tensor, latent: Tensor, tokens: Tokens) -> Tensor:
        """Applies kv_b to the query and the output instead, so that all heads read the same cached rows."""
        matrix = matrix_of(self.kv_b_proj, latent[:, 0, : self.rank]).unflatten(0, (q.shape[1], -1))
        to_key, to_value = matrix.split([self.unrotated, self.value_size], dim=1)  # [H, size, rank]
        absorbed = (q[..., : self.unrotated].transpose(0, 1) @ to_key).transpose(0, 1)
        step = self.step_inputs(torch.cat([absorbed, q[..., self.unrotated :]], -1), latent, None, tokens, self.rank)
        out = attention_step(step._replace(rotation=step.rotation._replace(start=self.rank)))
        return (out.transpose(0, 1) @ to_value.mT).transpose(0, 1)


class PanguUltraMoEModel(PanguExpertsModel):
    config_class = PanguUltraMoEConfig

    def __init__(self, config: PanguUltraMoEConfig) -> None:
        super().__init__(config)
        self.assemble_with(config, LatentAttention, Rotary(config, start=config.attention_qk_dim, interleaved=True))


class PanguUltraMoEForCausalLM(PanguExpertsForCausalLM):
    config_class = PanguUltraMoEConfig
    base_class = PanguUltraMoEModel


class PanguUltraMoEForSequenceClassification(PanguExpertsPreTrainedModel, SequenceClassifier):
    config_class = PanguUltraMoEConfig
    base_class = PanguUltraMoEModel
