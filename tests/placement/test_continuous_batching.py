"""`generate_batch` equals `generate` on each prompt alone."""

import accelerate
import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from tests.cases import random_ids
from tests.tiny import NAMES, tiny_model

PROMPTS = [random_ids(1, length, seed=length)[0].tolist() for length in (3, 21, 10)]


def generate_batch(model, **settings):
    # So few tokens a batch that the long prompt comes in pieces, beside requests that are already decoding.
    batching = ContinuousBatchingConfig(num_blocks=64, page_size=4, max_batch_tokens=8, **settings)
    generation = GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    return [output.generated_tokens for output in model.generate_batch(PROMPTS, generation, batching).values()]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, {}) for name in NAMES if name != "mobius"),
        ("openpangu-embedded", {"interleaved_sliding_window": [5, None]}),
        ("mistral3", {"sliding_window": 8}),
        ("minicpm", {"attn_implementation": "eager"}),
    ],
)
def test_equals_generate(name, overrides):
    model = tiny_model(name, **overrides)
    expected = [model.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :].tolist() for ids in PROMPTS]
    assert generate_batch(model) == expected


@pytest.mark.parametrize(
    ("name", "overrides", "settings", "reason"),
    [
        ("mobius", {}, {}, "recurrent state"),
        ("mistral3", {"encoder_layers": 1}, {}, "encoder"),
        ("minicpm", {"sliding_window": 4}, {}, "layer 0 needs more"),
        ("minicpm", {}, {"use_cuda_graph": True}, "use_cuda_graph"),
    ],
)
def test_says_why_not(name, overrides, settings, reason):
    with pytest.raises(ValueError, match=reason):
        generate_batch(tiny_model(name, **overrides), **settings)


def test_requests_end_at_the_context_limit():
    model = tiny_model("minicpm", max_position_embeddings=23)
    assert [len(tokens) for tokens in generate_batch(model)] == [6, 2, 6]


@pytest.mark.parametrize(
    ("prompt", "reason"), [([20] * 24, "context limit"), ([], "at least one"), ([256], "0 to 255")]
)
def test_bad_prompt_raises(prompt, reason):
    with pytest.raises(ValueError, match=reason):
        tiny_model("minicpm", max_position_embeddings=23).generate_batch([PROMPTS[0], prompt])


def test_offloaded_model_is_refused():
    with pytest.raises(ValueError, match="split or offloaded"):
        generate_batch(accelerate.cpu_offload(tiny_model("minicpm"), torch.device("cpu")))
