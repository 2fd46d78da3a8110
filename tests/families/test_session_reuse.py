"""On CUDA, requests share buffers and graphs, and the host reads tokens a round late. This does both on a CPU."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache, GenerationMixin

from fleetlm.modeling.generation import loop, session
from fleetlm.modeling.layers import ledger
from tests.cases import random_ids
from tests.tiny import WITH_DRAFT_HEAD, tiny_model


class CheckingRecorder:
    """Its graphs redo their work, and fail if a buffer that a real graph would point to has been replaced."""

    device = torch.device("cpu")
    memory_budget = 1 << 30
    replays = 0

    def capture(self, work):
        owner = self.running
        held = owner.buffers()

        def replay():
            work()
            assert all(now is then for now, then in zip(owner.buffers(), held, strict=True))
            self.replays += 1

        return SimpleNamespace(replay=replay)


@pytest.fixture
def recorder(monkeypatch):
    recorder, run = CheckingRecorder(), session.Session.run

    def noting_run(self, *arguments):
        recorder.running = self
        run(self, *arguments)

    monkeypatch.setattr(session.Session, "run", noting_run)
    monkeypatch.setattr(session.SessionPool, "recorder_for", lambda pool, _: pool.recorders.setdefault(0, recorder))
    monkeypatch.setattr(session, "waits_for_host", lambda choices: None)
    # Caches then grow in the middle of short generations.
    monkeypatch.setattr(loop, "RESERVED_AHEAD", 4)
    monkeypatch.setattr(ledger, "CAPACITY_UNIT", 8)
    return recorder


@pytest.mark.parametrize("name", ["gpt-oss", "mobius"])
def test_random_conversations_equal_the_stock_loop(name, recorder):
    model, choose = tiny_model(name), random.Random(0).choice
    drafting = [{}, {"prompt_lookup_num_tokens": 3}, *([{"use_mtp": True}] if name in WITH_DRAFT_HEAD else [])]
    stopping = [{}, {"eos_token_id": list(range(20, 35))}, {"stopping_criteria": [lambda ids, _: ids[:, -1] % 9 == 0]}]
    for seed in range(8):
        ids, cache = random_ids(choose([1, 1, 2]), choose([1, 5, 20]), seed), choose([None, DynamicCache()])
        mask = torch.ones_like(ids)
        mask[-1, : ids.shape[1] // 2] = 0
        for _ in range(2):
            # A penalty below 1 makes the model repeat itself, so that drafts are accepted.
            options = {"attention_mask": mask, "max_new_tokens": choose([1, 14]), "repetition_penalty": 0.05}
            options |= choose(stopping)
            actual = model.generate(ids, cache=cache, **options, **choose(drafting))
            assert torch.equal(actual, model.generate(ids, custom_generate=GenerationMixin._sample, **options))
            ids = torch.cat([actual, random_ids(len(ids), choose([0, 3, 12]), seed)], dim=1)
            mask = F.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
    assert recorder.replays > 20


def test_idle_buffers_give_way_when_a_prompt_runs_out_of_memory(recorder, monkeypatch):
    model, ids = tiny_model("mobius"), random_ids(3, 9)
    expected = model.generate(ids, max_new_tokens=5, custom_generate=GenerationMixin._sample)
    model.generate(ids[:1], max_new_tokens=5)
    last = model.text_stack.layers[-1]

    def needing_all_memory(*arguments, branches=last.branches, **options):
        if model.sessions.entries or len(arguments[0]) > 3:
            raise torch.OutOfMemoryError
        return branches(*arguments, **options)

    monkeypatch.setattr(last, "branches", needing_all_memory)
    assert torch.equal(model.generate(ids, max_new_tokens=5), expected)
    with pytest.raises(torch.OutOfMemoryError):
        model.generate(ids.repeat(2, 1), max_new_tokens=5)


def test_a_capture_that_lacked_memory_is_tried_once_in_each_call(recorder, monkeypatch):
    model, ids, attempts = tiny_model("mobius"), random_ids(1, 9), []
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "capture", attempts.append)
        expected = model.generate(ids, max_new_tokens=5)
    assert (len(attempts), recorder.replays) == (1, 0)
    assert torch.equal(model.generate(ids, max_new_tokens=5), expected)
    assert recorder.replays > 0
