"""Sources of draft tokens. Everything that they do in a round stays on the device."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from ...hub_kernels.sampling.state import DecodeState
from ..layers.ledger import MAX_STEP_TOKENS


class PromptLookup:
    """Drafts what followed the longest, latest earlier occurrence of the text's last tokens."""

    needs_hidden_states = False
    draft_cost = 0.06  # of a plain step, per draft, in a dense model

    def __init__(self, longest_match: int) -> None:
        self.longest_match = longest_match
        self.text = self.lengths = torch.empty(0)

    def caches(self) -> list[Cache]:
        return []

    def buffers(self) -> list[Tensor]:
        return [self.text, self.lengths]

    def start(self, model: Any, prefill: Any, first: Tensor) -> None:
        text = torch.cat([prefill.prompt.to(first.device), first.clamp(min=0)], dim=1)
        # A ring: a very long generation forgets its oldest text, which only costs drafts.
        slots = 1 << (text.shape[1] + min(prefill.budget, 4096) + MAX_STEP_TOKENS).bit_length()
        if self.text.shape[-1] < slots:
            self.text, self.lengths = first.new_zeros(len(text), slots), first.new_zeros(len(text), 1)
        self.text.zero_()[:, : text.shape[1]] = text
        self.lengths.fill_(text.shape[1])

    def propose(self, model: Any, state: DecodeState, drafts: int) -> None:
        slots, device = self.text.shape[1], self.text.device
        backwards = self.text.gather(1, (self.lengths - 1 - torch.arange(slots, device=device)) % slots)
        windows = backwards[:, 1:].unfold(1, min(self.longest_match, slots - 1), 1)  # by distance - 1
        matched = (windows == backwards[:, None, : windows.shape[-1]]).cumprod(-1).sum(-1)
        distance = matched.argmax(-1, keepdim=True) + 1
        # Drafts that run past the end of the text go round the same stretch again.
        following = distance - 1 - torch.arange(drafts, device=device) % distance
        state.tokens[:, 1 : 1 + drafts] = backwards.gather(1, following)

    def observe(self, model: Any, state: DecodeState, chosen: Tensor, hidden: Tensor | None) -> None:
        slots = (self.lengths + torch.arange(chosen.shape[1], device=chosen.device)) % self.text.shape[1]
        self.text.scatter_(1, slots, chosen.clamp(min=0))
        self.lengths += state.accepted[:, None]


class DraftHead:
    """Chains the model's own draft head, which has a cache of its own."""

    needs_hidden_states = True
    draft_cost = 0.3  # Each draft reads the output head again.

    def __init__(self, cache: Cache) -> None:
        self.cache, self.ledger = cache, cache.layers[0].ledger
        self.latest = torch.empty(0)  # [B, 1, D]: the head's output at the last accepted token

    def caches(self) -> list[Cache]:
        return [self.cache]

    def buffers(self) -> list[Tensor]:
        return [self.latest]

    def start(self, model: Any, prefill: Any, first: Tensor) -> None:
        embeddings, hidden = prefill.hidden_states[0], prefill.hidden_states[-1]
        following = torch.cat([embeddings[:, 1:], model.text_stack.embed(first.clamp(min=0)).to(embeddings)], dim=1)
        mask, positions = (
            None if x is None else x[..., -hidden.shape[1] :] for x in (prefill.attention_mask, prefill.position_ids)
        )
        self.ledger.clear()
        self.ledger.keep_spare(MAX_STEP_TOKENS)
        self.ledger.reserve(prefill.capacity)
        latest = model.draft(hidden, following, mask, positions, self.cache)[:, -1:]
        self.latest = self.latest.copy_(latest) if self.latest.shape == latest.shape else latest.clone()
        self.ledger.is_managed = True

    def propose(self, model: Any, state: DecodeState, drafts: int) -> None:
        out = self.latest
        for index in range(1, drafts + 1):
            token = model.head(out).argmax(-1)
            state.tokens[:, index : index + 1] = token
            if index < drafts:
                out = model.draft(out, model.text_stack.embed(token, is_trusted=True), cache=self.cache)
        if drafts > 1:
            self.ledger.counters -= drafts - 1  # The chained rows are redone from true hidden states.

    def observe(self, model: Any, state: DecodeState, chosen: Tensor, hidden: Tensor | None) -> None:
        out = model.draft(hidden, model.text_stack.embed(chosen.clamp(min=0), is_trusted=True), cache=self.cache)
        self.ledger.counters -= chosen.shape[1] - state.accepted
        last = (state.accepted.long() - 1).clamp(min=0).to(out.device)
        self.latest.copy_(out.gather(1, last[:, None, None].expand(-1, 1, out.shape[-1])))


class DraftWidth:
    """Picks the number of drafts that yields most tokens per unit of work, at the recent acceptance rate.

    It uses counts, not clocks, so that a generation takes the same steps every time.
    """

    MEMORY = 0.85
    LONGEST_PAUSE = 32  # plain rounds between two tries, when drafts keep failing

    def __init__(self, most: int, cost: float) -> None:
        self.choices = sorted({0, most} | {drafts for drafts in (1, 2, 4) if drafts < most})
        self.cost = cost
        self.hits, self.tries = 1.6, 2.0
        self.pause, self.waited = 2, 0

    def next(self) -> int:
        rate = self.hits / self.tries
        best = max(self.choices, key=lambda drafts: sum(rate**n for n in range(drafts + 1)) / (1 + self.cost * drafts))
        if best or len(self.choices) == 1:
            self.pause, self.waited = 2, 0
            return best
        self.waited += 1
        if self.waited <= self.pause:
            return 0
        self.pause, self.waited = min(2 * self.pause, self.LONGEST_PAUSE), 0
        return 1

    def record(self, drafts: int, accepted: list[int]) -> None:
        """`accepted` counts each row's tokens in a round, the model's own included."""
        if drafts and (running := [count for count in accepted if count]):
            self.hits = self.MEMORY * self.hits + sum(count - 1 for count in running) / len(running)
            self.tries = self.MEMORY * self.tries + sum(min(count, drafts) for count in running) / len(running)
