from torch import Tensor

from ..backend import use_triton
from .reference import choose_tokens_reference, commit_tokens_reference
from .state import DecodeState, SamplingPlan

MAX_VOCABULARY = 1 << 20  # The kernel sorts by score and index, packed into one integer.


def choose_tokens(logits: Tensor, plan: SamplingPlan, state: DecodeState) -> Tensor:
    """The token [B, T] that follows each of `state.tokens[:, :T]`, given their `logits` [B, T, V].

    It is -1 where the scores overflowed or no token is allowed.
    """
    declined = f"the vocabulary is larger than {MAX_VOCABULARY}" if logits.shape[-1] > MAX_VOCABULARY else None
    if use_triton("sampling", logits, declined=declined):
        from .kernel import choose_tokens_triton

        return choose_tokens_triton(logits, plan, state)
    return choose_tokens_reference(logits, plan, state)


def commit_tokens(chosen: Tensor, state: DecodeState) -> None:
    """Accepts `chosen` [B, T] up to the first that differs from its draft or ends the row, and updates `state`.

    Drafts only decide how many tokens a round yields, never which: each is the model's own choice.
    """
    if use_triton("sampling", chosen):
        from .kernel import commit_tokens_triton

        commit_tokens_triton(chosen, state)
    else:
        commit_tokens_reference(chosen, state)
