"""`fleetlm chat`."""

import io
import re
from types import SimpleNamespace

import pytest
import torch
from tokenizers import decoders
from transformers import AutoTokenizer, GenerationConfig

from fleetlm.commands import chat
from tests.cases import ARCHITECTURES, REFERENCE, load_expected, load_model
from tests.conversion.folders import add_tokenizer, as_words, copy_case, editing_json

GREEDY = ("--temperature", 0, "--dtype", "float32", "--device", "cpu")


def without_stop_tokens(folder):
    with editing_json(folder / "generation_config.json") as settings:
        settings["eos_token_id"] = []
    return folder


@pytest.fixture
def folder(tmp_path):
    return without_stop_tokens(add_tokenizer(copy_case("minicpm-dense", tmp_path / "model")))


def continuation(ids, count):
    ids = torch.tensor([ids])
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False}
    return load_model("minicpm-dense").generate(ids, **options)[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("case", ARCHITECTURES)
def test_prompt_is_continued_as_the_authors_model_does_by_our_classes(case, tmp_path, command, monkeypatch):
    folder = without_stop_tokens(add_tokenizer(copy_case(case, tmp_path / "model"), chat_template=None))
    (folder / "custom_generate").mkdir()
    for name in ("foreign.py", "custom_generate/generate.py"):
        (folder / name).write_text("raise SystemExit('code of the checkpoint ran')")
    with editing_json(folder / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "foreign.Config", "AutoModelForCausalLM": "foreign.Model"}
    with editing_json(folder / "tokenizer_config.json") as settings:
        settings["auto_map"] = {"AutoTokenizer": ["foreign.Tokenizer", None]}
    loaded = []
    monkeypatch.setattr(chat, "load", lambda arguments, load=chat.load: loaded.append(load(arguments)) or loaded[0])

    inputs, expected = load_expected(case)
    prompt = inputs["input_ids"][0][inputs["attention_mask"][0] == 1]
    status, out, err = command("chat", folder, "--prompt", as_words(prompt), "--max-new-tokens", 16, *GREEDY)
    assert (status, out.strip()) == (0, as_words(expected["greedy_ids"][0, -16:]))
    assert re.search(r"\[16 tokens, \d+\.\d tokens/s", err)
    assert type(loaded[0][0]).__module__.startswith("fleetlm.")


def test_conversation_remembers_until_it_is_cleared(folder, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffw30 w31\r\n\nw40\n/clear\nw40\n/exit\nw50\n"))
    status, out, _ = command("chat", folder, "--system", "w99", "--max-new-tokens", 5, *GREEDY)
    asked = [20, 99, 21, 30, 31, 22]
    first = continuation(asked, 5)
    second, afresh = continuation([*asked, *first, 21, 40, 22], 5), continuation([20, 99, 21, 40, 22], 5)
    assert second != afresh
    assert (status, out.splitlines()) == (0, [as_words(ids) for ids in (first, second, afresh)])


def test_answer_ends_at_the_tokenizers_stop_token(folder, command):
    ids = continuation([21, 30, 22], 8)
    with editing_json(folder / "tokenizer_config.json") as settings:
        settings["eos_token"] = as_words(ids[3:4])
    _, out, _ = command("chat", folder, "--prompt", "w30", "--max-new-tokens", 8, *GREEDY)
    assert out.strip() == as_words(ids[: ids.index(ids[3])])


def test_interrupted_turn_is_forgotten_and_only_the_final_channel_remembered(folder, command, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|channel|>", "final", "<|message|>"], special_tokens=True)
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    reply, prompts = tokenizer("w50 <|channel|>final<|message|> w60", return_tensors="pt")["input_ids"], []

    def generate(ids, streamer, **options):
        prompts.append(ids[0].tolist())
        if len(prompts) == 1:
            raise KeyboardInterrupt
        streamer.put(ids)
        streamer.put(reply[0])
        streamer.end()
        return torch.cat([ids, reply], dim=1)

    model = SimpleNamespace(generate=generate, generation_config=GenerationConfig(), device="cpu")
    monkeypatch.setattr(chat, "load", lambda arguments: (model, tokenizer))
    monkeypatch.setattr("sys.stdin", io.StringIO("w30\nw31\nw32\n"))
    status, out, _ = command("chat", folder)
    assert status == 0 and "w50<|channel|>final<|message|>w60" in out
    assert prompts[1:] == [[21, 31, 22], [21, 31, 22, 60, 21, 32, 22]]


def test_sampling_follows_the_seed(folder, command):
    options = ("--prompt", "w30", "--max-new-tokens", 8, "--temperature", 2)
    first, again, other = (command("chat", folder, *options, "--seed", seed).out for seed in (1, 1, 2))
    assert first == again != other


def test_what_cannot_chat_is_explained(folder, command):
    for arguments, message in [
        ((REFERENCE / "minicpm-dense",), "has no tokenizer"),
        ((REFERENCE / "gpt-oss-mxfp4" / "original",), "Run `fleetlm convert`"),
        ((folder, "--temperature", "nan"), "`--temperature`"),
        ((folder, "--prompt", " "), "`--prompt` is empty"),
        ((folder, "--prompt", "w30 " * 5000), "max_position_embeddings"),
    ]:
        status, _, err = command("chat", *arguments)
        assert status == 1 and message in err and "Traceback" not in err
