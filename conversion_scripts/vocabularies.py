"""Builds standard tokenizers from those that need the publisher's code: openPangu's and Mistral's Tekken."""

import re
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]
from tokenizers import AddedToken, Regex, Tokenizer, decoders, processors
from transformers.convert_slow_tokenizer import SpmConverter
from transformers.integrations.mistral.tokenizer import MistralConverter

Values = dict[str, Any]

PANGU_SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
TEKKEN_SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
PROBES = ("Hello, wORLD: 12345 and 3.14!", "你好世界。盘古 2025 年", "  two  spaces\n\tand a line ", "naïve ﬁ 🙂")


def _frame(tokenizer: Tokenizer, first: str | None, last: str | None) -> None:
    """Puts `first` before a text or a pair of texts, and `last` after it."""
    ends = {role: token for role, token in (("first", first), ("last", last)) if token}
    before, after = ([role] if role in ends else [] for role in ("first", "last"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", "$B", *after],
        special_tokens=[
            {"id": role, "ids": [tokenizer.token_to_id(token)], "tokens": [token]} for role, token in ends.items()
        ],
    )


def _text_of(token: str | Values) -> str:
    return token["content"] if isinstance(token, dict) else token


def pangu_tokenizer(model_file: Path, settings: Values) -> Tokenizer:
    """The publisher's class cuts the text at added tokens and gives each piece to SentencePiece by itself.

    A model with a dummy prefix therefore puts a space after every special token, whatever `add_prefix_space` says.
    """
    original = SentencePieceProcessor(model_file=str(model_file))
    proto = ModelProto.FromString(original.serialized_model_proto())
    is_bpe = proto.trainer_spec.model_type == TrainerSpec.BPE
    scored = [(piece.piece, piece.score) for piece in proto.pieces]
    vocabulary = {piece: index for index, (piece, _) in enumerate(scored)} if is_bpe else scored
    tokenizer = SpmConverter.build_tokenizer_from_spm_proto(proto, vocabulary, legacy=True)
    for text in PROBES:
        if tokenizer.encode(text).ids != original.encode(text):
            raise ValueError(f"no standard tokenizer gives the same ids for {text!r}")

    for index, token in sorted(
        (int(index), token) for index, token in settings.get("added_tokens_decoder", {}).items()
    ):
        tokenizer.add_tokens([AddedToken(**token | {"normalized": False})])
        if (found := tokenizer.token_to_id(token["content"])) != index:
            raise ValueError(f"{token['content']!r} has the id {found}, but tokenizer_config.json says {index}")
    named = {role: _text_of(settings.get(role) or default) for role, default in PANGU_SPECIAL_TOKENS.items()}
    tokenizer.add_special_tokens(list(named.values()))
    adds_first = str(settings.get("add_bos_token", True)).lower() == "true"
    last = named["eos_token"] if settings.get("add_eos_token") else None
    _frame(tokenizer, original.id_to_piece(original.bos_id()) if adds_first else None, last)
    if proto.normalizer_spec.add_dummy_prefix:
        added = "|".join(re.escape(token.content) for token in tokenizer.get_added_tokens_decoder().values())
        tokenizer.decoder = decoders.Sequence([tokenizer.decoder, decoders.Replace(Regex(f"(?<={added}) "), "")])
    return tokenizer


def tekken_tokenizer(tekken_file: Path) -> Tokenizer:
    tokenizer = MistralConverter(str(tekken_file)).converted()
    _frame(tokenizer, TEKKEN_SPECIAL_TOKENS["bos_token"], None)
    return tokenizer


def use_tekken_splitting(tokenizer: Values, tekken: Values) -> None:
    """Some of Mistral's tokenizer.json files split words by another pattern than the model was trained with."""
    for step in (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", []):
        if step["type"] == "Split":
            step["pattern"] = {"Regex": tekken["config"]["pattern"]}
