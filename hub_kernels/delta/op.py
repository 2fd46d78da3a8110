import torch
import torch.nn.functional as F
from torch import Tensor

from ..backend import needs_gradient, use_triton
from ..operands import DeltaWeights
from .inputs import Chunks, DeltaInputs
from .reference import delta_scan_reference, delta_step_reference

MAX_HEAD_SIZE = 128  # A program keeps one head's state in registers.


def _obstacle(state: Tensor) -> str | None:
    return f"delta heads are larger than {MAX_HEAD_SIZE}" if max(state.shape[-2:]) > MAX_HEAD_SIZE else None


@torch.compiler.disable
def delta_scan(
    inputs: DeltaInputs,
    weights: DeltaWeights,
    counts: list[int],
    history: Tensor,
    state: Tensor,
    chunks: Chunks | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs S sequences of `counts` tokens each, laid end to end.

    They continue from `history` [S, taps - 1, channels], the convolution's last inputs, and from the float32
    `state` [S, value heads, key size, value size]. Returns the output, shaped like `inputs.z`, and the new state.

    A graph for inference passes `chunks` that it keeps up to date. Tokens may then be left over, and give zero.
    """
    if use_triton("delta_scan", *inputs, weights, history, state, declined=_obstacle(state), backward=True):
        from .backward import DifferentiableScan
        from .scan_kernel import delta_scan_triton

        if needs_gradient(inputs, weights, history, state):
            settings = weights.eps, weights.key_heads, counts
            return DifferentiableScan.apply(settings, *inputs, *weights[:4], history, state)
        return delta_scan_triton(inputs, weights, counts, history, state, chunks)
    if chunks is None:
        return delta_scan_reference(inputs, weights, counts, history, state)
    out, state = delta_scan_reference(DeltaInputs(*(x[: sum(counts)] for x in inputs)), weights, counts, history, state)
    return F.pad(out, (0, 0, 0, len(inputs.z) - len(out))), state


@torch.compiler.disable
def delta_step(inputs: DeltaInputs, weights: DeltaWeights, lengths: Tensor, history: Tensor, states: Tensor) -> Tensor:
    """Runs T new tokens in each of B rows, which hold `lengths` tokens so far, and updates two rings in place.

    `history` [B, slots, channels] has the convolution input of token n in slot n % slots, and needs
    `taps - 1 + T` slots. `states` [B, slots, value heads, key size, value size] has the state after n tokens
    in slot n % slots. Taking tokens back therefore only takes lowering `lengths`.
    """
    if use_triton("delta_step", inputs.qkv, declined=_obstacle(states)):
        from .step_kernel import delta_step_triton

        return delta_step_triton(inputs, weights, lengths, history, states)
    return delta_step_reference(inputs, weights, lengths, history, states)
