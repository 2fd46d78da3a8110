import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from .state import OUTBOX_SLOTS, DecodeState, SamplingPlan


def draw(scores: Tensor, sample: bool) -> Tensor:
    """One token for each row of `scores`, drawn as Transformers draws it, or -1 where no score is usable."""
    is_usable = scores.amax(-1).isfinite()
    if not sample:
        return torch.where(is_usable, scores.argmax(-1), -1)
    probabilities = torch.where(is_usable[:, None], scores, 0).softmax(-1)
    return torch.where(is_usable, torch.multinomial(probabilities, 1)[:, 0], -1)


def choose_tokens_reference(logits: Tensor, plan: SamplingPlan, state: DecodeState) -> Tensor:
    rows, width, _ = logits.shape
    scores = logits.float()
    penalty, temperature, top_k, top_p, min_p = state.numbers.tolist()
    if plan.penalize:
        is_seen = state.is_seen[:, None].repeat(1, width, 1)
        for draft in range(1, width):
            is_seen[torch.arange(rows), draft:, state.tokens[:, draft]] = True
        scores = torch.where(is_seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores)
    if plan.hold_stop:
        is_early = state.produced[:, None] + torch.arange(width, device=logits.device) < state.integers[1]
        scores = scores.masked_fill(is_early[..., None] & state.is_stop, -torch.inf)
    scores = scores.flatten(0, 1)
    if plan.sample:
        scores = scores / temperature
        scores = TopKLogitsWarper(int(top_k))(None, scores) if plan.top_k else scores
        scores = TopPLogitsWarper(top_p)(None, scores) if plan.top_p else scores
        scores = MinPLogitsWarper(min_p)(None, scores) if plan.min_p else scores
    return draw(scores, plan.sample).view(rows, width)


def commit_tokens_reference(chosen: Tensor, state: DecodeState) -> None:
    _, _, most, padding_id = state.integers.tolist()
    for row, (choices, drafts) in enumerate(zip(chosen.tolist(), state.tokens[:, 1:].tolist(), strict=True)):
        produced, is_finished = int(state.produced[row]), bool(state.is_finished[row])
        kept: list[int] = []
        for token, draft in zip([] if is_finished else choices, [*drafts, None], strict=False):
            kept.append(token)
            state.is_seen[row, token] = True
            is_finished = token < 0 or bool(state.is_stop[token]) or produced + len(kept) >= most
            if is_finished or token != draft:
                break
        state.outbox[int(state.rounds[row]) % OUTBOX_SLOTS, row, : 1 + len(kept)] = torch.tensor([len(kept), *kept])
        state.tokens[row, 0] = max(kept[-1], 0) if kept else padding_id
        state.accepted[row], state.is_finished[row] = len(kept), is_finished
    state.produced.add_(state.accepted)
    state.rounds.add_(1)
