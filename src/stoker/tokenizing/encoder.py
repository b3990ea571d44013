"""The base class of the adapters for tokenizer libraries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, Ragged, concat, offsets_of
from stoker.errors import DataError
from stoker.features.bad_rows import is_sample_error
from stoker.runtime import INLINE, Runtime

Ids = NDArray[np.int32]

# Two tokenizers that should agree are compared on this text when they are loaded.
PROBE = (
    " Hello, World!  It's 3.14159 or  1,000,000;\tWE'LL see\r\n\n\n    x = f(y_2) \u00a0\u3000"
    "na\u00efve cafe\u0301 \ufb01n \u0417\u0434\u0440\u0430\u0432\u0435\u0439 \u4f60\u597d\u3002"
    "\ud55c\uad6d\uc5b4 \u0645\u0631\u062d\u0628\u0627 \u0928\u092e\u0938\u094d\u0924\u0947 "
    "\u0e44\u0e17\u0e22 \U0001f469\u200d\U0001f4bb  "
)


class Encoder(ABC):
    """Encodes text with one library. An encoder is immutable, picklable and thread-safe."""

    digest: str  # A hash of everything that decides the ids.
    vocabulary_size: int  # One more than the largest id.
    special_ids: Mapping[str, int]
    # The special tokens that the tokenizer's own `encode` puts before and after every text.
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    # A thread takes this many characters at a time, which is some milliseconds of work.
    piece_characters = 1 << 15

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> Ragged:
        """Encodes texts on the calling thread, without `prefix` and `suffix`."""

    @abstractmethod
    def overlaps(self, text: str, ids: Ids, spans: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
        """Marks which of a text's tokens overlap any of these ranges of characters."""

    def encode(
        self, texts: Sequence[str], runtime: Runtime = INLINE
    ) -> tuple[Ragged, dict[int, str]]:
        """Encodes texts on the runtime's threads, without `prefix` and `suffix`.

        Returns:
            The ids, which are empty for a text that failed, and each failure's reason by index.
        """
        ends = offsets_of(list(map(len, texts)))
        cuts = np.flatnonzero(np.diff(ends[:-1] // self.piece_characters)) + 1
        bounds = [0, *cuts.tolist(), len(texts)]
        pieces: dict[int, Ragged] = {}
        reasons: dict[int, str] = {}

        def encode_range(start: int, stop: int) -> Ragged:
            try:
                return self.encode_batch(texts[start:stop])
            except BaseException as error:
                if not is_text_error(error):
                    raise
                reason = _explain(error, texts[start])
            if stop - start > 1:
                return concat([encode_range(index, index + 1) for index in range(start, stop)])
            reasons[start] = reason
            return ragged_ids([[]])

        def encode_pieces(start: int, stop: int) -> None:
            pieces[start] = encode_range(bounds[start], bounds[stop])

        runtime.spread(len(bounds) - 1, encode_pieces)
        return concat([pieces[start] for start in sorted(pieces)]), reasons

    def add_special(self, ids: Ragged, fill_prefix: int | None = None) -> Ragged:
        """Adds `prefix` and `suffix` to each row. `fill_prefix` replaces the prefix's ids."""
        before, after = len(self.prefix), len(self.suffix)
        if not before + after:
            return ids
        prefix = self.prefix if fill_prefix is None else [fill_prefix] * before
        places = np.repeat(np.stack([ids.offsets[:-1], ids.offsets[1:]], 1), [before, after], 1)
        values = np.insert(ids.values, places.ravel(), np.tile([*prefix, *self.suffix], len(ids)))
        return Ragged(values, offsets_of(ids.lengths + before + after))


def is_text_error(error: BaseException) -> bool:
    """Whether the text can be the cause of a library's error. A Rust panic is no `Exception`."""
    if isinstance(error, Exception):
        return is_sample_error(error)
    return type(error).__name__ == "PanicException"


def _explain(error: BaseException, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as invalid:
        return f"character {invalid.start} is half of a surrogate pair, which is not valid text"
    return str(error) if isinstance(error, DataError) else f"the tokenizer failed: {error}"


def ragged_ids(rows: Sequence[Sequence[int]]) -> Ragged:
    """Converts lists of ids to one column."""
    offsets = offsets_of(list(map(len, rows)))
    return Ragged(np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1]), offsets)


def overlapping(starts: Ints, stops: Ints, spans: Sequence[tuple[int, int]]) -> NDArray[np.bool_]:
    """Marks the tokens that overlap any span. The tokens' bounds must be in ascending order."""
    marked = np.zeros(len(starts), bool)
    for start, stop in spans:
        if start < stop:
            marked[stops.searchsorted(start, "right") : starts.searchsorted(stop)] = True
    return marked


def overlapping_bytes(
    text: str, sizes: Ints, spans: Sequence[tuple[int, int]]
) -> NDArray[np.bool_] | None:
    """Like `overlapping`, from the tokens' sizes in bytes. It is None if they do not add up."""
    data, offsets = np.frombuffer(text.encode(), np.uint8), offsets_of(sizes)
    if offsets[-1] != len(data):
        return None
    if len(data) != len(text):
        characters = np.append(np.flatnonzero(data & 0xC0 != 0x80), len(data))
        spans = [(characters[start], characters[stop]) for start, stop in spans]
    return overlapping(offsets[:-1], offsets[1:], spans)
