"""The residual block."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ...hub_kernels.projection.reference import add_scaled
from .linear import Branch, Fused
from .norm import RMSNorm, defer_norm
from .plain import is_intercepted
from .tokens import Tokens


def run_branch(
    x: Tensor, norm: RMSNorm, branch: nn.Module, tokens: Tokens, residual: Tensor | None, scale: float, **extra: Any
) -> Tensor:
    """residual + scale * branch(norm(x)). A hook on the branch sees that input, and the branch's own output."""
    if is_intercepted(branch) or not isinstance(branch, Branch):
        return add_scaled(residual, branch(norm(x), tokens, **extra), scale)
    x, operand = defer_norm(x, norm)
    return branch(x, tokens, fused=Fused(operand, residual, scale), **extra)


class Block(GradientCheckpointingLayer):
    """A token mixer and a feed-forward branch, each behind a norm."""

    def __init__(self, mixer: Any, mlp: nn.Module, norms: tuple[RMSNorm, RMSNorm], scale: float = 1.0) -> None:
        super().__init__()
        self.mixer_name = mixer.published_name
        self.add_module(self.mixer_name, mixer)
        self.mlp = mlp
        self.input_layernorm, self.post_attention_layernorm = norms
        self.scale = scale

    @property
    def mixer(self) -> Any:
        return self._modules[self.mixer_name]

    def add_mixer(self, x: Tensor, tokens: Tokens) -> Tensor:
        return run_branch(x, self.input_layernorm, self.mixer, tokens, x, self.scale)

    def add_mlp(self, x: Tensor, tokens: Tokens, **extra: Any) -> Tensor:
        return run_branch(x, self.post_attention_layernorm, self.mlp, tokens, x, self.scale, **extra)

    def branches(self, x: Tensor, tokens: Tokens, kept: Tensor | None = None, **extra: Any) -> Tensor:
        """Given the places of the `kept` tokens, the result is theirs alone, as [kept, 1, D]."""
        x = self.add_mixer(x, tokens)
        return self.add_mlp(x if kept is None else x.flatten(0, 1)[kept.to(x.device), None], tokens, **extra)

    def forward(self, x: Tensor, tokens: Tokens, **extra: Any) -> Tensor | tuple[Tensor, Tensor]:
        x = self.branches(x, tokens, **extra)
        # Router logits leave as an output: that is the only way out of a re-entrant checkpoint for their gradient.
        return (x, tokens.router_logits.pop()) if tokens.router_logits else x
