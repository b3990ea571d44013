"""Reads a tokenizer's folder as `AutoTokenizer` does, for the common cases.

Importing transformers takes several seconds. It is not needed if the folder's settings leave its
tokenizer.json as it is, or change it in a way that is known here.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from stoker.errors import DataError, SourceNotFoundError, require
from stoker.tokenizing.fast import is_plain_byte_level, pre_tokenizer_kind

_CONFIGS = ("tokenizer_config.json", "config.json", "special_tokens_map.json", "added_tokens.json")
_EXTRA_TEMPLATES = "additional_chat_templates/*.jinja"
_END = "<|endoftext|>"
_TOKEN_OPTIONS = ("content", "lstrip", "rstrip", "single_word", "normalized")


class _KnownClass(NamedTuple):
    # AutoTokenizer overrules the declared class for some types of model, but not for these.
    model_types: tuple[str | None, ...]
    default_tokens: Mapping[str, str]


_GENERIC = _KnownClass((None, "gpt2", "llama"), {})
_CLASSES = {
    "PreTrainedTokenizer": _GENERIC,
    "TokenizersBackend": _GENERIC,
    "GPT2Tokenizer": _KnownClass(
        (None, "gpt2", "gpt_neo", "gptj", "llama"),
        {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    ),
    "Qwen2Tokenizer": _KnownClass(
        (None, "qwen2", "qwen3"), {"eos_token": _END, "pad_token": _END, "unk_token": _END}
    ),
}
# The settings that do not affect the ids, or are checked below. Any other must be switched off.
_KNOWN_SETTINGS = {
    *("added_tokens_decoder", "additional_special_tokens", "backend", "chat_template"),
    *("clean_up_tokenization_spaces", "errors", "extra_special_tokens", "is_local"),
    *("local_files_only", "max_length", "model_input_names", "model_max_length", "name_or_path"),
    *("padding_side", "tokenizer_class", "truncation_side", "truncation_strategy", "vocab_size"),
}


class Pretrained(NamedTuple):
    """The contents of a tokenizer's folder."""

    serialized: str  # The text of a tokenizer.json.
    named_tokens: dict[str, str]  # For example, {"eos_token": "</s>"}.
    templates: dict[str, str]


def download(name: str, revision: str | None) -> Path:
    """Returns the folder in the Hub's cache that has a model's tokenizer files."""
    hub = require("huggingface_hub", "tokenize")

    class Silent(require("tqdm", "tokenize").tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    patterns = ["tokenizer.json", "chat_template.jinja", _EXTRA_TEMPLATES, *_CONFIGS]
    try:
        folder = hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, tqdm_class=Silent
        )
    except (OSError, ValueError) as error:
        raise SourceNotFoundError(
            f"The tokenizer {name!r} is not a file or a folder, and the Hugging Face Hub did not "
            f"provide it: {error}"
        ) from error
    return Path(folder)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except FileNotFoundError:
        raise SourceNotFoundError(f"There is no file {path}.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Pass the folder that holds it.") from None


def _parse(text: str, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise DataError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise DataError(f"{path} does not hold a JSON object.")
    return value


def named_templates(templates: Any) -> dict[str, str]:
    """Converts any form of the setting "chat_template" to a dict of templates by name."""
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return {"default": templates} if isinstance(templates, str) else dict(templates or {})


def read_folder(folder: Path) -> Pretrained | None:
    """Reads a tokenizer's folder. The result is None if only transformers can interpret it."""
    path = folder / "tokenizer.json"
    if not path.is_file():
        return None
    config, model, token_map, legacy_tokens = (
        _parse(read_text(folder / name), folder / name) if (folder / name).is_file() else {}
        for name in _CONFIGS
    )
    model_type = model.get("model_type")
    implied = {None: "TokenizersBackend", "gpt2": "GPT2Tokenizer"}.get(model_type, "")
    class_name = config.get("tokenizer_class") or model.get("tokenizer_class") or implied
    class_name = class_name.removesuffix("Fast")
    known = _CLASSES.get(class_name)
    if known is None or model_type not in known.model_types:
        return None
    if "added_tokens_decoder" not in config:
        if legacy_tokens or any(isinstance(token, dict) for token in token_map.values()):
            return None
        config |= token_map
    settings = {**known.default_tokens, **config}
    named = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }
    if any(value for key, value in settings.items() if key not in {*_KNOWN_SETTINGS, *named}):
        return None
    serialized = read_text(path)
    spec = _parse(serialized, path)
    if "model" not in spec or not _has_same_added_tokens(spec, config, named):
        return None
    if known is not _GENERIC:
        # These classes keep only the file's vocabulary, and bring their own pipeline.
        kind = pre_tokenizer_kind(spec.get("pre_tokenizer"))
        if not is_plain_byte_level(spec) or spec["model"].get("ignore_merges"):
            return None
        pipeline = class_name, kind, spec.get("normalizer") is not None
        if pipeline == ("GPT2Tokenizer", "digits", False):
            spec["pre_tokenizer"] = spec["pre_tokenizer"]["pretokenizers"][1]
            serialized = json.dumps(spec)
        elif pipeline not in [("GPT2Tokenizer", "gpt2", False), ("Qwen2Tokenizer", "qwen2", True)]:
            return None
    templates = {file.stem: read_text(file) for file in folder.glob(_EXTRA_TEMPLATES)}
    if (folder / "chat_template.jinja").is_file():
        templates["default"] = read_text(folder / "chat_template.jinja")
    return Pretrained(serialized, named, templates or named_templates(config.get("chat_template")))


def _has_same_added_tokens(
    spec: Mapping[str, Any], config: Mapping[str, Any], named: Mapping[str, str]
) -> bool:
    """Whether the settings add no token to the tokenizer.json, and change none of its tokens."""

    def options(token: Mapping[str, Any]) -> list[Any]:
        return [token.get(option) for option in _TOKEN_OPTIONS]

    added = spec.get("added_tokens") or []
    declared = config.get("added_tokens_decoder")
    if declared is not None and {str(token["id"]): options(token) for token in added} != {
        number: options(token) for number, token in declared.items()
    }:
        return False
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    contents = [token["content"] for token in added]
    return isinstance(extra, list) and all(token in contents for token in [*named.values(), *extra])
