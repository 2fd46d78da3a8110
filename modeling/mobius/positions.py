"""(time, height, width) positions for prompts with images and videos."""

import numpy as np
import torch
from torch import Tensor


def multimodal_positions(input_ids: Tensor, real: Tensor | None, grids: dict[int, Tensor | None], merge: int) -> Tensor:
    """[3, B, T], counted from 0. `grids` maps a placeholder's id to the (frames, height, width) of its inputs.

    Text advances all three axes by one. A frame starting at p takes (p, p + row, p + column) and advances
    them by its longer side.
    """
    frames = {
        token_id: iter([(h // merge, w // merge) for count, h, w in grid.tolist() for _ in range(count)])
        for token_id, grid in grids.items()
        if grid is not None
    }
    ids = input_ids.cpu().numpy()
    positions = np.zeros((3, *ids.shape), dtype=np.int64)
    for row in range(len(ids)):
        columns = np.arange(ids.shape[1]) if real is None else np.flatnonzero(real[row].cpu().numpy())
        placeholders = np.flatnonzero(np.isin(ids[row, columns], list(frames)))
        done = position = 0
        while done < len(columns):
            upcoming = placeholders[np.searchsorted(placeholders, done) :]
            text = (upcoming[0] if len(upcoming) else len(columns)) - done
            if text:
                span, advance = np.broadcast_to(np.arange(text), (3, text)), text
            else:
                height, width = next(frames[ids[row, columns[done]]], (0, 0))
                if not 0 < height * width <= len(columns) - done:
                    raise ValueError("The prompt's image or video tokens do not match the grids that came with it.")
                span, advance = np.indices((1, height, width)).reshape(3, -1), max(height, width)
            positions[:, row, columns[done : done + span.shape[1]]] = position + span
            done, position = done + span.shape[1], position + advance
    return torch.from_numpy(positions).to(input_ids.device)
