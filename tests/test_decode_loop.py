"""Our decode loop against Transformers' own. With a GPU, these tests run through the kernels and graphs."""

import threading

import pytest
import torch
from transformers import DynamicCache, GenerationMixin, LogitsProcessor, StoppingCriteria

from tests.cases import ARCHITECTURES, assert_close, load_model, random_ids

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DRAFTING = ["mobius-mtp", "openpangu-ultra", "openpangu-pro"]


def padded_prompt(rows=3, columns=14, seed=0):
    ids = random_ids(rows, columns, seed, DEVICE)
    mask = torch.ones_like(ids)
    mask[1:2, :5] = 0
    return {"input_ids": ids, "attention_mask": mask, "pad_token_id": 3}


def stock_generate(model, **options):
    return model.generate(custom_generate=GenerationMixin._sample, **options)


class Collector:
    def __init__(self):
        self.pieces, self.has_ended = [], False

    def put(self, value):
        self.pieces.append(value.view(len(value), -1))

    def end(self):
        self.has_ended = True


class OnlyEven(LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.masked_fill(
            (torch.arange(scores.shape[1], device=scores.device) + input_ids[:, -1:]) % 2 == 1, -1e9
        )


class StopOnMultipleOfFive(StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 5 == 0


STOPS = list(range(20, 50))
OPTIONS = {
    "plain": {},
    "stop tokens": {"eos_token_id": STOPS},
    "fewest tokens": {"eos_token_id": list(range(20, 200)), "min_new_tokens": 6},
    "penalty": {"repetition_penalty": 1.6},
    "own processor": {"logits_processor": [OnlyEven()], "eos_token_id": STOPS},
    "own criterion": {"stopping_criteria": [StopOnMultipleOfFive()], "eos_token_id": 1},
    "own criterion without padding": {"stopping_criteria": [StopOnMultipleOfFive()]},
    "banned n-grams": {"no_repeat_ngram_size": 2},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("case", ["minicpm-dense", "mobius-mtp"])
def test_equals_the_stock_loop_and_streams_the_same(case, option):
    model, streamer = load_model(case, DEVICE), Collector()
    options = {**padded_prompt(), "max_new_tokens": 20, **OPTIONS[option]}
    expected = stock_generate(model, **options)
    assert torch.equal(model.generate(**options, streamer=streamer), expected)
    assert torch.equal(torch.cat(streamer.pieces, dim=1), expected.cpu()) and streamer.has_ended


def test_scores_and_logits_are_returned():
    model = load_model("openpangu-embedded", DEVICE)
    options = {**padded_prompt(), "max_new_tokens": 5, "repetition_penalty": 1.3, "return_dict_in_generate": True}
    ours, stock = (
        run(**options, output_scores=True, output_logits=True)
        for run in (model.generate, lambda **options: stock_generate(model, **options))
    )
    assert_close(torch.stack(ours.scores), torch.stack(stock.scores))
    assert_close(torch.stack(ours.logits), torch.stack(stock.logits))


def test_sampling_follows_the_seed():
    model = load_model("minicpm-dense", DEVICE)
    options = {**padded_prompt(), "max_new_tokens": 12, "do_sample": True, "temperature": 3.0, "top_k": 30}
    options |= {"top_p": 0.9, "min_p": 0.01}

    def sample(seed, run=model.generate):
        torch.manual_seed(seed)
        return run(**options)

    assert torch.equal(sample(1), sample(1)) and not torch.equal(sample(1), sample(2))
    if DEVICE == "cpu":  # The kernel has its own random numbers.
        assert torch.equal(sample(1), sample(1, lambda **options: stock_generate(model, **options)))


@pytest.mark.parametrize("drafts", [{}, {"prompt_lookup_num_tokens": 3}])
@pytest.mark.parametrize("case", ["gpt-oss-mxfp4", "mobius-mtp"])
def test_a_stopped_turn_leaves_an_exact_cache(case, drafts):
    model, cache = load_model(case, DEVICE), DynamicCache()
    prompt = padded_prompt(rows=1, columns=20)
    stop = int(model.generate(**prompt, max_new_tokens=6)[0, -1])
    first = model.generate(**prompt, max_new_tokens=30, eos_token_id=stop, cache=cache, **drafts)
    assert cache.get_seq_length() == first.shape[1] - 1
    second = torch.cat([first, random_ids(1, 11, seed=5, device=DEVICE)], dim=1)
    options = {"input_ids": second, "attention_mask": torch.ones_like(second), "max_new_tokens": 8}
    assert torch.equal(model.generate(**options, cache=cache, **drafts), stock_generate(model, **options))


def test_the_cache_grows_during_a_long_generation():
    model = load_model("gpt-oss-bf16", DEVICE)
    ids = model.generate(**padded_prompt(rows=1, columns=250), max_new_tokens=530)
    with torch.no_grad():
        logits = model(ids).logits[0, 249:-1]
    assert (logits.amax(-1) - logits.gather(1, ids[0, 250:, None])[:, 0]).max() < 1e-3


@pytest.mark.parametrize("case", ARCHITECTURES)
def test_prompt_lookup_changes_nothing(case):
    model = load_model(case, DEVICE)
    options = {**padded_prompt(), "max_new_tokens": 24, "eos_token_id": STOPS[:4], "repetition_penalty": 0.5}
    assert torch.equal(model.generate(**options, prompt_lookup_num_tokens=5), stock_generate(model, **options))


@pytest.mark.parametrize("case", DRAFTING)
def test_the_draft_head_changes_nothing(case):
    model, streamer = load_model(case, DEVICE), Collector()
    options = {**padded_prompt(), "max_new_tokens": 24, "eos_token_id": STOPS[:4]}
    expected = stock_generate(model, **options)
    assert torch.equal(model.generate(**options, use_mtp=True, streamer=streamer), expected)
    assert torch.equal(torch.cat(streamer.pieces, dim=1), expected.cpu())


def test_accepted_drafts_save_forward_passes():
    model, calls = load_model("mobius-mtp", DEVICE), []
    model.register_forward_hook(lambda *_: calls.append(1))
    # A penalty below 1 makes the model repeat itself.
    options = {**padded_prompt(rows=1, columns=3), "max_new_tokens": 60, "repetition_penalty": 0.01}
    drafted = model.generate(**options, prompt_lookup_num_tokens=4)
    assert len(calls) < 45
    assert torch.equal(drafted, stock_generate(model, **options))


def test_drafts_keep_the_sampling_distribution():
    model = load_model("minicpm-dense", DEVICE)
    prompt = torch.tensor([[20, 21, 20, 21, 20]], device=DEVICE).expand(600, -1)
    options = {"max_new_tokens": 4, "do_sample": True, "top_k": 2, "temperature": 5.0, "repetition_penalty": 0.02}
    torch.manual_seed(0)
    drafted, plain = (
        model.generate(prompt, prompt_lookup_num_tokens=2, **options),
        stock_generate(model, inputs=prompt, **options),
    )
    _, outcomes = torch.cat([drafted, plain]).unique(dim=0, return_inverse=True)
    a, b = (part.bincount(minlength=int(outcomes.max()) + 1) for part in outcomes.chunk(2))
    assert len(a) > 2 and ((a - b) ** 2 / (a + b)).sum() < 37.7  # chi-squared, at most 15 degrees, p = 0.001


def test_use_mtp_without_a_draft_head_is_explained():
    with pytest.raises(ValueError, match="draft head"):
        load_model("minicpm-dense", DEVICE).generate(**padded_prompt(), max_new_tokens=2, use_mtp=True)


def test_threads_equal_serial_runs():
    model, results = load_model("mobius-mtp", DEVICE), {}
    prompts = [padded_prompt(rows=1 + seed % 2, columns=9 + seed, seed=seed) for seed in range(3)]

    def run(index):
        results[index] = model.generate(**prompts[index], max_new_tokens=12)

    threads = [threading.Thread(target=run, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for index, prompt in enumerate(prompts):
        assert torch.equal(results[index], model.generate(**prompt, max_new_tokens=12))


def test_the_call_after_an_interrupt_works():
    class Interrupting(Collector):
        def put(self, value):
            super().put(value)
            if len(self.pieces) == 4:
                raise KeyboardInterrupt

    model, options = load_model("mobius-mtp", DEVICE), {**padded_prompt(), "max_new_tokens": 8}
    expected = model.generate(**options)
    with pytest.raises(KeyboardInterrupt):
        model.generate(**options, streamer=Interrupting())
    assert torch.equal(model.generate(**options), expected)
