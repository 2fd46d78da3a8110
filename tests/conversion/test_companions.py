"""Tokenizers, chat templates, processors, generation configs, licences and the model card."""

import base64
import io
import json
import random
import re

import pytest
import sentencepiece
import torch
from transformers import AutoTokenizer, GenerationConfig, PixtralImageProcessorPil

from fleetlm.conversion_scripts.convert import convert
from tests.cases import REFERENCE
from tests.conversion.folders import CHAT_TEMPLATE, add_tokenizer, copy_case, editing_json, read_json

MARKS = ["[unused9]", "[unused10]", "[unused16]", "[unused17]", "<|User|>:"]
COLON = "\N{FULLWIDTH COLON}"
WORDS = [
    *("the", "The", "THE", "quick", "Brown", "fox", "camelCase", "HTTPServer", "naïve", "2025", "3.14", "100000"),
    *("你好", "世界", "盘古", "大模型", "用户", "助手", "工具", "系统", COLON, "。", ",", "!", "def f(x):", "\n", "\t"),
]
TURNS = (
    "{% for message in messages %}[unused9]{{ names[message.role] }}" + COLON + "{{ message.content }}[unused10]"
    "{% endfor %}{% if add_generation_prompt %}[unused9]助手" + COLON + "{% endif %}"
)
PANGU_TEMPLATE = "{% set names = {'system': '系统', 'user': '用户', 'assistant': '助手', 'tool': '工具'} %}" + TURNS
CONVERSATION = [
    {"role": "system", "content": ""},
    {"role": "user", "content": " The quick 盘古, 2025!"},
    {"role": "assistant", "content": "[unused16] THE fox\n3.14 [unused17]你好。"},
    {"role": "tool", "content": '{"camelCase": 100000}'},
]
TEKKEN_PATTERN = r"\p{Lu}*\p{Ll}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+|\p{L}+"
TEKKEN_SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]


def random_texts(count, words, seed):
    generator = random.Random(seed)
    spaces = ["", " ", " ", "  "]
    return [
        "".join(generator.choice(spaces) + generator.choice(words) for _ in range(generator.randint(1, 12)))
        for _ in range(count)
    ]


def add_pangu_tokenizer(folder, **options):
    """Trains a small SentencePiece model, and sets it up as openPangu's is."""
    model = io.BytesIO()
    defaults = {"model_type": "bpe", "byte_fallback": True, "split_digits": True, "remove_extra_whitespaces": False}
    defaults |= {"normalization_rule_name": "identity", "user_defined_symbols": [*MARKS, "大模型"]}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(random_texts(400, WORDS, seed=0)),
        model_writer=model,
        vocab_size=420,
        hard_vocab_limit=False,
        num_threads=1,
        minloglevel=2,
        **defaults | options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    added = {original.piece_to_id(token): token for token in ["<unk>", "<s>", "</s>", *MARKS]}
    with editing_json(folder / "tokenizer_config.json") as settings:
        settings["added_tokens_decoder"] = {
            i: {"content": t, "special": True, "normalized": False} for i, t in added.items()
        }
        settings["auto_map"] = {"AutoTokenizer": ["tokenization_openpangu.PanguTokenizer", None]}
        settings |= {"tokenizer_class": "PanguTokenizer", "add_bos_token": True, "add_prefix_space": True}
        settings |= {"bos_token": "<s>", "eos_token": "[unused10]", "pad_token": "<unk>", "unk_token": "<unk>"}
        settings |= {"legacy": True, "clean_up_tokenization_spaces": False, "chat_template": PANGU_TEMPLATE}
    return original


def publishers_ids(original, text):
    """openPangu's class cuts at the added tokens and encodes each piece between them by itself."""
    pieces = re.split(f"({'|'.join(map(re.escape, ['<unk>', '<s>', '</s>', *MARKS]))})", text)
    encoded = ([original.piece_to_id(p)] if index % 2 else original.encode(p) for index, p in enumerate(pieces))
    return [token for ids in encoded for token in ids]


@pytest.mark.parametrize(
    "options",
    [{}, {"add_dummy_prefix": False}, {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}],
    ids=["prefix", "no-prefix", "normalising"],
)
def test_openpangu_tokenizer_keeps_its_ids_without_its_code(options, tmp_path):
    source = copy_case("openpangu-embedded", tmp_path / "source")
    original = add_pangu_tokenizer(source, **options)
    converted = AutoTokenizer.from_pretrained(convert(source, tmp_path / "out"), trust_remote_code=False)
    converted.save_pretrained(tmp_path / "again")
    for tokenizer in (converted, AutoTokenizer.from_pretrained(tmp_path / "again", trust_remote_code=False)):
        for text in random_texts(200, [*WORDS, *MARKS, "</s>", "🙂", "龘", "Zebra", " "], seed=1):
            ids = publishers_ids(original, text)
            assert tokenizer(text)["input_ids"] == [1, *ids], text
            if "normalization_rule_name" not in options:
                assert tokenizer.decode(ids) == text
        chat = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True, tokenize=False)
        assert chat.startswith(f"[unused9]系统{COLON}[unused10][unused9]用户")
        ids = tokenizer.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]
        assert ids == publishers_ids(original, chat)
        assert (tokenizer.eos_token_id, tokenizer.pad_token_id) == (original.piece_to_id("[unused10]"), 0)
        assert list(tokenizer("fox")) == ["input_ids", "attention_mask"]


def test_openpangu_tokenizer_with_other_ids_than_its_config_is_refused(tmp_path, refusal):
    source = copy_case("openpangu-embedded", tmp_path / "source")
    add_pangu_tokenizer(source)
    with editing_json(source / "tokenizer_config.json") as settings:
        settings["added_tokens_decoder"]["99"] = {"content": "[unused9]", "special": True}
    assert "tokenizer_config.json says 99" in refusal(source)


def add_tekken(folder):
    tokens = [*(bytes([value]) for value in range(256)), b"ab", b"bC", b"12"]
    with editing_json(folder / "tekken.json") as tekken:
        tekken["config"] = {"pattern": TEKKEN_PATTERN, "default_vocab_size": 267, "default_num_special_tokens": 8}
        tekken["vocab"] = [{"rank": i, "token_bytes": base64.b64encode(t).decode()} for i, t in enumerate(tokens)]
        tekken["special_tokens"] = [{"rank": i, "token_str": t} for i, t in enumerate(TEKKEN_SPECIALS)]


@pytest.mark.filterwarnings("ignore:.*no chat template")
def test_tekken_becomes_a_standard_tokenizer_with_a_processor(tmp_path):
    source = copy_case("mistral3-image/consolidated", tmp_path / "source")
    add_tekken(source)
    folder = convert(source, tmp_path / "out")
    text, ids = "[INST]ab bCd12", [1, 3, 8 + 256, *(8 + byte for byte in b" bCd12")]
    assert AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(text)["input_ids"] == ids
    assert read_json(folder / "processor_config.json")["spatial_merge_size"] == 2
    images = PixtralImageProcessorPil.from_pretrained(folder)(torch.zeros(3, 280, 560, dtype=torch.uint8).numpy())
    assert list(images["image_sizes"][0]) == [70, 140]

    # Where tokenizer.json splits words otherwise than tekken.json, the latter is what the model was trained with.
    with editing_json(folder / "tokenizer.json") as tokenizer:
        tokenizer["pre_tokenizer"]["pretokenizers"][0]["pattern"] = {"Regex": r"\w+|\s+"}
    assert AutoTokenizer.from_pretrained(folder, trust_remote_code=False)(text)["input_ids"] != ids
    mended = convert(folder, tmp_path / "mended")
    assert AutoTokenizer.from_pretrained(mended, trust_remote_code=False)(text)["input_ids"] == ids


def test_settings_licences_and_card_come_along(tmp_path):
    source = add_tokenizer(copy_case("mobius-text", tmp_path / "<img src=x>\n# `source`"), chat_template=None)
    documents = {"LICENSE": b"terms \xa9", "Open Source Software Notice": b"notice", "USAGE_POLICY": b"policy"}
    for name, data in (documents | {"README.md": b"their card", "notes.txt": b"other"}).items():
        (source / name).write_bytes(data)
    (source / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    GenerationConfig(do_sample=True, top_p=0.8, eos_token_id=[2, 7]).save_pretrained(source)
    with editing_json(source / "preprocessor_config.json") as settings:
        settings |= {"processor_class": "InternS2MobiusProcessor", "auto_map": {"AutoProcessor": "theirs.Processor"}}
        settings |= {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4}

    first = convert(source, tmp_path / "first")
    assert '\n    "<img src=x>\\n# `source`"\n' in (first / "README.md").read_text()
    for folder in (first, convert(first, tmp_path / "second")):
        for name, data in (documents | {"SOURCE_README.md": b"their card"}).items():
            assert (folder / name).read_bytes() == data
        assert not (folder / "notes.txt").exists()
        assert read_json(folder / "generation_config.json") == read_json(source / "generation_config.json")
        assert AutoTokenizer.from_pretrained(folder).chat_template == CHAT_TEMPLATE
        kept = {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4}
        assert read_json(folder / "preprocessor_config.json") == kept | {"processor_class": "Qwen3VLProcessor"}


def test_source_without_a_tokenizer_only_gets_a_warning(tmp_path, command):
    status, _, err = command("convert", REFERENCE / "minicpm-dense", tmp_path / "out")
    assert status == 0 and "warning: minicpm-dense has no tokenizer" in err


def test_tokenizer_that_is_only_code_is_left_behind(tmp_path, command):
    source = copy_case("mobius-text", tmp_path / "source")
    (source / "vocab.json").write_text("{}")
    (source / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["theirs.Tokenizer", null]}}')
    status, _, err = command("convert", source, tmp_path / "out")
    assert status == 0 and "only with the source's own code" in err
    assert not (tmp_path / "out" / "tokenizer_config.json").exists()
