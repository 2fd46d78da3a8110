import importlib
import json
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.tiny import tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"
# Like reasoning models' templates, it shows a turn's thoughts only while that turn is the last.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "[{{ m.role[0] }}]{% if loop.last and m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }};{% endfor %}"
    "{% if add_generation_prompt %}[a]{% endif %}"
)


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("finetune")


@pytest.fixture(scope="module")
def tokenizer():
    alphabet = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    bytewise = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, chat_template=TEMPLATE, **special)


def record(*contents, **answer_fields):
    turns = [{"role": "user"}, {"role": "assistant", **answer_fields}] * len(contents)
    messages = [turn | {"content": content} for turn, content in zip(turns, contents, strict=False)]
    return json.dumps({"messages": messages}, ensure_ascii=False)


def taught(example, tokenizer, path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    samples = example.read_samples(path, tokenizer, 60)
    return [tokenizer.decode([label for label in sample["labels"] if label >= 0]) for sample in samples]


def test_only_answers_are_learnt(example, tokenizer, tmp_path):
    lines = [record("q", "é\u2028x", "r", "two"), "", record("q", "one", "r", "two", thinking="hm")]
    lines.append(record("q", [{"type": "text", "text": "parts"}]))
    text = "\ufeff" + "\r\n".join(lines)
    assert taught(example, tokenizer, tmp_path / "data", text) == ["é\u2028x;two;", "(hm)one;", "(hm)two;", "parts;"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"messages": [', "not JSON"),
        (b'{"text": "hello"}', "must look like"),
        (b'{"messages": [], "messages": []}', "'messages' appears twice"),
        (b'{"messages": [{"role": "human", "content": "q"}]}', "`role` is one of"),
        (b'{"messages": [{"role": "tool", "content": "q"}, {"role": "assistant", "content": "a"}]}', "no tools here"),
        (record("q", 7).encode(), "message 2 needs text"),
        (record("q", " ").encode(), "empty answer"),
        (record("q").encode(), "no assistant answer"),
        (record("q", "a" * 60).encode(), "--max-length 60"),
        (record("q", "é").encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_bad_record_is_reported_with_its_line(example, tokenizer, tmp_path, line, message):
    with pytest.raises(ValueError, match=f"line 3: .*{message}"):
        taught(example, tokenizer, tmp_path / "data", record("q", "a").encode() + b"\n\n" + line)


def test_from_chats_to_a_merged_folder(example, tokenizer, tmp_path, monkeypatch):
    source, output, model = tmp_path / "base", tmp_path / "tuned", tiny_model("gpt-oss", vocab_size=259)
    model.save_pretrained(source)
    tokenizer.save_pretrained(source)
    # The script's own override would last for the rest of the test process.
    monkeypatch.setattr(example.fleetlm, "override_builtin", lambda: None)
    monkeypatch.setattr(example, "AutoModelForCausalLM", type(model))
    command = [str(source), str(EXAMPLES / "chats.jsonl"), str(output), "--learning-rate", "0.02", "--epochs"]
    example.main([*command, "3"])
    with pytest.raises(SystemExit, match="is not empty"):
        example.main([*command, "3"])
    example.main([*command, "5", "--resume"])

    tuned = type(model).from_pretrained(output, dtype=torch.float32)
    sample = {
        name: torch.tensor([ids]) for name, ids in example.read_samples(Path(command[1]), tokenizer, 999)[0].items()
    }
    assert tuned(**sample).loss < model(**sample).loss - 0.5
    assert tuned.config.use_cache and tuned.config.packed_weights is None
    assert (output / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert (output / "modeling_gpt_oss.py").exists() and (output / "checkpoints" / "checkpoint-5").exists()
