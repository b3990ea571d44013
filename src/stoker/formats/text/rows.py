"""Splits a stream of UTF-8 text into rows as it arrives."""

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
_CHUNK_BYTES = 1 << 20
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
    """A row is longer than the dialect's `max_line_length`."""


class Split(NamedTuple):
    """The complete rows in a buffer. It mirrors `Rows` in rust/text/src/rows.rs."""

    starts: Ints
    lengths: Ints
    lines: Ints
    used: int
    line_count: int
    empty_rows: int


class Quotes(NamedTuple):
    """Counts of the ways that quotes are used. It mirrors `Quotes` in rust/text/src/rows.rs."""

    fields: int = 0
    escaped: int = 0
    inner: int = 0
    broken: int = 0


@dataclass(frozen=True)
class Chunk:
    """The rows that one read of a stream completed."""

    rows: Blobs  # Each row includes its line end.
    offset: int  # The position of `rows.data` in the stream.
    lines: Ints  # The line on which each row starts, counted from 1.
    empty_rows: int  # The number of rows that were dropped because they hold only delimiters.
    kept_crs: int  # The number of carriage returns that did not end a line.
    quotes: Quotes

    def select(self, positions: slice | Ints) -> Chunk:
        return replace(self, rows=take(self.rows, positions), lines=self.lines[positions])


def check_start(head: bytes, label: str) -> None:
    """Raises `DataError` if the first bytes of a stream show that it is not UTF-8 text."""
    for signature, problem in _NOT_UTF8.items():
        if head.startswith(signature):
            raise DataError(f"{label} is {problem}.")
    # In UTF-16 without a byte-order mark, every other byte of ASCII text is zero.
    if len(head) >= 8 and not (any(head[0:8:2]) and any(head[1:8:2])):
        raise DataError(f'{label} is not UTF-8 text. Pass encoding=, such as "utf-16-le".')


def read_rows(
    read: Read,
    dialect: Dialect,
    label: str,
    split: Callable[[Bytes, bool], Split] | None = None,
) -> Iterator[Chunk]:
    """Yields a chunk for each `read(size)` that completes some rows.

    Only an empty read ends the stream. If `split(buffer, is_last)` is given, it finds the rows
    instead of the dialect.
    """
    remainder, offset, line, is_last = b"", 0, 1, False
    while not is_last:
        more = read(max(_CHUNK_BYTES, len(remainder)))
        is_last, data = not more, remainder + more
        if not offset:
            if len(data) < 4 and not is_last:
                remainder = data
                continue
            check_start(data, label)
            offset = len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
            data = data[offset:]
        chunk, used, line_count = split_chunk(
            np.frombuffer(data, np.uint8), dialect, label, offset, line, is_last, split
        )
        if chunk:
            yield chunk
        remainder, offset, line = data[used:], offset + used, line + line_count
        check_remainder(len(remainder), dialect, label, line)


def split_chunk(
    buffer: Bytes,
    dialect: Dialect,
    label: str,
    offset: int,
    line: int,
    is_last: bool,
    split: Callable[[Bytes, bool], Split] | None = None,
) -> tuple[Chunk | None, int, int]:
    """Returns the complete rows in a buffer if there are any, and the bytes and lines they take."""
    try:
        if split:
            complete, kept_crs, quotes = split(buffer, is_last), 0, [0]
        else:
            parts, kept_crs, quotes = _native.split_rows(buffer, dialect, is_last)
            complete = Split(*parts)
    except DataError:
        raise
    except ValueError as error:
        raise _too_long_error(label, line + error.args[0], dialect) from None
    chunk = None
    if len(complete.starts) or complete.empty_rows:
        rows, lines = Blobs(buffer, complete.starts, complete.lengths), complete.lines + line
        chunk = Chunk(rows, offset, lines, complete.empty_rows, kept_crs, Quotes(*quotes))
    return chunk, complete.used, complete.line_count


def check_remainder(size: int, dialect: Dialect, label: str, line: int) -> None:
    """Raises if the incomplete row at the end of a buffer is already too long."""
    if size > dialect.max_line_length + 1:
        raise _too_long_error(label, line, dialect)


def _too_long_error(label: str, line: int, dialect: Dialect) -> RowTooLongError:
    quote_remedy = ", or a quote in it is never closed; then pass quoted_newlines=False"
    return RowTooLongError(
        f"{label}, line {line}: the row exceeds the limit of {dialect.max_line_length:,} bytes. "
        f"Raise max_line_length{quote_remedy if dialect.quote and dialect.quoted_newlines else ''}."
    )


def without_line_ends(rows: Blobs) -> Blobs:
    lengths = rows.lengths
    for line_end_byte in b"\n\r":
        lengths = lengths - (
            (lengths > 0) & (rows.data[rows.starts + lengths - 1] == line_end_byte)
        )
    return Blobs(rows.data, rows.starts, lengths)
