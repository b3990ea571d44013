"""The encoders for tokenizers that no tokenizer.json describes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ragged, offsets_of
from stoker.errors import OptionError, require
from stoker.storage.files import digest
from stoker.tokenizing.encoder import PROBE, Encoder, Ids, overlapping_bytes, ragged_ids


class TiktokenEncoder(Encoder):
    """Encodes with a `tiktoken.Encoding`. Special tokens in the text get their own ids."""

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding
        # An encoding has no public way to give its pattern and its ranks.
        ranks, pattern = encoding._mergeable_ranks, encoding._pat_str
        self.special_ids = dict(encoding._special_tokens)
        self._arguments = pattern, ranks, self.special_ids
        self.vocabulary_size = encoding.n_vocab
        tokens = [b""] * self.vocabulary_size
        for token, number in ranks.items():
            tokens[number] = token
        for name, number in self.special_ids.items():
            tokens[number] = name.encode()
        self._token_sizes = np.array(list(map(len, tokens)), "<i8")
        settings = json.dumps([pattern, self.special_ids], sort_keys=True).encode()
        self.digest = digest(settings, b"".join(tokens), self._token_sizes.tobytes())

    def __reduce__(self) -> tuple[Any, ...]:
        # An encoding that tiktoken knows pickles as its name, and would be downloaded again.
        return _rebuild_tiktoken, self._arguments

    def encode_batch(self, texts: Sequence[str]) -> Ragged:
        rows = [self._encoding.encode_to_numpy(text, allowed_special="all") for text in texts]
        values = np.concatenate([np.empty(0, np.uint32), *rows]).view(np.int32)
        return Ragged(values, offsets_of(list(map(len, rows))))

    def overlaps(self, text: str, ids: Ids, spans: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
        marked = overlapping_bytes(text, self._token_sizes[ids], spans)
        if marked is None:
            raise OptionError("This encoding's pattern skips text, so it cannot be given labels.")
        return marked


def _rebuild_tiktoken(pattern: str, ranks: Any, special: Any) -> TiktokenEncoder:
    encoding = require("tiktoken", "tokenize").Encoding(
        "stoker", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special
    )
    return TiktokenEncoder(encoding)


class PythonEncoder(Encoder):
    """Calls the `encode` of a transformers tokenizer that is written in Python."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        vocabulary = tokenizer.get_vocab()
        self.vocabulary_size = max(vocabulary.values()) + 1
        names = tokenizer.all_special_tokens
        self.special_ids = {name: vocabulary[name] for name in names if name in vocabulary}
        # Its rules are code, so they enter the hash through their results.
        settings = [vocabulary, tokenizer.encode(PROBE, verbose=False)]
        self.digest = digest(json.dumps(settings, sort_keys=True).encode())

    def encode_batch(self, texts: Sequence[str]) -> Ragged:
        """Includes the special tokens, which such a tokenizer may add depending on the text."""
        return ragged_ids([self._tokenizer.encode(text, verbose=False) for text in texts])

    def overlaps(self, text: str, ids: Ids, spans: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
        raise OptionError(
            f"{type(self._tokenizer).__name__} does not say where its tokens are in the text, "
            "which labels need. Use a tokenizer that has a tokenizer.json."
        )
