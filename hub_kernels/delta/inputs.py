from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class DeltaInputs(NamedTuple):
    """The projections of N real tokens. Rows may be strided; channels are contiguous."""

    qkv: Tensor  # [N, channels], before the convolution
    z: Tensor  # [N, value heads * value size]: the output gate
    a: Tensor  # [N, value heads]: sets the decay
    b: Tensor  # [N, value heads]: sets the update's strength


class Chunks(NamedTuple):
    """How the scan's kernels cut up the sequences. A row of zeros in `places` is a chunk without tokens."""

    places: Tensor  # int32 [chunks, 4]: sequence, its first token, its length, and where in it the chunk begins
    bounds: Tensor  # int32 [sequences + 1]: each sequence's first chunk


def chunk_size(dtype: torch.dtype) -> int:
    return 32 if dtype == torch.float32 else 64  # Float32 tiles take twice the shared memory.


def chunk_tables(counts: Sequence[int], chunk: int) -> tuple[np.ndarray, np.ndarray]:
    """The fields of `Chunks`, on the host."""
    lengths = np.array(counts, dtype=np.int64)
    bounds = np.concatenate([[0], np.cumsum(-(-lengths // chunk))])
    owner = np.repeat(np.arange(len(lengths)), np.diff(bounds))
    begins = (np.arange(len(owner)) - bounds[owner]) * chunk
    places = np.stack([owner, (np.cumsum(lengths) - lengths)[owner], lengths[owner], begins], axis=1)
    return places.astype(np.int32), bounds.astype(np.int32)
