"""The host's record of a generation: streams tokens and applies stopping criteria, column by column."""

import torch
from torch import Tensor

from .request import Request


class Transcript:
    def __init__(self, request: Request) -> None:
        self.request = request
        rows = len(request.prompt)
        self.received: list[list[int]] = [[] for _ in range(rows)]  # Rows advance unevenly when drafts are accepted.
        self.columns: list[list[int]] = []
        self.is_finished = [False] * rows
        self.scores: tuple[Tensor, ...] | None = None
        self._sequences = request.prompt

    @property
    def is_done(self) -> bool:
        return all(self.is_finished) or len(self.columns) >= self.request.budget

    def sequences(self) -> Tensor:
        """The prompt and all columns so far, on the prompt's device."""
        prompt = self.request.prompt
        if missing := self.columns[self._sequences.shape[1] - prompt.shape[1] :]:
            self._sequences = torch.cat([self._sequences, torch.tensor(missing, device=prompt.device).T], dim=1)
        return self._sequences

    def add(self, tokens_by_row: list[list[int]]) -> None:
        for received, tokens in zip(self.received, tokens_by_row, strict=True):
            received += tokens
        while not self.is_done and (column := self._next_column()) is not None:
            self._append(column)

    def _next_column(self) -> list[int] | None:
        index, column = len(self.columns), []
        for received, is_finished in zip(self.received, self.is_finished, strict=True):
            if is_finished and self.request.pads_finished_rows:
                column.append(self.request.padding_id)
            elif index >= len(received):
                return None
            elif received[index] < 0:
                raise FloatingPointError(
                    "No next token can be chosen: the scores are not finite. In float16, load the model in bfloat16 "
                    "or float32 instead; otherwise check the weights and the logits processors."
                )
            else:
                column.append(received[index])
        return column

    def _append(self, column: list[int]) -> None:
        request = self.request
        self.columns.append(column)
        if request.streamer is not None:
            request.streamer.put(torch.tensor(column, device="cpu"))
        stops = [token in request.stop_ids for token in column]
        if request.host_criteria:
            verdicts = request.host_criteria(self.sequences(), self.scores).tolist()
            stops = [stop or verdict for stop, verdict in zip(stops, verdicts, strict=True)]
        self.is_finished = [before or now for before, now in zip(self.is_finished, stops, strict=True)]
