"""Reads the lists of a large JSON object piece by piece, and converts their entries to arrays."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.columns import Blobs, Bytes, Ints, offsets_of, take
from stoker.errors import DataError

_PIECE_BYTES = 4 << 20
_MAX_ITEM_BYTES = 256 << 20
_STRING = rb'"(?:[^"\\]|\\.)*+"'
_START = re.compile(rb"(?:%b)?\s*\{" % codecs.BOM_UTF8)
# The end of the object, or else a key with its scalar value or its value's opening bracket.
_MEMBER = re.compile(
    rb"[\s,]*+(?:\}|(%b)\s*:\s*(?:([\[{])|%b|[\w.+-]++(?=[\s,}])))" % (_STRING, _STRING)
)
_INT64 = np.iinfo(np.int64)
# An id that is not a whole number gets a number below this one.
FIRST_WHOLE_ID = -(1 << 62)


class NotOneObjectError(DataError):
    """The file does not consist of one JSON object."""


def lists_in(read: Callable[[int], bytes], label: str) -> Iterator[tuple[str, Blobs]]:
    """Yields the items of each list in the object as JSON texts, some at a time, with its key."""
    buffer = read(_PIECE_BYTES)

    def with_more(rest: bytes) -> bytes:
        if len(rest) > _MAX_ITEM_BYTES:
            raise DataError(f"{label} is damaged, or has an entry over the limit of 256 MiB.")
        if not (more := read(max(len(rest), _PIECE_BYTES))):
            raise DataError(f"{label} is not valid JSON, or is cut short. Copy the file again.")
        return rest + more

    if not (start := _START.match(buffer)):
        raise NotOneObjectError(f"{label} is not a JSON object with images and annotations.")
    at = start.end()
    while True:
        while not (member := _MEMBER.match(buffer, at)):
            buffer, at = with_more(buffer[at:]), 0
        at = member.end()
        if member[1] is None:
            break
        while member[2]:
            data = np.frombuffer(buffer, np.uint8)[at:]
            (starts, lengths, _, used, _, _), closed = _native.split_json_values(data)
            at += used
            if member[2] == b"[" and len(starts):
                yield member[1][1:-1].decode(errors="replace"), Blobs(data, starts, lengths)
            if closed:
                break
            buffer, at = with_more(buffer[at:]), 0
    if (buffer[at:] + read(_PIECE_BYTES)).strip():
        raise NotOneObjectError(f"{label} has more text after its JSON object.")


class Lists(NamedTuple):
    """A list for each entry, which is empty where the entry has none or has a bad one."""

    items: NDArray[Any]
    lengths: Ints
    is_bad: NDArray[np.bool_]


def entries(items: Blobs, keys: Sequence[str], where: str, first: int) -> dict[str, Blobs]:
    """Returns the JSON text of each key in each item. It is empty if it is missing or null."""
    (_, fields), errors = _native.parse_json(items, dict.fromkeys(keys, "json"))
    is_null = items.data[items.starts] == ord("n")
    if errors or is_null.any():
        row, _, reason = errors[0] if errors else (int(is_null.argmax()), 0, "it is null")
        raise DataError(
            f"{where}, item {first + row}, is not a JSON object: {reason}. Fix the file."
        )
    return {
        key: Blobs.packed(text, offsets_of(_spread(np.diff(offsets), valid)))
        for key, (valid, (text, offsets)) in zip(keys, fields, strict=True)
    }


def _spread(values: NDArray[Any], valid: NDArray[np.bool_], fill: Any = 0) -> NDArray[Any]:
    result = np.full(len(valid), fill, values.dtype)
    result[valid] = values
    return result


def _parse(texts: Blobs, kind: Any) -> tuple[NDArray[np.bool_], Any]:
    """Returns which texts are values of this kind, and those values."""
    is_present = texts.lengths > 0
    (valid, values), _ = _native.parse_json(take(texts, np.flatnonzero(is_present)), kind)
    return _spread(valid, is_present), values


def _unquoted(texts: Blobs) -> Blobs:
    """Turns quotes into spaces, since some tools write numbers as text."""
    is_quote = texts.data == ord('"')
    data: Bytes = np.where(is_quote, np.uint8(32), texts.data) if is_quote.any() else texts.data
    return Blobs(data, texts.starts, texts.lengths)


def strings(texts: Blobs) -> Lists:
    valid, (text, offsets) = _parse(texts, "string")
    return Lists(text, _spread(np.diff(offsets), valid), ~valid & (texts.lengths > 0))


def numbers(texts: Blobs) -> NDArray[np.float64]:
    """Returns each value, or NaN if it is not a number."""
    valid, values = _parse(_unquoted(texts), "float64")
    return _spread(values, valid, np.nan)


def number_lists(texts: Blobs) -> Lists:
    """Parses lists of numbers. A null among them becomes NaN."""
    valid, ((is_number, values), offsets) = _parse(_unquoted(texts), ["float64"])
    lengths = _spread(np.diff(offsets), valid)
    return Lists(_spread(values, is_number, np.nan), lengths, ~valid & (texts.lengths > 0))


def flags(texts: Blobs) -> Ints:
    """Returns 1 for true and for a number other than 0, and otherwise 0."""
    valid, values = _parse(texts, "bool")
    return (_spread(values, valid) | (np.nan_to_num(numbers(texts)) != 0)).astype(np.int64)


class Ids:
    """Numbers the ids of one file. 7, 7.0 and "7" are the id 7, and other texts get numbers too."""

    MISSING = _INT64.min

    def __init__(self) -> None:
        self._numbers: dict[bytes, int] = {}

    def of(self, texts: Blobs) -> Ints:
        valid, values = _parse(texts, "int64")
        ids = _spread(values, valid, self.MISSING)
        others = np.flatnonzero((ids < FIRST_WHOLE_ID) & (texts.lengths > 0))
        ids[others] = [self._number(text) for text in take(texts, others)]
        return ids

    def _number(self, text: bytes) -> int:
        text = text.strip(b'"')
        with suppress(ValueError):
            whole = text.removesuffix(b".0")
            if b"%d" % (number := int(whole)) == whole and FIRST_WHOLE_ID <= number <= _INT64.max:
                return number
        return self._numbers.setdefault(text, self.MISSING + 1 + len(self._numbers))
