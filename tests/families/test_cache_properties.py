"""Seeded random configs, paddings and splits of a prompt: every cached result equals the uncached one."""

import os
import random

import pytest
import torch
from transformers import DynamicCache, StaticCache

from tests.cases import random_ids
from tests.families.oracles import assert_greedy, assert_rows_match, with_ones
from tests.families.random_configs import random_overrides
from tests.tiny import WITH_DRAFT_HEAD, tiny_model

SEEDS = range(int(os.environ.get("FLEETLM_TEST_SEEDS", 5)))


def draw_model(name, seed):
    rng = random.Random(f"{name} {seed}")
    model = tiny_model(name, seed, **random_overrides(name, rng))
    model.set_attn_implementation(rng.choice(["sdpa", "sdpa", "sdpa", "eager"]))
    cache = rng.choice([DynamicCache(), StaticCache(model.config, max_cache_len=rng.randint(1, 300))])
    return model, cache, rng


def draw_tokens(rng, rows, columns):
    """Ids, and a mask with one run of padding, anywhere, in some of the rows."""
    ids, mask = random_ids(rows, columns, rng.getrandbits(30)), torch.ones(rows, columns, dtype=torch.long)
    for row in range(rows) if rng.random() < 0.6 else ():
        start, end = sorted([rng.choice([0, rng.randint(0, columns)]), rng.randint(0, columns)])
        mask[row, start:end] = 0
    return ids.masked_fill(mask == 0, 0) if rng.random() < 0.5 else ids, mask


@pytest.mark.parametrize("seed", SEEDS)
def test_forwards_crops_and_reorders(name, seed):
    model, cache, rng = draw_model(name, seed)
    ids = mask = torch.zeros(rng.randint(1, 3), 0, dtype=torch.long)
    promised = 0  # What the cache was asked to be able to take back.
    for _ in range(8):
        new_ids, new_mask = draw_tokens(rng, len(ids), rng.choice([1, 1, 2, 8, 9, rng.randint(1, 25)]))
        ids, mask = torch.cat([ids, new_ids], dim=1), torch.cat([mask, new_mask], dim=1)
        assert_rows_match(model, model(new_ids, attention_mask=mask, cache=cache).logits, ids, mask)

        action = rng.choice(["crop", "crop", "reorder", "record", None])
        if action == "crop":
            kept = ids.shape[1] - rng.randint(1, min(ids.shape[1], 12))
            try:
                cache.crop(kept - ids.shape[1])
                ids, mask = ids[:, :kept], mask[:, :kept]
            except RuntimeError:
                assert ids.shape[1] - kept > min(promised, new_ids.shape[1])
            promised = 0
        elif action == "reorder":
            order = torch.tensor(rng.choices(range(len(ids)), k=rng.randint(1, 3)))
            cache.reorder_cache(order)
            ids, mask = ids[order], mask[order]
        elif action == "record":
            promised = rng.randint(1, 12)
            cache.activate_past_recording(recurrent_states_to_keep=promised)
        assert cache.get_seq_length() == ids.shape[1]


@pytest.mark.parametrize("seed", SEEDS)
def test_conversations_through_generate(name, seed):
    model, cache, rng = draw_model(name, seed)
    ids = mask = torch.zeros(rng.randint(1, 3), 0, dtype=torch.long)
    modes = [{}, {"prefill_chunk_size": rng.randint(1, 10)}, {"prompt_lookup_num_tokens": rng.randint(1, 7)}]
    modes += [{"return_dict_in_generate": True, "output_scores": True}]
    if name in WITH_DRAFT_HEAD:
        modes += [{"use_mtp": True}]
    if len(ids) == 1:
        assistant = tiny_model(rng.choice([name, "mobius", "gpt-oss"]), vocab_size=model.lm_head.out_features)
        assistant.generation_config.update(num_assistant_tokens=rng.randint(1, 10), assistant_confidence_threshold=0)
        modes += [{"assistant_model": assistant}] * 2
    for _ in range(3):
        new_ids, new_mask = draw_tokens(rng, len(ids), rng.randint(1, 16))
        new_mask[:, -1] = 1
        ids, mask = torch.cat([ids, new_ids], dim=1), torch.cat([mask, new_mask], dim=1)
        count = rng.randint(1, 8)
        result = model.generate(ids, attention_mask=mask, cache=cache, max_new_tokens=count, **rng.choice(modes))
        ids = getattr(result, "sequences", result)
        assert_greedy(model, ids, mask, count)
        mask = with_ones(mask, count)
        assert cache.get_seq_length() == ids.shape[1] - 1
