import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the GPU's queue. CUDA has read unpinned memory when it returns; others may not."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")
