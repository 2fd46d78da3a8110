"""Padding, caches and rollback change nothing, and no request leaves state on the model."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, StaticCache

from tests.cases import assert_close, random_ids
from tests.families.oracles import assert_greedy, assert_rows_match, left_padding, with_ones
from tests.tiny import tiny_model


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("rows", [1, 3])
def test_padding_is_invisible(model, rows, attention):
    model.set_attn_implementation(attention)
    ids, mask = random_ids(rows, 26), torch.ones(rows, 26, dtype=torch.long)
    mask[0, :4] = mask[-1, -8:-3] = 0
    assert_rows_match(model, model(ids, attention_mask=mask).logits, ids, mask)
    assert_greedy(model, model.generate(ids, attention_mask=mask, max_new_tokens=4), mask, 4)


@pytest.mark.parametrize("lengths", [(0, 12), (0,)])
def test_a_row_of_padding_stays_finite_and_alone(model, lengths):
    ids = random_ids(len(lengths), 12)
    mask = (torch.tensor(lengths)[:, None] > torch.arange(12)).long()
    logits = model(ids, attention_mask=mask).logits
    assert logits.isfinite().all()
    assert_rows_match(model, logits, ids, mask)
    assert_greedy(model, model.generate(ids, attention_mask=mask, max_new_tokens=3)[1:], mask[1:], 3)


CACHE_OPTIONS = {
    "dynamic": lambda config: {"cache": DynamicCache(config=config)},
    "dynamic without a config": lambda config: {"cache": DynamicCache()},
    "static": lambda config: {"cache": StaticCache(config=config, max_cache_len=40)},
    "static by name": lambda config: {"cache_implementation": "static"},
    "none": lambda config: {"use_cache": False},
    "chunked prefill": lambda config: {"prefill_chunk_size": 6},
    "prompt lookup": lambda config: {"prompt_lookup_num_tokens": 3},
}


@pytest.mark.parametrize("kind", CACHE_OPTIONS)
def test_caches_change_nothing(model, kind):
    mask = left_padding([20, 11])
    ids = random_ids(2, 5).repeat(1, 4)  # It repeats, so that prompt lookup has drafts to reject.
    sequences = model.generate(ids, attention_mask=mask, max_new_tokens=10, **CACHE_OPTIONS[kind](model.config))
    assert_greedy(model, sequences, mask, 10)


@pytest.mark.parametrize("cache", [None, "static"])
def test_beams_equal_uncached_beams(model, cache):
    options = {"attention_mask": left_padding([12, 7]), "num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 6}
    options |= {"return_dict_in_generate": True, "output_scores": True}
    cached = model.generate(random_ids(2, 12), cache_implementation=cache, **options)
    uncached = model.generate(random_ids(2, 12), use_cache=False, **options)
    assert torch.equal(cached.sequences, uncached.sequences)
    assert_close(cached.sequences_scores, uncached.sequences_scores)


@pytest.mark.parametrize("whole_text", [True, False])
def test_a_second_turn_on_the_kept_cache(model, whole_text):
    mask = left_padding([14, 9])
    first = model.generate(random_ids(2, 14), attention_mask=mask, max_new_tokens=5, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, random_ids(2, 12, seed=1)], dim=1)
    mask = torch.cat([with_ones(mask, 5), left_padding([3, 12])], dim=1)
    seen = first.cache.get_seq_length()
    assert seen == 14 + 4

    logits = model(ids[:, seen:], attention_mask=mask, cache=copy.deepcopy(first.cache)).logits
    assert_rows_match(model, logits, ids, mask)
    start = 0 if whole_text else seen
    second = model.generate(ids[:, start:], attention_mask=mask, cache=first.cache, max_new_tokens=5)
    assert_greedy(model, torch.cat([ids[:, :start], second], dim=1), mask, 5)
    assert first.cache.get_seq_length() == ids.shape[1] + 4


def test_a_cache_that_holds_the_whole_prompt_still_generates(model):
    ids = random_ids(1, 12)
    sequences = model.generate(ids, cache=model(ids).cache, max_new_tokens=3)
    assert_greedy(model, sequences, torch.ones_like(ids), 3)
    new = model.generate(inputs_embeds=model.text_stack.embed(ids), cache=model(ids).cache, max_new_tokens=3)
    assert torch.equal(new, sequences[:, 12:])


def test_a_given_cache_is_used_whatever_the_config_says():
    model, ids = tiny_model("minicpm", use_cache=False), random_ids(1, 12)
    assert_greedy(model, model.generate(ids, cache=DynamicCache(), max_new_tokens=3), torch.ones_like(ids), 3)


def test_a_mask_that_fits_neither_the_whole_text_nor_its_new_part_is_refused():
    model, ids = tiny_model("minicpm"), random_ids(1, 12)
    for inputs in ({"input_ids": ids[:, 9:]}, {"inputs_embeds": model.text_stack.embed(ids[:, 8:])}):
        with pytest.raises(ValueError, match="`attention_mask` has 12 columns"):
            model.generate(**inputs, attention_mask=torch.ones_like(ids), cache=model(ids[:, :8]).cache, max_length=20)


@pytest.mark.parametrize("has_prefix", [False, True])
@pytest.mark.parametrize("assistant_seed", [0, 1], ids=["accepted", "rejected"])
def test_an_assistant_changes_nothing(name, model, assistant_seed, has_prefix):
    assistant = tiny_model(name, seed=assistant_seed)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    ids = random_ids(1, 14)
    cache = model(ids[:, :6]).cache if has_prefix else None
    sequences = model.generate(ids, assistant_model=assistant, cache=cache, max_new_tokens=12)
    assert_greedy(model, sequences, torch.ones_like(ids), 12)


@pytest.mark.parametrize("is_recording", [False, True])
def test_cropping_restores_the_state_or_raises(name, model, is_recording):
    ids = random_ids(2, 30)
    cache = model(ids[:, :5]).cache
    if is_recording:
        cache.activate_past_recording(recurrent_states_to_keep=5)
    model(torch.cat([ids[:, 5:20], random_ids(2, 5, seed=1)], dim=1), cache=cache)
    if name == "mobius" and not is_recording:
        with pytest.raises(RuntimeError, match="activate_past_recording"):
            cache.crop(-5)
        return
    cache.crop(-5)
    assert_rows_match(model, model(ids[:, 20:], cache=cache).logits, ids)


def test_cropping_past_what_a_window_holds_raises():
    cache = tiny_model("gpt-oss")(random_ids(1, 40)).cache
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-20)
    assert cache.get_seq_length() == 40


def test_a_cache_can_be_repeated_reset_and_used_again(model):
    ids = random_ids(1, 14)
    cache = model(ids[:, :12]).cache
    cache.batch_repeat_interleave(3)
    branches = torch.cat([ids[:, :12].repeat(3, 1), random_ids(3, 2)], dim=1)
    assert_rows_match(model, model(branches[:, 12:], cache=cache).logits, branches)
    cache.reset()
    model(ids[:, :2], cache=cache)
    assert_rows_match(model, model(ids[:, 2:], cache=cache).logits, ids)


def test_a_cache_from_inference_mode_works_outside_it(model):
    ids = random_ids(1, 14)
    with torch.inference_mode():
        cache = model(ids[:, :12]).cache
    assert_rows_match(model, model(ids[:, 12:], cache=cache).logits, ids)


def test_after_a_failed_forward_a_cache_is_whole_or_refused(name, model):
    def fail(*_):
        raise KeyboardInterrupt

    ids = random_ids(1, 40)
    cache = model(ids[:, :12]).cache
    with model.text_stack.norm.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        model(random_ids(1, 28, seed=1), cache=cache)
    if name in ("gpt-oss", "mobius"):
        with pytest.raises(RuntimeError, match="new cache"):
            model(ids[:, 12:], cache=cache)
    else:
        assert_rows_match(model, model(ids[:, 12:], cache=cache).logits, ids)


def test_a_cache_grows_past_its_first_allocation(model):
    ids = random_ids(1, 262)
    cache = model(ids[:, :250]).cache
    logits = torch.cat([model(ids[:, start : start + 3], cache=cache).logits for start in range(250, 262, 3)], dim=1)
    assert_rows_match(model, logits, ids)


def test_the_latent_cache_holds_no_expanded_keys():
    model = tiny_model("openpangu-ultra")
    layer = model(random_ids(1, 5)).cache.layers[0]
    assert (layer.keys.shape[1], layer.keys.shape[3], layer.values) == (1, 16 + 4, None)


def test_foreign_caches_are_refused(name, model):
    other = tiny_model("gpt-oss" if name == "mobius" else "mobius")
    ids = random_ids(1, 4)
    with pytest.raises(ValueError, match="another model"):
        model(ids, cache=other(ids).cache)
    with pytest.raises(ValueError, match="DynamicCache or a StaticCache"):
        model(ids, cache=((ids, ids),))
    with pytest.raises(ValueError, match="`cache_implementation` is 'quantized'"):
        model.generate(ids, cache_implementation="quantized", max_new_tokens=1)


@pytest.mark.parametrize("context", [32, 64])
def test_longrope_never_switches_factors(context):
    rope = {"type": "su", "short_factor": [1, 1.5, 2, 3], "long_factor": [2, 5, 9, 20]}
    rope["original_max_position_embeddings"] = 32
    model = tiny_model("minicpm", rope_scaling=rope, max_position_embeddings=context)
    new_tokens = min(context, 44) - 20
    mask = left_padding([20, 4])
    sequences = model.generate(random_ids(2, 20), attention_mask=mask, max_new_tokens=new_tokens)
    assert_greedy(model, sequences, mask, new_tokens)
    whole = model(sequences[:1]).logits
    for length in (31, 32, 33):
        assert_close(model(sequences[:1, :length]).logits, whole[:, :length])


def test_threads_equal_serial_runs(model):
    def run(length):
        options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
        return torch.stack(model.generate(random_ids(1, length, seed=length), **options).logits)

    lengths = [20, 11, 15]
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(run, lengths)), [run(length) for length in lengths])
