"""The files beside the weights: tokenizer, chat template, processor, generation config and licences.

No Python file comes along, and no reference to one: who trusts a converted folder trusts only this package's code.
"""

import json
import warnings
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from .checkpoint import Checkpoint
from .layouts.gpt_oss_original import GPT_OSS_ORIGINAL
from .layouts.layout import Values
from .reader import noting_faults
from .source import LICENCE_WORDS, MAX_TABLE_BYTES, Source
from .vocabularies import (
    PANGU_SPECIAL_TOKENS,
    TEKKEN_SPECIAL_TOKENS,
    pangu_tokenizer,
    tekken_tokenizer,
    use_tekken_splitting,
)

# Parsed JSON, text or bytes, by file name.
Files = dict[str, Any]

SETTINGS, VOCABULARY, SOURCE_CARD = "tokenizer_config.json", "tokenizer.json", "SOURCE_README.md"
VOCABULARY_FILES = (VOCABULARY, "tokenizer.model", "tekken.json", "vocab.json", "merges.txt")
TOKENIZER_FILES = (*VOCABULARY_FILES, SETTINGS, "special_tokens_map.json", "added_tokens.json")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
OTHER_FILES = ("chat_template.jinja", "chat_template.json", "generation_config.json")
STANDARD_TOKENIZER = "PreTrainedTokenizerFast"
# The classes of Transformers that stand in for those of Mobius's own code.
MOBIUS_PROCESSORS = {
    "processor_class": "Qwen3VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "video_processor_type": "Qwen3VLVideoProcessor",
}


def companion_source(checkpoint: Checkpoint) -> Source:
    """gpt-oss's `original/` has no such files, but the repository around it has."""
    folder = checkpoint.source.folder
    is_nested = checkpoint.layout is GPT_OSS_ORIGINAL and folder.name == "original"
    return Source(folder.parent) if is_nested and (folder.parent / SETTINGS).exists() else checkpoint.source


def _read(source: Source, name: str) -> Any:
    if name.endswith(".json"):
        return source.read_json(name, MAX_TABLE_BYTES) if name in VOCABULARY_FILES else source.read_json(name)
    path = source.path(name)
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(f"{path} has {path.stat().st_size:,} bytes; such a file may have at most {MAX_TABLE_BYTES:,}.")
    if not name.endswith((".jinja", "merges.txt")):
        return path.read_bytes()
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be UTF-8 text: {error}") from error


def _is_licence(path: Path) -> bool:
    is_document = path.suffix.lower() in ("", ".md", ".txt", ".rst", ".pdf", ".html") or path.suffix[1:].isdigit()
    return is_document and not path.is_dir() and any(word in path.name.lower() for word in LICENCE_WORDS)


def _standardise_tokenizer(files: Files, source: Source) -> None:
    settings = files.get(SETTINGS, {})
    code = settings.get("auto_map")  # Older files have the tokenizer's entry alone, as a list.
    has_own_code = bool(code.get("AutoTokenizer") if isinstance(code, dict) else code)
    if settings.get("tokenizer_class") == "PanguTokenizer" and "tokenizer.model" in files:
        settings = PANGU_SPECIAL_TOKENS | files.get("special_tokens_map.json", {}) | settings
        files[VOCABULARY] = json.loads(pangu_tokenizer(source.path("tokenizer.model"), settings).to_str())
        # The publisher's class ignores these; a standard one would act on them.
        settings = {key: value for key, value in settings.items() if key not in ("add_prefix_space", "legacy")}
    elif "tekken.json" in files and VOCABULARY not in files:
        files[VOCABULARY] = json.loads(tekken_tokenizer(source.path("tekken.json")).to_str())
        settings = TEKKEN_SPECIAL_TOKENS | settings
    elif not has_own_code or not has_tokenizer(files):
        if "tekken.json" in files:
            use_tekken_splitting(files[VOCABULARY], files["tekken.json"])
        return
    elif VOCABULARY in files:
        warnings.warn(f"The tokenizer's own code is left behind: ids come from {VOCABULARY} alone.", stacklevel=2)
    else:
        warnings.warn("The tokenizer works only with the source's own code, so it is left behind.", stacklevel=2)
        for name in TOKENIZER_FILES:
            files.pop(name, None)
        return
    names = {"tokenizer_class": STANDARD_TOKENIZER, "model_input_names": ["input_ids", "attention_mask"]}
    files[SETTINGS] = settings | names


def _without_code(values: Values, stand_ins: dict[str, str]) -> Values:
    result = {}
    for key, value in values.items():
        if key in stand_ins and str(value).removesuffix("Fast") not in dir(transformers):
            value = stand_ins[key]
        if key != "auto_map":
            result[key] = _without_code(value, stand_ins) if key.endswith("_processor") and value else value
    return result


def _pixtral_processor(config: Any) -> Files:
    patch, name = config.vision_config.patch_size, {"processor_class": "PixtralProcessor"}
    images = {
        "patch_size": {"height": patch, "width": patch},
        "size": {"longest_edge": config.vision_config.image_size},
    }
    return {
        "processor_config.json": name | {"patch_size": patch, "spatial_merge_size": config.spatial_merge_size},
        "preprocessor_config.json": name | images | {"image_processor_type": "PixtralImageProcessor"},
    }


def read_companions(checkpoint: Checkpoint, faults: list[str]) -> Files:
    """The files as a converted folder holds them. Adds to `faults` those that cannot be read."""
    source, known = companion_source(checkpoint), len(faults)
    templates = sorted(source.folder.glob("additional_chat_templates/*.jinja"))
    found = [*templates, *filter(_is_licence, sorted(source.folder.iterdir()))]
    names = [
        *TOKENIZER_FILES,
        *PROCESSOR_FILES,
        *OTHER_FILES,
        *(str(path.relative_to(source.folder)) for path in found),
    ]
    origins = {name: name for name in names} | {SOURCE_CARD: SOURCE_CARD if source.has(SOURCE_CARD) else "README.md"}
    files: Files = {}
    for name, origin in origins.items():
        if source.has(origin):
            with noting_faults(faults):
                files[name] = _read(source, origin)
    if len(faults) > known:
        return files

    try:
        _standardise_tokenizer(files, source)
        if VOCABULARY in files:
            Tokenizer.from_str(json.dumps(files[VOCABULARY]))
    except Exception as error:  # The tokenizer libraries raise plain exceptions.
        faults.append(f"The tokenizer in {source.folder} cannot be read: {' '.join(str(error).split())}")
    stand_ins = MOBIUS_PROCESSORS if checkpoint.family == "Intern-S2-Mobius" else {}
    for name in files.keys() & {SETTINGS, *PROCESSOR_FILES}:
        files[name] = _without_code(files[name], stand_ins)
    if checkpoint.family == "Mistral3" and VOCABULARY in files and not files.keys() & PROCESSOR_FILES:
        files |= _pixtral_processor(checkpoint.config)
    if not has_chat_template(files) and isinstance(files.get("chat_template.json", {}).get("chat_template"), str):
        files["chat_template.jinja"] = files.pop("chat_template.json")["chat_template"]  # Tokenizers read only this.
    return files


def has_tokenizer(files: Files) -> bool:
    return any(name in files for name in VOCABULARY_FILES)


def has_chat_template(files: Files) -> bool:
    return "chat_template.jinja" in files or bool(files.get(SETTINGS, {}).get("chat_template"))


def write_companions(folder: Path, files: Files) -> None:
    for name, content in files.items():
        if isinstance(content, dict):
            content = json.dumps(content, ensure_ascii=False, indent=None if name in VOCABULARY_FILES else 2) + "\n"
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
