"""Properties that other tests show in depth on one architecture, here on each one that they apply to."""

import codecs

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from fleetlm.conversion_scripts.convert import convert
from tests.cases import REFERENCE, assert_close, load_model, random_ids
from tests.conversion.test_companions import WORDS, random_texts
from tests.families.oracles import assert_greedy, left_padding
from tests.families.test_numerics import Operators
from tests.tiny import NAMES, WITH_EXPERTS, tiny_class, tiny_config, tiny_model


@pytest.mark.parametrize("name", NAMES)
def test_a_trained_tied_model_reloads_from_its_own_code(name, load_folder, tmp_path):
    model, ids = tiny_model(name, tie_word_embeddings=True).train(), random_ids(2, 12)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path)
    reloaded = load_folder(tmp_path)
    assert reloaded.lm_head.weight is reloaded.get_input_embeddings().weight
    assert_close(reloaded(ids).logits, model.eval()(ids).logits)


@pytest.mark.parametrize("name", NAMES)
def test_a_config_with_a_byte_order_mark(name, tmp_path, no_grad):
    model, ids, path = tiny_model(name), random_ids(1, 12), tmp_path / "config.json"
    model.save_pretrained(tmp_path)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_close(tiny_class(name).from_pretrained(tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("name", ["openpangu-embedded", "mistral3"])
def test_longrope_ignores_the_length_outside_minicpm_too(name, no_grad):
    pairs = tiny_config(name).get_text_config().rotary_dim // 2
    rope = {"rope_type": "longrope", "short_factor": [1] * pairs, "long_factor": [5] * pairs}
    model = tiny_model(name, rope_scaling=rope | {"original_max_position_embeddings": 32}, max_position_embeddings=64)
    mask = left_padding([20, 4])
    sequences = model.generate(random_ids(2, 20), attention_mask=mask, max_new_tokens=24)
    assert_greedy(model, sequences, mask, 24)
    for length in (31, 32, 33):
        assert_close(model(sequences[:1, :length]).logits, model(sequences[:1]).logits[:, :length])


@pytest.mark.parametrize("name", NAMES)
def test_the_report_says_why_no_kernel_ran(name, monkeypatch):
    monkeypatch.setenv("FLEETLM_KERNELS", "torch")
    report = tiny_model(name).kernel_report()
    assert report.pop("decoding") == "not captured: FLEETLM_KERNELS=torch"
    assert set(report.values()) == {"torch: FLEETLM_KERNELS=torch"}
    assert ("experts" in report, "delta_step" in report) == (name in WITH_EXPERTS, name == "mobius")


def peak_bytes(profile):
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return torch.tensor([event.self_cpu_memory_usage for event in events]).cumsum(0).max()


@pytest.mark.parametrize("name", NAMES)
def test_an_unpadded_prompt_needs_no_squared_matrix(name, no_grad):
    model, largest = tiny_model(name), []
    for length in (256, 1024):
        with Operators() as operators:
            model(random_ids(1, length), logits_to_keep=1)
        largest.append(operators.largest)
    assert largest[1] <= 4.1 * largest[0]


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_a_step_multiplies_by_the_chosen_experts_only(name, no_grad):
    """Counted by the profiler, which also sees the products inside a grouped one."""
    key = {"gpt-oss": "num_local_experts", "openpangu-ultra": "num_routed_experts"}.get(name, "num_experts")
    events = []
    for experts in (8, 256):
        model = tiny_model(name, **{key: experts}, **{"quantization_config": ...} if name == "gpt-oss" else {})
        with torch.profiler.profile() as profile:
            model(random_ids(1, 1))
        events.append(len(profile.events()))
    assert events[1] <= 1.1 * events[0]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("gpt-oss", {"intermediate_size": 512, "quantization_config": ...}),
        ("mobius", {"moe_intermediate_size": 512, "num_blocks": 8}),
        ("openpangu-ultra", {"moe_intermediate_size": 512}),
        ("openpangu-pro", {"moe_intermediate_size": 512}),
    ],
)
def test_loading_holds_the_experts_once(name, sizes, tmp_path, monkeypatch):
    tiny_model(name, num_hidden_layers=8, **sizes).to(torch.bfloat16).save_pretrained(tmp_path)
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # The profiler sees one thread.
    with torch.profiler.profile(profile_memory=True) as profile:
        loaded = tiny_class(name).from_pretrained(tmp_path, dtype=torch.float32)
    mapped = (tmp_path / "model.safetensors").stat().st_size  # The profiler counts the mapped file as memory.
    assert 0.99 < (peak_bytes(profile) - mapped) / loaded.get_memory_footprint() < 1.3


TURNS = (
    "{% for message in messages %}{{ message.role }}:{% if message.role == 'assistant' %}{% generation %}"
    "{{ message.thinking }}|{{ message.content }}{% endgeneration %}{% else %}{{ message.content }}{% endif %}\n"
    "{% endfor %}"
)
CHAT = [
    {"role": "user", "content": "The HTTPServer 你好 2025"},
    {"role": "assistant", "thinking": "camelCase 3.14", "content": "世界"},
    {"role": "tool", "content": '{"count": 100000}'},
]


@pytest.mark.parametrize("name", NAMES)
def test_converting_keeps_the_ids_and_the_assistant_mask(name, tmp_path):
    tiny_model(name, vocab_size=400).save_pretrained(source := tmp_path / "source")
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(random_texts(50, WORDS, seed=1), vocab_size=400, show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    original = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TURNS)
    original.save_pretrained(source)
    converted = transformers.AutoTokenizer.from_pretrained(convert(source, tmp_path / "out"), trust_remote_code=False)
    for text in random_texts(20, WORDS, seed=0):
        assert converted(text)["input_ids"] == original(text)["input_ids"], text
    ours, theirs = (each.apply_chat_template(CHAT, return_assistant_tokens_mask=True) for each in (converted, original))
    assert ours["input_ids"] == theirs["input_ids"]
    answer = [token for token, is_answer in zip(ours["input_ids"], ours["assistant_masks"], strict=True) if is_answer]
    assert converted.decode(answer) == "camelCase 3.14|世界"


@pytest.mark.parametrize("file", ["expected", "expected_right_padded"])
def test_encoder_states_with_eager_attention(file, no_grad):
    expected = load_file(REFERENCE / "mistral3-encoder" / f"{file}.safetensors")
    model = load_model("mistral3-encoder", attn_implementation="eager")
    outputs = model(expected["input_ids"], attention_mask=expected["attention_mask"], output_hidden_states=True)
    assert_close(torch.stack(outputs.hidden_states), expected["hidden_states"], 1e-3)
