"""The rows of a stream of UTF-8 text, as it arrives."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Bytes, Ints, take
from stoker.errors import DataError
from stoker.formats.text.dialect import Dialect

# Small enough to stay in the processor's cache between splitting and parsing.
_CHUNK = 1 << 20
_NOT_UTF8 = {
    codecs.BOM_UTF32_LE: 'UTF-32 text. Pass encoding="utf-32"',
    codecs.BOM_UTF32_BE: 'UTF-32 text. Pass encoding="utf-32"',
    codecs.BOM_UTF16_LE: 'UTF-16 text. Pass encoding="utf-16"',
    codecs.BOM_UTF16_BE: 'UTF-16 text. Pass encoding="utf-16"',
    b"\x1f\x8b": 'compressed. Pass compression="gzip"',
    b"\x28\xb5\x2f\xfd": 'compressed. Pass compression="zstd"',
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as text",
}

Read: TypeAlias = Callable[[int], bytes]


class RowTooLongError(DataError):
    """A row is past the dialect's `max_line_length`."""


class Split(NamedTuple):
    """The whole rows of a buffer; see `Rows` in rust/text/src/rows.rs."""

    starts: Ints
    lengths: Ints
    lines: Ints
    used: int
    line_count: int
    bare: int


class Quotes(NamedTuple):
    """How quotes are used; see `Quotes` in rust/text/src/rows.rs."""

    fields: int = 0
    escaped: int = 0
    inner: int = 0
    broken: int = 0


@dataclass(frozen=True)
class Chunk:
    rows: Blobs  # Each with its line end.
    offset: int  # Where in the stream `rows.data` starts.
    lines: Ints  # The line on which each row starts, counted from 1.
    bare: int  # Rows left out for holding nothing but delimiters.
    kept_crs: int  # Carriage returns that ended no line.
    quotes: Quotes

    def select(self, places: slice | Ints) -> Chunk:
        return replace(self, rows=take(self.rows, places), lines=self.lines[places])


def check_start(head: bytes, label: str) -> None:
    """Refuses a stream whose first bytes show that it is not UTF-8 text."""
    for signature, what in _NOT_UTF8.items():
        if head.startswith(signature):
            raise DataError(f"{label} is {what}.")
    if len(head) >= 8 and not (any(head[0:8:2]) and any(head[1:8:2])):
        raise DataError(f'{label} is not UTF-8 text. Pass encoding=, such as "utf-16-le".')


def read_rows(
    read: Read,
    dialect: Dialect,
    label: str,
    split: Callable[[Bytes, bool], Split] | None = None,
) -> Iterator[Chunk]:
    """A chunk for every `read(size)` that completes rows. Only an empty read ends the stream.

    `split(buffer, is_last)` replaces the dialect's own way of finding rows.
    """
    rest, offset, line, last = b"", 0, 1, False
    while not last:
        more = read(max(_CHUNK, len(rest)))
        last, data = not more, rest + more
        if not offset:
            if len(data) < 4 and not last:
                rest = data
                continue
            check_start(data, label)
            offset = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
            data = data[offset:]
        buffer = np.frombuffer(data, np.uint8)
        try:
            if split:
                found, kept_crs, quotes = split(buffer, last), 0, [0]
            else:
                parts, kept_crs, quotes = _native.split_rows(buffer, dialect, last)
                found = Split(*parts)
        except DataError:
            raise
        except ValueError as error:
            raise _too_long(label, line + error.args[0], dialect) from None
        if len(found.starts) or found.bare:
            rows = Blobs(buffer, found.starts, found.lengths)
            yield Chunk(rows, offset, found.lines + line, found.bare, kept_crs, Quotes(*quotes))
        rest, offset, line = data[found.used :], offset + found.used, line + found.line_count
        if len(rest) > dialect.max_line_length + 1:
            raise _too_long(label, line, dialect)


def _too_long(label: str, line: int, dialect: Dialect) -> RowTooLongError:
    quotes = ", or a quote in it is never closed; then pass quoted_newlines=False"
    return RowTooLongError(
        f"{label}, line {line}: the row is past the limit of {dialect.max_line_length:,} bytes. "
        f"Raise max_line_length{quotes if dialect.quote and dialect.quoted_newlines else ''}."
    )


def without_line_ends(rows: Blobs) -> Blobs:
    lengths = rows.lengths
    for end in b"\n\r":
        lengths = lengths - ((lengths > 0) & (rows.data[rows.starts + lengths - 1] == end))
    return Blobs(rows.data, rows.starts, lengths)
