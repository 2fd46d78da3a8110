"""What Transformers' users expect of any model: the arguments, the outputs, and errors that explain."""

import copy
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from transformers import DynamicCache

from tests.cases import assert_close, random_ids
from tests.families.oracles import assert_greedy, left_padding, with_ones
from tests.tiny import tiny_model

IDS = random_ids(2, 12)
MASK = left_padding([12, 7])


def embeddings_of(model, ids):
    return model.get_input_embeddings()(ids) * getattr(model.config, "scale_emb", 1)


def test_the_head_reads_the_base_model(model):
    hidden = model.base_model(IDS).last_hidden_state
    divisor = getattr(model.config, "logits_scaling", 1)
    assert_close(model(IDS).logits, model.get_output_embeddings()(hidden) / divisor)
    assert model.get_decoder() is model.text_stack


def test_labels_give_the_shifted_cross_entropy(model):
    labels = IDS.masked_fill(MASK == 0, -100)
    logits = model(IDS, attention_mask=MASK).logits
    expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    assert_close(model(IDS, attention_mask=MASK, labels=labels).loss, expected)


def test_inputs_embeds(model):
    embeddings = embeddings_of(model, IDS)
    assert_close(model(inputs_embeds=embeddings, attention_mask=MASK).logits, model(IDS, attention_mask=MASK).logits)
    new = model.generate(inputs_embeds=embeddings, attention_mask=MASK, max_new_tokens=4)
    assert_greedy(model, torch.cat([IDS, new], dim=1), MASK, 4)


@pytest.mark.parametrize(("keep", "columns"), [(1, [11]), (3, [9, 10, 11]), (torch.tensor([6, 10]), [6, 10])])
def test_logits_to_keep(model, keep, columns):
    whole = model(IDS, attention_mask=MASK).logits
    assert_close(model(IDS, attention_mask=MASK, logits_to_keep=keep).logits, whole[:, columns])


def test_explicit_positions(model):
    positions = (MASK.cumsum(1) - 1).clamp(min=0)
    plain = model(IDS, attention_mask=MASK).logits
    assert_close(model(IDS, attention_mask=MASK, position_ids=positions).logits, plain)
    assert (model(IDS, attention_mask=MASK, position_ids=3 * positions).logits - plain).abs().max() > 1e-2


def test_hidden_states_are_the_stream_after_each_layer(model):
    stack, streams = model.text_stack, []
    for block in stack.layers:
        block.register_forward_hook(lambda module, inputs, output: streams.append(output))
    states = model(IDS, output_hidden_states=True).hidden_states
    assert_close(list(states), [embeddings_of(model, IDS), *streams[:-1], stack.norm(streams[-1])])


def test_a_list_of_hidden_states_stops_the_base_model_early(model):
    whole = model(IDS, attention_mask=MASK, output_hidden_states=True)
    listed = model(IDS, attention_mask=MASK, output_hidden_states=[1])
    assert [state is not None for state in listed.hidden_states] == [i == 1 for i in range(len(whole.hidden_states))]
    assert_close((listed.logits, listed.hidden_states[1]), (whole.logits, whole.hidden_states[1]))

    model.text_stack.layers[1].register_forward_hook(lambda *_: pytest.fail("An unneeded layer ran."))
    early = model.base_model(IDS, attention_mask=MASK, output_hidden_states=[0, 1])
    assert_close(early.hidden_states[:2], whole.hidden_states[:2])
    with pytest.raises(ValueError, match="`output_hidden_states` is"):
        model(IDS, output_hidden_states=[9])


def test_generate_returns_attentions_and_hidden_states(model):
    options = {"output_attentions": True, "output_hidden_states": True}
    result = model.generate(IDS, attention_mask=MASK, max_new_tokens=3, return_dict_in_generate=True, **options)
    whole = model(result.sequences[:, :-1], attention_mask=with_ones(MASK, 2), **options)
    assert_close(list(result.attentions[-1]), [weights[:, :, -1:] for weights in whole.attentions])
    assert_close(list(result.hidden_states[-1]), [state[:, -1:] for state in whole.hidden_states])


def test_tuples_on_request(model):
    outputs = model(IDS, output_hidden_states=True, use_cache=False)
    expected = (outputs.logits, outputs.hidden_states)
    assert_close(model(IDS, output_hidden_states=True, use_cache=False, return_dict=False), expected)
    assert_close(model.base_model(IDS, use_cache=False, return_dict=False), outputs.hidden_states[-1:])
    model.config.return_dict, model.config.output_hidden_states = False, True
    assert_close(model(IDS, use_cache=False), expected)
    assert type(model.base_model(IDS)) is tuple


@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_the_old_name_of_the_cache(model):
    for module in (model, model.base_model):
        cache = DynamicCache()
        module(IDS[:, :9], past_key_values=cache)
        assert_close(module(IDS[:, 9:], past_key_values=cache)[0], module(IDS)[0][:, 9:])
    cache = DynamicCache()
    model.generate(IDS, past_key_values=cache, max_new_tokens=2)
    assert cache.get_seq_length() == 13


@pytest.mark.parametrize("is_tied", [False, True])
def test_tied_heads_and_resizing(name, is_tied, tmp_path):
    model = tiny_model(name, tie_word_embeddings=is_tied)
    before = model(IDS).logits
    model.resize_token_embeddings(261, mean_resizing=False)
    model.save_pretrained(tmp_path)
    for resized in (model, type(model).from_pretrained(tmp_path)):
        assert (resized.lm_head.weight is resized.get_input_embeddings().weight) == is_tied
        assert_close(resized(IDS).logits[..., :256], before)
        assert resized(torch.tensor([[260]])).logits.shape == (1, 1, 261)


def test_switching_attention(model, monkeypatch):
    expected = model(IDS, attention_mask=MASK).logits
    with pytest.raises(ValueError, match=r"allowed values are .*sdpa"):
        model.set_attn_implementation("flex_attention")
    model.set_attn_implementation("eager")
    monkeypatch.delattr(F, "scaled_dot_product_attention")
    assert_close(model(IDS, attention_mask=MASK).logits, expected)


def test_copies_and_pickles_generate_alike(model):
    expected = model.generate(IDS, max_new_tokens=3)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(clone.generate(IDS, max_new_tokens=3), expected)


def test_ordinary_use_warns_of_nothing(name, tmp_path, transformers_log):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tiny_model(name).save_pretrained(tmp_path)
        model = type(tiny_model(name)).from_pretrained(tmp_path)
        model(IDS, labels=IDS)
        for beams in (1, 2):
            model.generate(IDS, attention_mask=MASK, num_beams=beams, max_new_tokens=2)
    assert transformers_log == []


BAD_INPUTS = {
    "empty": {"input_ids": IDS[:, :0]},
    "holds 256, but the vocabulary": {"input_ids": torch.tensor([[20, 256]])},
    "holds -1, but the vocabulary": {"input_ids": torch.tensor([[-1, 20]])},
    "`attention_mask`.* 11": {"input_ids": IDS, "attention_mask": MASK[:, 1:]},
    "`attention_mask`.* 13": {"input_ids": IDS, "attention_mask": torch.ones(2, 13, dtype=torch.long)},
    r"`attention_mask` is \(1, 12": {"input_ids": IDS, "attention_mask": MASK[1:]},
    "context limit of 16.*`max_position_embeddings`": {"input_ids": random_ids(1, 17)},
}


def test_bad_input_is_explained_and_harms_nothing(name):
    model = tiny_model(name, max_position_embeddings=16)
    for message, inputs in BAD_INPUTS.items():
        with pytest.raises(ValueError, match=message):
            model(**inputs)
        for beams in (1, 2):
            with pytest.raises(ValueError, match=message if beams == 1 else message.partition(" is ")[0]):
                model.generate(**inputs, num_beams=beams, max_new_tokens=2)
    with pytest.raises(ValueError, match="exactly one of"):
        model(IDS, inputs_embeds=embeddings_of(model, IDS))
    assert_greedy(model, model.generate(IDS, attention_mask=MASK, max_new_tokens=2), MASK, 2)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}, {"prompt_lookup_num_tokens": 4}])
def test_generation_stops_at_the_context_limit(name, options):
    model = tiny_model(name, max_position_embeddings=16)
    assert model.generate(IDS, attention_mask=MASK, max_new_tokens=20, **options).shape == (2, 16)


def test_the_context_limit_counts_cached_tokens_but_not_padding():
    model = tiny_model("minicpm", max_position_embeddings=16)
    assert model.generate(IDS[1:], attention_mask=MASK[1:], max_new_tokens=20).shape == (1, 5 + 16)
    cache = model(IDS[:, :9]).cache
    new = model.generate(IDS[:, 9:], attention_mask=torch.ones_like(IDS), cache=cache, max_new_tokens=20)
    assert new.shape == (2, 16 - 9)
