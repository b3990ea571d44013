"""The encoder for a tokenizer that a tokenizer.json describes."""

from __future__ import annotations

import json
import logging
import threading
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
from cachetools import LRUCache, cached
from numpy.typing import NDArray

from stoker.columns import Ints, Ragged
from stoker.errors import DataError, MissingExtraError, OptionError, require
from stoker.storage.files import digest
from stoker.tokenizing.encoder import (
    PROBE,
    Encoder,
    Ids,
    overlapping,
    overlapping_bytes,
    ragged_ids,
)
from stoker.tokenizing.fast import (
    FastTokenizer,
    expects_fastokens,
    is_plain_byte_level,
    load_fastokens,
)

Backend: TypeAlias = Literal["auto", "tokenizers", "fastokens"]

log = logging.getLogger("stoker")


@cached(LRUCache(4), lock=threading.Lock())
def json_encoder(serialized: str, split_special: bool, backend: Backend) -> JsonEncoder:
    """Returns the encoder for the text of a tokenizer.json, which a process builds only once."""
    return JsonEncoder(serialized, split_special, backend)


class JsonEncoder(Encoder):
    """Encodes with `tokenizers`, or with `fastokens` where that gives the same ids."""

    def __init__(self, serialized: str, split_special: bool, backend: Backend) -> None:
        self._arguments = serialized, split_special, backend
        library = require("tokenizers", "tokenize")
        if not library.__version__.startswith("0."):
            raise MissingExtraError(
                f"tokenizers {library.__version__} has another interface than the 0.x releases, "
                "which this needs. Install Stoker with its 'tokenize' extra."
            )
        with _invalid_file():
            spec = json.loads(serialized)
            self._is_byte_level = is_plain_byte_level(spec)
        if spec["model"].get("dropout"):
            raise OptionError(
                "This tokenizer uses BPE dropout, so its ids would differ between runs. "
                "Set its model's dropout to None."
            )
        self._normalizes = spec.get("normalizer") is not None
        suits_fast = self._is_byte_level and expects_fastokens()
        wants_fast = backend == "fastokens" or (backend == "auto" and suits_fast)
        with ThreadPoolExecutor(1, "stoker-tokenizer") as pool:  # fastokens loads without the GIL.
            loading = pool.submit(load_fastokens, serialized, spec) if wants_fast else None
            with _invalid_file():
                self._reference = reference = library.Tokenizer.from_str(serialized)
            reference.encode_special_tokens = split_special
            reference.no_truncation()
            reference.no_padding()
            self.prefix, self.suffix = _surrounding_ids(reference)
            reference.post_processor = None  # Some of them also trim the tokens' offsets.
            self._added = added = dict(sorted(reference.get_added_tokens_decoder().items()))
            self.special_ids = {token.content: n for n, token in added.items() if token.special}
            vocabulary = spec["model"]["vocab"]
            ids = vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary))
            self.vocabulary_size = 1 + max([-1, *ids, *added])
            self.digest = self._digest(spec["model"])
        self._fast = None if loading is None else self._checked(loading, backend)
        self.backend = "tokenizers" if self._fast is None else "fastokens"
        if self._fast is not None:
            self.piece_characters = 1 << 18

    def __reduce__(self) -> tuple[Any, ...]:
        return json_encoder, self._arguments

    def _digest(self, model: Mapping[str, Any]) -> str:
        """Hashes what decides the ids, in a form that does not depend on the library's version."""
        options, reference = dict(model), self._reference
        vocabulary, merges = options.pop("vocab"), options.pop("merges", [])
        options["type"] = type(reference.model).__name__  # Old files leave it out.
        if isinstance(vocabulary, dict):
            tokens = sorted(vocabulary, key=vocabulary.__getitem__)
            numbers = np.array(sorted(vocabulary.values()), "<i8")
        else:  # Saving and loading can change the last digit of a Unigram model's scores.
            tokens = [token for token, _ in vocabulary]
            numbers = np.array([score for _, score in vocabulary], "<f4")
        added = [
            [number, token.content, token.lstrip, token.rstrip, token.single_word, token.normalized]
            for number, token in self._added.items()
        ]
        # The library writes these steps in one spelling, whichever the file has.
        steps = [
            None if step is None else json.loads(step.__getstate__())
            for step in (reference.normalizer, reference.pre_tokenizer)
        ]
        specials = [*self.special_ids] if reference.encode_special_tokens else []
        settings = _without_defaults([options, added, steps, self.prefix, self.suffix, specials])
        return digest(
            json.dumps(settings, sort_keys=True).encode(),
            "\0".join(tokens).encode(),
            numbers.tobytes(),
            "\0".join(
                pair if isinstance(pair, str) else " ".join(pair) for pair in merges
            ).encode(),
        )

    def _checked(self, loading: Future[Any], backend: Backend) -> FastTokenizer | None:
        """Returns the fast tokenizer if it has loaded and passes a first comparison."""
        try:
            fast = FastTokenizer(loading.result(), self._reference)
            added = [token.content for token in self._added.values()]
            if not fast.agrees_on(PROBE + " a ".join(added)):
                raise ValueError("its ids differ from those of tokenizers")
        except (ImportError, ValueError) as error:
            if backend == "auto":
                log.warning("Tokenizing is slower, because fastokens cannot be used: %s", error)
                return None
            if isinstance(error, ImportError):
                raise
            raise OptionError(
                f'fastokens cannot run this tokenizer: {error}. Leave out backend="fastokens".'
            ) from error
        return fast

    def encode_batch(self, texts: Sequence[str]) -> Ragged:
        if self._fast is not None:
            return self._fast.encode_batch(texts)
        # A batch of one text stays on this thread, and releases the GIL, which `encode` does not. A
        # larger batch would go to the library's own threads, which compete with the loader's.
        encode = self._reference.encode_batch_fast
        return ragged_ids([encode([text], add_special_tokens=False)[0].ids for text in texts])

    @cached_property
    def _token_sizes(self) -> Ints:
        """The size of each token in bytes. A byte-level vocabulary has a character per byte."""
        vocabulary = self._reference.get_vocab(with_added_tokens=False)
        sizes = np.zeros(self.vocabulary_size, np.int64)
        sizes[list(vocabulary.values())] = list(map(len, vocabulary))
        for number, token in self._added.items():
            sizes[number] = len(token.content.encode())
        return sizes

    def overlaps(self, text: str, ids: Ids, spans: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
        if self._is_byte_level and (not self._normalizes or unicodedata.is_normalized("NFC", text)):
            marked = overlapping_bytes(text, self._token_sizes[ids], spans)
            if marked is not None:
                return marked
        (encoding,) = self._reference.encode_batch([text], add_special_tokens=False)
        starts, stops = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        return overlapping(starts, stops, spans)


@contextmanager
def _invalid_file() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `tokenizers` raises no more specific class.
        raise DataError(f"The tokenizer is not a valid tokenizer.json: {error!r}.") from None


def _surrounding_ids(reference: Any) -> tuple[list[int], list[int]]:
    """Returns the ids that the post-processor puts before and after a text."""
    text = reference.encode("", add_special_tokens=False)
    marker = 2**31 - 1
    text.pad(1, pad_id=marker)
    ids = reference.post_process(text).ids
    return ids[: ids.index(marker)], ids[ids.index(marker) + 1 :]


def _without_defaults(value: Any) -> Any:
    """Removes the options that are switched off, as an option that a release adds usually is."""
    if isinstance(value, dict):
        return {
            key: _without_defaults(item)
            for key, item in value.items()
            if item is not None and item is not False and item != "" and key != "trim_offsets"
        }
    return list(map(_without_defaults, value)) if isinstance(value, list) else value
