"""Streamers, stop strings and pipelines, against the package's model run one whole forward per token."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.conversion.folders import as_words
from tests.smollm import smollm_folder  # noqa: F401
from tests.tiny import NAMES, tiny_model

NEW_TOKENS = 8
GREEDY = {"max_new_tokens": NEW_TOKENS, "do_sample": False}


@torch.no_grad()
def continuation(name, prompt):
    model, ids = tiny_model(name), list(prompt)
    for _ in range(NEW_TOKENS):
        ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("drafting", [{}, {"prompt_lookup_num_tokens": 3}], ids=["plain", "drafts"])
@pytest.mark.parametrize("name", NAMES)
def test_text_streams_from_a_thread(name, drafting, load, tokenizer):
    model, inputs = load(name), tokenizer("w30 w31 w32 w30 w31", return_tensors="pt")
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(model.generate, **inputs, **GREEDY, **drafting, streamer=streamer)
        pieces = list(streamer)
    expected = continuation(name, [30, 31, 32, 30, 31])
    assert call.result()[0, 5:].tolist() == expected
    assert "".join(pieces) == as_words(expected) and len(pieces) > 2


@pytest.mark.parametrize("name", NAMES)
def test_the_chat_pipeline_in_uneven_batches(name, load, tokenizer):
    questions = [range(30, 30 + length) for length in (1, 12, 4, 9, 2)]
    chats = [[{"role": "user", "content": as_words(question)}] for question in questions]
    chat = transformers.pipeline("text-generation", model=load(name), tokenizer=tokenizer, device="cpu")
    answers = [answer[0]["generated_text"][-1]["content"].split() for answer in chat(chats, batch_size=3, **GREEDY)]
    expected = [continuation(name, [21, *question, 22]) for question in questions]
    assert answers == [as_words(token for token in ids if token != tokenizer.unk_token_id).split() for ids in expected]


@pytest.mark.parametrize("drafting", [{}, {"prompt_lookup_num_tokens": 4}], ids=["plain", "drafts"])
def test_stop_strings_end_each_row_and_the_stream(smollm_folder, drafting, load_folder):  # noqa: F811
    """The stop strings span several tokens. Drafts taken from the prompt run past the first one."""
    model = load_folder(smollm_folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder, padding_side="left")
    prompts = ["a b c d e f g, a b c d e f g, a b", "1, 2, 3,"]
    options = {"max_new_tokens": 20, "do_sample": False, "stop_strings": ["d e", "5, 6"], "tokenizer": tokenizer}
    ids = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), **options, **drafting)
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == [prompts[0] + " c d e", prompts[1] + " 4, 5, 6"]

    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    model.generate(**tokenizer(prompts[0], return_tensors="pt"), **options, **drafting, streamer=streamer)
    assert "".join(streamer) == " c d e"
