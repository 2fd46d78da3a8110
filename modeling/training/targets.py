"""From labels to the tokens that a loss scores."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.tokens import packed_starts

IGNORED = -100


class Targets(NamedTuple):
    """What each position should predict. It is worked out before the forward, so that no loss waits for the device."""

    table: Tensor  # [B, T] on the host, with IGNORED where nothing is scored
    places: Tensor  # [N], the scored positions in the flattened table
    ids: Tensor  # [N]

    @classmethod
    def from_table(cls, table: Tensor, device: torch.device) -> "Targets":
        places = (table != IGNORED).flatten().nonzero()[:, 0]
        return cls(table, places.to(device), table.flatten()[places].to(device))


def check_labels(labels: Tensor, count: int, ignored: int, subject: str) -> None:
    """On a GPU a bad label would otherwise abort a kernel, and with it the process's CUDA context."""
    if labels.is_floating_point():
        raise ValueError(f"`labels` must hold integers, not {labels.dtype}.")
    wrong = labels[(labels != ignored) & ((labels < 0) | (labels >= count))]
    if len(wrong):
        raise ValueError(
            f"`labels` holds {int(wrong[0])}, but {subject} has the ids 0 to {count - 1}. "
            f"Mark what should not be scored with {ignored}."
        )


def one_earlier(table: Tensor, fill: int | bool = IGNORED) -> Tensor:
    return F.pad(table[:, 1:], (0, 1), value=fill)


class Layout(NamedTuple):
    """Host tables, bool [B, T]: the real tokens, and those whose successor belongs to another packed sample."""

    real: Tensor
    ends: Tensor

    @classmethod
    def of(cls, shape: tuple[int, int], mask: Tensor | None, position_ids: Tensor | None, hints: Any) -> "Layout":
        real = np.ones(shape, dtype=bool)
        # A mask of another shape is refused by the text stack.
        if isinstance(mask, Tensor) and mask[..., -shape[1] :].shape == shape:
            real = (mask[:, -shape[1] :] != 0).cpu().numpy()
        starts = packed_starts(shape, real, position_ids, hints)
        ends = np.zeros(shape, dtype=bool)
        if starts is not None:
            ends[:, :-1] = starts[:, 1:]
        return cls(torch.from_numpy(real), torch.from_numpy(ends))


def next_token_table(labels: Tensor | None, layout: Layout, vocabulary: int, options: dict[str, Any]) -> Tensor:
    """Position t predicts label t + 1, unless that starts another sample. `shift_labels` come already moved."""
    shifted, ignored = options.get("shift_labels"), options.get("ignore_index", IGNORED)
    table = torch.as_tensor(labels if shifted is None else shifted).cpu()
    if table.shape != layout.real.shape:
        raise ValueError(f"`labels` has the shape {tuple(table.shape)}, but the input has {tuple(layout.real.shape)}.")
    check_labels(table, vocabulary, ignored, "the vocabulary")
    table = table.long().masked_fill(table == ignored, IGNORED)
    return (one_earlier(table) if shifted is None else table).masked_fill(layout.ends, IGNORED)


def draft_table(next_tokens: Tensor, layout: Layout) -> Tensor:
    """Position t of a draft head predicts label t + 2, if token t + 1 continues token t."""
    continues = layout.real & one_earlier(layout.real, False) & ~layout.ends
    return one_earlier(next_tokens).masked_fill(~continues, IGNORED)


def loss_divisor(count: int, num_items_in_batch: Tensor | int | None, device: torch.device) -> Tensor | float:
    """The labels of the whole update if a trainer counted them, else this batch's `count`. Never zero."""
    if isinstance(num_items_in_batch, Tensor):
        return torch.where(num_items_in_batch > 0, num_items_in_batch, 1).to(device)
    return (count if num_items_in_batch is None else num_items_in_batch) or 1
