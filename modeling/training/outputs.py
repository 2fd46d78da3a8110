"""The output of a training step, whose logits are computed only if someone reads them."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from ...hub_kernels.dtypes import product_dtype, without_autocast


@dataclass(frozen=True)
class PendingLogits:
    """scale * hidden @ weight.T. Accelerate casts and moves every output, so `float` and `to` only take note."""

    hidden: Tensor
    weight: Tensor
    scale: float
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, hidden: Tensor, weight: Tensor, scale: float) -> "PendingLogits":
        dtype = product_dtype(hidden)
        # A head that trains is copied, since the logits may be read after the optimiser has changed it.
        return cls(hidden, weight.to(dtype, copy=weight.requires_grad), scale, dtype, hidden.device)

    def float(self) -> "PendingLogits":
        return replace(self, dtype=torch.float32)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PendingLogits":
        return replace(self, device=torch.device(device))

    def compute(self) -> Tensor:
        with torch.enable_grad(), without_autocast(self.hidden):
            logits = F.linear(self.hidden.to(self.weight.dtype), self.weight)
            return (logits if self.scale == 1 else logits * self.scale).to(self.device, self.dtype)


@dataclass
class TrainingOutput(MoeCausalLMOutputWithPast):
    """Reading `logits` by attribute, key or index computes them, with their gradient.

    `items` and `values`, through which trainers and wrappers pass every output, leave them pending.
    """

    draft_loss: Tensor | None = None

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "logits" and isinstance(value, PendingLogits):
            self.logits = value = value.compute()
        return value

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int):  # `outputs[0]` is the loss, and should not cost the logits.
            key = list(self.keys())[key]
        return self.logits if key == "logits" else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.logits if key == "logits" else super().get(key, default)
