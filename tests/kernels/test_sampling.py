"""The sampling kernels against Transformers' logits processors."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from fleetlm.hub_kernels.sampling.op import choose_tokens, commit_tokens
from fleetlm.hub_kernels.sampling.state import SamplingPlan
from fleetlm.modeling.generation.session import new_decode_state


def state_for(rows, vocabulary, device, penalty=1.0, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    state = new_decode_state(rows, vocabulary, device)
    state.numbers.copy_(torch.tensor([penalty, temperature, top_k, top_p, min_p]))
    state.integers.copy_(torch.tensor([1234, 2, 100, 7]))
    return state


def test_greedy_with_penalty_held_stop_and_drafts(check, randn, kernel_device):
    logits = randn(2, 3, 1500)
    state = state_for(2, 1500, kernel_device, penalty=3.0)
    best = logits.float().topk(3).indices
    state.is_seen[0, best[0, 0, 0]] = state.is_stop[best[1, :, 0]] = True
    state.tokens[0, 1] = best[0, 2, 0]
    chosen = check(choose_tokens, logits, SamplingPlan(penalize=True, hold_stop=True), state)
    assert (chosen != best[..., 0]).tolist() == [[True, False, True], [True, True, False]]


def test_unusable_scores_give_no_token(check, randn, kernel_device):
    logits = randn(3, 1, 50)
    logits[0, 0, 3], logits[1] = float("inf"), -float("inf")
    assert (check(choose_tokens, logits, SamplingPlan(), state_for(3, 50, kernel_device)) < 0).sum() == 2


def test_commit_accepts_matching_drafts_up_to_a_stop(kernel_device):
    state = state_for(5, 50, kernel_device)
    state.tokens[:, 1:3] = torch.tensor([11, 12])
    state.is_stop[12], state.is_finished[3], state.produced[4] = True, True, 99
    chosen = torch.tensor([[9, 12, 13], [11, 20, 13], [11, 12, 13], [11, 12, 13], [11, 12, 13]], device=kernel_device)
    commit_tokens(chosen, state)
    assert state.accepted.tolist() == [1, 2, 2, 0, 1]
    assert state.is_finished.tolist() == [False, False, True, True, True]
    assert state.tokens[:, 0].tolist() == [9, 20, 12, 7, 11]
    assert state.outbox[0, 1, :3].tolist() == [2, 11, 20]


@pytest.mark.parametrize(("top_k", "top_p"), [(40, 1.0), (0, 0.6), (900, 0.3), (5000, 0.0)])
def test_thresholds_keep_what_transformers_keeps(kernel_device, top_k, top_p):
    from fleetlm.hub_kernels.sampling import kernel

    scores = (torch.randn(1, 2100, generator=torch.Generator().manual_seed(1)) * 8).round() / 4  # many ties
    expected = TopKLogitsWarper(top_k)(None, scores) if top_k else scores
    expected = TopPLogitsWarper(top_p)(None, expected) if top_p < 1 else expected

    state, on_device = state_for(1, 2100, kernel_device, top_k=top_k, top_p=top_p), scores.to(kernel_device)
    bits = (scores + 0.0).view(torch.int32).long()
    keys = (torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) + 2**31) << 20 | torch.arange(2100)
    best = keys.max().expand(1, 3).contiguous().to(kernel_device)
    floor = kernel._threshold(on_device, best, state, None, by_mass=False) if top_k else None
    floor = kernel._threshold(on_device, best, state, floor, by_mass=True) if top_p < 1 else floor
    kept = scores[keys >= floor.cpu()]
    assert torch.equal(kept.sort().values, expected[expected.isfinite()].sort().values)


def test_draws_follow_the_filtered_distribution(kernel_device):
    on_gpu = kernel_device.type == "cuda"
    rows, top_k = (20000, 9) if on_gpu else (400, 0)
    logits = torch.linspace(-4, 2, 16)[torch.randperm(16, generator=torch.Generator().manual_seed(0))]
    scores = TopKLogitsWarper(top_k)(None, logits[None] / 0.7) if top_k else logits[None] / 0.7
    expected = MinPLogitsWarper(0.05)(None, scores)[0].softmax(-1) * rows
    state = state_for(rows, 16, kernel_device, temperature=0.7, top_k=top_k, min_p=0.05)
    plan = SamplingPlan(sample=True, top_k=on_gpu, min_p=True)
    counts = choose_tokens(logits.to(kernel_device).expand(rows, 1, 16), plan, state).flatten().bincount(minlength=16)
    counts, is_kept = counts.cpu(), expected > 0
    assert counts[~is_kept].sum() == 0
    assert ((counts - expected)[is_kept] ** 2 / expected[is_kept]).sum() < 20.5  # chi-squared, 5 degrees, p = 0.001
