"""Loads a tokenizer into one form, however the caller gave it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, get_args

from stoker.errors import DataError, OptionError, SourceNotFoundError, check_choice, require
from stoker.tokenizing.encoder import PROBE, Encoder, is_text_error
from stoker.tokenizing.json_encoder import Backend, json_encoder
from stoker.tokenizing.object_encoders import PythonEncoder, TiktokenEncoder
from stoker.tokenizing.pretrained import download, named_templates, read_folder, read_text


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """A tokenizer with its settings. It pickles whole, so a worker needs no files or network."""

    name: str  # For messages and `Dataset.config`. It is not part of the identity.
    encoder: Encoder
    digest: str  # The encoder's hash. In a node that reads chats, it also covers the template.
    named_tokens: Mapping[str, str] = field(default_factory=dict)  # Such as "eos_token".
    templates: Mapping[str, str] = field(default_factory=dict)  # The chat templates by name.


def load_tokenizer(source: Any, backend: Backend = "auto") -> Tokenizer:
    """Loads a Hub name, a folder, a tokenizer.json, or another library's tokenizer object."""
    check_choice("backend", backend, get_args(Backend))
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, str | os.PathLike):
        return _from_name(source, backend)
    if hasattr(source, "special_tokens_map"):
        return _from_transformers(source, backend)
    if hasattr(source, "to_str"):
        # The classes of `tokenizers.implementations` lack this attribute.
        split_special = getattr(source, "encode_special_tokens", False)
        encoder: Encoder = json_encoder(source.to_str(), split_special, backend)
        return Tokenizer(type(source).__name__, encoder, encoder.digest)
    if hasattr(source, "encode_to_numpy"):
        _check_own_backend(source, backend)
        encoder = TiktokenEncoder(source)
        named = {"eos_token": "<|endoftext|>"} if "<|endoftext|>" in encoder.special_ids else {}
        return Tokenizer(source.name, encoder, encoder.digest, named)
    raise OptionError(
        "The tokenizer must be a name on the Hugging Face Hub, a folder, a tokenizer.json, or an "
        f"object of tokenizers, transformers or tiktoken, not {type(source).__name__}."
    )


def _check_own_backend(source: Any, backend: Backend) -> None:
    if backend != "auto":
        raise OptionError(
            f"{type(source).__name__} runs only in its own library. Leave out backend={backend!r}."
        )


def _from_name(source: str | os.PathLike[str], backend: Backend) -> Tokenizer:
    name = os.fspath(source)
    path = Path(name).expanduser()
    if name and path.is_dir():
        return _from_folder(name, path, backend, os.fspath(path))
    if path.is_file():
        try:
            encoder = json_encoder(read_text(path), False, backend)
        except DataError as error:
            error.add_note(f"It was read from {path}.")
            raise
        return Tokenizer(name, encoder, encoder.digest)
    if not isinstance(source, str) or name.startswith((".", "/", "~")) or name.endswith(".json"):
        raise SourceNotFoundError(f"There is no tokenizer at {name}.")
    return _from_hub(name, backend)


@lru_cache(4)
def _from_hub(name: str, backend: Backend) -> Tokenizer:
    model, _, revision = name.partition("@")
    folder = download(model, revision or None)
    return _from_folder(name, folder, backend, model, revision or None)


def _from_folder(
    name: str, folder: Path, backend: Backend, location: str, revision: str | None = None
) -> Tokenizer:
    """Reads a folder, or else lets transformers load the same tokenizer from `location`."""
    if (found := read_folder(folder)) is not None:
        encoder = json_encoder(found.serialized, False, backend)
        return Tokenizer(name, encoder, encoder.digest, found.named_tokens, found.templates)
    auto = require("transformers", "tokenize").AutoTokenizer
    try:
        loaded = auto.from_pretrained(location, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise OptionError(
            f"transformers could not load a tokenizer from {name}. Stoker never runs a model's "
            f"own code; if this one needs that, load it yourself and pass the object. {error}"
        ) from error
    return _from_transformers(loaded, backend, name)


def _from_transformers(source: Any, backend: Backend, name: str = "") -> Tokenizer:
    encoder: Encoder | None = None
    if (inner := getattr(source, "backend_tokenizer", None)) is not None:
        encoder = json_encoder(inner.to_str(), bool(source.split_special_tokens), backend)
    if encoder is None or not _gives_same_ids(source, encoder):
        _check_own_backend(source, backend)
        encoder = PythonEncoder(source)
    named = {key: str(token) for key, token in source.special_tokens_map.items()}
    named = {key: token for key, token in named.items() if key.endswith("_token")}
    name = name or source.name_or_path or type(source).__name__
    return Tokenizer(name, encoder, encoder.digest, named, named_templates(source.chat_template))


def _gives_same_ids(source: Any, encoder: Encoder) -> bool:
    """Whether a transformers class adds no steps of its own to its tokenizer.json."""
    try:
        expected = source.encode(PROBE, verbose=False)
    except BaseException as error:
        if not is_text_error(error):
            raise
        return True  # A small vocabulary without an unknown token cannot encode the probe.
    return bool(encoder.add_special(encoder.encode([PROBE])[0]).values.tolist() == expected)
