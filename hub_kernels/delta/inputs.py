from typing import NamedTuple

from torch import Tensor


class DeltaInputs(NamedTuple):
    """The projections of N real tokens. Rows may be strided; channels are contiguous."""

    qkv: Tensor  # [N, channels], before the convolution
    z: Tensor  # [N, value heads * value size]: the output gate
    a: Tensor  # [N, value heads]: sets the decay
    b: Tensor  # [N, value heads]: sets the update's strength
