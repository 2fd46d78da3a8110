from typing import NamedTuple

import numpy as np
from torch import Tensor


class KeyRanges(NamedTuple):
    """Query n sees the keys `first[n] <= m < end[n]`. Neither bound ever decreases from one query to the next.

    This one form covers causality, windows, padding, packing and cached keys, in linear memory.
    """

    first: Tensor  # int32 [N]
    end: Tensor  # int32 [N]
    on_host: np.ndarray  # both again, [2, N]
    causal_length: int | None = None  # Set if these are plain causal sequences of one length.
