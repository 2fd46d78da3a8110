from torch import Tensor

from ..operands import DeltaWeights
from .inputs import DeltaInputs
from .reference import delta_scan_reference


def delta_scan_triton(
    inputs: DeltaInputs, weights: DeltaWeights, counts: list[int], history: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    return delta_scan_reference(inputs, weights, counts, history, state)
