from torch import Tensor, nn

from ...configuration.base import DecoderConfig
from ...hub_kernels.activation.op import activate
from ...hub_kernels.operands import Activation
from ...hub_kernels.projection.op import project_gated
from .linear import UNFUSED, Branch, Fused, apply_linears, apply_output, weights_of
from .tokens import Tokens


def activation_of(config: DecoderConfig) -> Activation:
    return Activation(config.hidden_act, float(getattr(config, "hidden_act_param", 0.0)))


class GatedMLP(Branch):
    """down(act(gate x) * up x)."""

    def __init__(self, config: DecoderConfig, inner_size: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, inner_size, bias=bias)
        self.up_proj = nn.Linear(config.hidden_size, inner_size, bias=bias)
        self.down_proj = nn.Linear(inner_size, config.hidden_size, bias=bias)
        self.activation = activation_of(config)

    def forward(self, x: Tensor, tokens: Tokens | None = None, fused: Fused = UNFUSED) -> Tensor:
        if weights := weights_of([self.gate_proj, self.up_proj], x):
            inner = project_gated(x, weights[0], weights[1], self.activation, fused.norm)
        else:
            gate, up = apply_linears(x, [self.gate_proj, self.up_proj], fused.norm)
            inner = activate(gate, up, self.activation)
        return apply_output(inner, self.down_proj, fused)
