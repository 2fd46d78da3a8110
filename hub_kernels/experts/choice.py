"""How a kernel learns a token's experts: it reads them, or it chooses them itself from the router's logits."""

from typing import NamedTuple

from torch import Tensor

from ..launch import tl, triton
from ..operands import Routing
from ..routing.kernel import Rule, choose


class Choice(NamedTuple):
    tensors: tuple[Tensor, Tensor | None]  # (logits, choice bias), or (ids, weights) under a rule without experts
    rule: Rule

    @classmethod
    def given(cls, ids: Tensor, weights: Tensor) -> "Choice":
        return cls((ids.contiguous(), weights.float().contiguous()), Rule(0, ids.shape[1]))

    @classmethod
    def pending(cls, logits: Tensor, routing: Routing, choice_bias: Tensor | None) -> "Choice":
        """For a single token only: sorting pairs by expert needs their ids."""
        return cls((logits.contiguous(), choice_bias), Rule(logits.shape[1], *routing))

    @property
    def tokens(self) -> int:
        return len(self.tensors[0])

    @property
    def pairs(self) -> int:
        return self.tokens * self.rule.top_k


@triton.jit
def find_choice(choice: tl.tuple, token: int, RULE: tl.constexpr) -> tl.tuple:
    """What `expert_and_weight` takes."""
    if RULE.experts:
        return choose(choice[0], choice[1], RULE)
    else:
        return choice[0] + token * RULE.top_k, choice[1] + token * RULE.top_k


@triton.jit
def expert_and_weight(found: tl.tuple, slot: int, RULE: tl.constexpr) -> tl.tuple:
    if RULE.experts:
        is_slot = tl.arange(0, found[0].shape[0]) == slot
        return tl.sum(tl.where(is_slot, found[0], 0)), tl.sum(tl.where(is_slot, found[1], 0.0))
    else:
        return tl.load(found[0] + slot), tl.load(found[1] + slot)
