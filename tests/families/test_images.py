"""Images through the processors, `generate` and the pipeline."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.cases import assert_close, load_expected, load_model
from tests.families.oracles import with_ones
from tests.families.processors import IMAGE_MARKS, tiny_processor
from tests.tiny import tiny_model

# Generated placeholders would ask for images that are not there.
GREEDY = {"max_new_tokens": 5, "suppress_tokens": [10, 252, 253]}


@pytest.fixture(params=IMAGE_MARKS)
def name(request):
    return request.param


def picture(height, width):
    pixels = np.random.default_rng(height * width).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return {"type": "image", "image": Image.fromarray(pixels)}


def turn(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


CHATS = [
    [turn("w20 w21", picture(16, 24), "w22", picture(24, 8))],
    [turn("w30 w31 w32")],
    [turn(picture(32, 16), "w40")],
]


def encode(name, chats):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return dict(tiny_processor(name).apply_chat_template(chats, processor_kwargs={"padding": True}, **options))


def uncached_greedy(model, inputs):
    """The new tokens of one prompt, each from a whole forward."""
    inputs = {key: value for key, value in inputs.items() if key not in ("attention_mask", "mm_token_type_ids")}
    ids = inputs.pop("input_ids")
    for _ in range(GREEDY["max_new_tokens"]):
        logits = model(ids, use_cache=False, **inputs).logits[:, -1]
        logits[:, GREEDY["suppress_tokens"]] = -torch.inf
        ids = torch.cat([ids, logits.argmax(-1, keepdim=True)], dim=1)
    return ids[:, -GREEDY["max_new_tokens"] :]


def test_a_padded_batch_equals_its_rows(name, model):
    batch = encode(name, CHATS)
    for logits, real, chat in zip(model(**batch).logits, batch["attention_mask"].bool(), CHATS, strict=True):
        assert_close(logits[real], model(**encode(name, [chat])).logits[0])


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"prefill_chunk_size": 4}, {"do_sample": True, "top_k": 1, "num_return_sequences": 2}],
    ids=lambda options: next(iter(options), "default"),
)
def test_generation_equals_whole_forwards(name, model, options):
    expected = torch.cat([uncached_greedy(model, encode(name, [chat])) for chat in CHATS])
    found = model.generate(**encode(name, CHATS), **GREEDY, **options)[:, -5:]
    assert torch.equal(found, expected.repeat_interleave(options.get("num_return_sequences", 1), dim=0))


def test_beams_in_a_batch_equal_uncached_beams_alone(name, model):
    options = GREEDY | {"num_beams": 3, "num_return_sequences": 2}
    expected = [model.generate(**encode(name, [chat]), use_cache=False, **options)[:, -5:] for chat in CHATS]
    assert torch.equal(model.generate(**encode(name, CHATS), **options)[:, -5:], torch.cat(expected))


def test_drafts_and_embeddings_with_images(name, model):
    inputs = encode(name, CHATS[:1])
    expected = model.generate(**inputs, max_new_tokens=5)[:, -5:]
    modes = [{"prompt_lookup_num_tokens": 3}, {"assistant_model": tiny_model(name, seed=1)}]
    for options in modes + [{"use_mtp": True}] * (name == "mobius"):
        assert torch.equal(model.generate(**inputs, max_new_tokens=5, **options)[:, -5:], expected)
    inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids"))
    assert torch.equal(model.generate(**inputs, max_new_tokens=5), expected)


@pytest.mark.parametrize("given", ["whole conversation", "new turn", "new turn in chunks"])
@pytest.mark.parametrize("second_turn", [turn("w50 w51"), turn("w50", picture(8, 32))], ids=["text", "image"])
def test_a_second_turn_after_an_image(name, model, second_turn, given):
    whole, new = encode(name, [[*CHATS[0], second_turn]]), encode(name, [[second_turn]])
    first = encode(name, CHATS[:1])
    first = {key: value[:, :-1] if key.endswith(("_ids", "_mask")) else value for key, value in first.items()}
    new["attention_mask"] = whole["attention_mask"]
    logits = model(**new, cache=model(**first).cache).logits
    assert_close(logits, model(**whole).logits[:, -logits.shape[1] :])

    inputs = whole if given == "whole conversation" else new
    options = {"prefill_chunk_size": 3} if given.endswith("chunks") else {}
    found = model.generate(**inputs, cache=model(**first).cache, **GREEDY, **options)
    assert torch.equal(found[:, -5:], uncached_greedy(model, whole))


def test_cropping_an_image_takes_its_positions_along(name, model):
    inputs = encode(name, CHATS[:1])
    cache = model.text_stack.prepare_cache()
    cache.activate_past_recording(recurrent_states_to_keep=40)
    model(**inputs, cache=cache)
    cache.crop(3 - inputs["input_ids"].shape[1])
    ids = torch.tensor([[1, 20, 21, 60, 61, 62]])
    assert_close(model(ids[:, 3:], cache=cache).logits, model(ids).logits[:, 3:])


def test_a_video_in_beams_and_beside_text():
    model, (inputs, expected) = load_model("mobius-video"), load_expected("mobius-video")
    beams = [model.generate(**inputs, num_beams=2, use_cache=use_cache, **GREEDY) for use_cache in (True, False)]
    assert torch.equal(*beams)
    ids = inputs["input_ids"]
    inputs |= {
        "input_ids": torch.cat([torch.full_like(ids, 20), ids]),
        "attention_mask": with_ones(ids[[0, 0], :0], ids.shape[1]),
    }
    assert torch.equal(model.generate(**inputs, max_new_tokens=16)[1:], expected["greedy_ids"])


def test_images_that_do_not_fit_the_prompt_are_refused(name, model):
    inputs = encode(name, CHATS[:1]) | {"input_ids": encode(name, CHATS[2:])["input_ids"], "attention_mask": None}
    inputs.pop("mm_token_type_ids", None)
    for call in (model, model.generate):
        with pytest.raises(ValueError, match=r"image (or video )?tokens"):
            call(**inputs)


def test_the_image_text_to_text_pipeline(name, model):
    processor = tiny_processor(name)
    pipeline = transformers.pipeline("image-text-to-text", model=model, processor=processor, device="cpu")
    chats = [CHATS[2], [turn("w20 w21", picture(32, 16))]]  # The pipeline can batch only images of one size.
    answers = pipeline(text=chats, batch_size=2, return_full_text=False, generate_kwargs=GREEDY | {"do_sample": False})
    for chat, (answer,) in zip(chats, answers, strict=True):
        expected = processor.decode(uncached_greedy(model, encode(name, [chat]))[0], skip_special_tokens=True)
        assert answer["generated_text"].split() == expected.split()
