"""A tokenizer in one form, however the caller gave it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from stoker.columns import Ragged, offsets_of
from stoker.errors import require
from stoker.storage.files import digest


class Tokenizer:
    def __init__(self, reference: Any) -> None:
        self.reference = reference
        self.digest = digest(reference.to_str().encode())
        self.vocabulary_size: int = reference.get_vocab_size()

    def encode(self, texts: Sequence[str]) -> Ragged:
        ids = [encoding.ids for encoding in self.reference.encode_batch_fast(texts)]
        offsets = offsets_of([len(row) for row in ids])
        return Ragged(np.fromiter(chain.from_iterable(ids), np.int32, offsets[-1]), offsets)


@cache
def load_tokenizer(source: Any) -> Tokenizer:
    library = require("tokenizers", "tokenize").Tokenizer
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        path = os.path.join(path, "tokenizer.json") if os.path.isdir(path) else path
        return Tokenizer(
            library.from_file(path) if os.path.exists(path) else library.from_pretrained(path)
        )
    return Tokenizer(getattr(source, "backend_tokenizer", source))
