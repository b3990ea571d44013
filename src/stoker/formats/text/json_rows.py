"""Yields the text of each row of a JSON file, given the file's layout."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Literal

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Bytes
from stoker.errors import DataError
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.rows import Chunk, Quotes, Read, Split, read_rows

# In these forms, a row is not a contiguous range of the file, so it has to be assembled.
TABLES = ("columns", "index", "split")
_READ_BYTES = 1 << 20
_CHUNK_ROWS = 4096
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class Layout:
    """How the rows are arranged in a file's bytes from `start` to `stop`.

    A row is a line in the form "lines", a top-level value in "values", and an item in "array".
    The other forms are the tables that pandas writes with an `orient` of the same name.
    """

    form: Literal["lines", "values", "array", "columns", "index", "split"]
    start: int = 0
    stop: int | None = None


def are_integers(keys: Any) -> bool:
    return all(map(_INTEGER.fullmatch, keys))


def chunks_in(
    layout: Layout, read: Read, dialect: Dialect, label: str, first_row: int
) -> Iterator[Chunk]:
    """Yields the rows of a file. `first_row` is the number of rows in the files before it."""
    skipped_lines, remaining = 0, layout.start
    while remaining and (piece := read(min(remaining, _READ_BYTES))):
        skipped_lines, remaining = skipped_lines + piece.count(b"\n"), remaining - len(piece)
    if layout.stop is not None:
        read = _limited(read, layout.stop - layout.start)
    if layout.form in TABLES:
        rows = _table_rows(
            b"".join(iter(lambda: read(_READ_BYTES), b"")), layout.form, label, first_row
        )
        while texts := [*map(json.dumps, islice(rows, _CHUNK_ROWS))]:
            yield Chunk(Blobs.of(texts), 0, np.full(len(texts), skipped_lines + 1), 0, 0, Quotes())
        return
    splitter = _ArraySplitter(label) if layout.form == "array" else _ValueSplitter(label)
    for chunk in read_rows(read, dialect, label, None if layout.form == "lines" else splitter):
        yield replace(chunk, offset=chunk.offset + layout.start, lines=chunk.lines + skipped_lines)


def _limited(read: Read, remaining: int) -> Read:
    """Wraps `read` so that the stream ends after `remaining` bytes."""

    def limited(size: int) -> bytes:
        nonlocal remaining
        piece = read(min(size, remaining)) if remaining else b""
        remaining -= len(piece)
        return piece

    return limited


class _ArraySplitter:
    """Splits a file that is one array into its items."""

    def __init__(self, label: str) -> None:
        self.label, self.opened, self.closed = label, False, False

    def __call__(self, buffer: Bytes, last: bool) -> Split:
        skipped = b""
        if not self.opened:
            before, bracket, _ = buffer.tobytes().partition(b"[")
            skipped, self.opened = before + bracket, bool(bracket)
        inside = buffer[len(buffer) if self.closed else len(skipped) :]
        parts, closed = _native.split_json_array(inside)
        split = Split(*parts)
        used = len(skipped) + split.used
        self.closed |= closed
        if self.closed and buffer[used:].tobytes().strip():
            raise DataError(f"{self.label} starts as one JSON array, but there is more after it.")
        if last and not self.closed:
            raise DataError(f"{self.label} ends inside its JSON array. Copy the file again.")
        lines = skipped.count(b"\n")
        return split._replace(
            starts=split.starts + len(skipped),
            lines=split.lines + lines,
            used=len(buffer) if self.closed else used,
            line_count=split.line_count + lines,
        )


class _ValueSplitter:
    """Splits a file into consecutive JSON values, each of which may span several lines."""

    def __init__(self, label: str) -> None:
        self.label = label

    def __call__(self, buffer: Bytes, last: bool) -> Split:
        parts, closed = _native.split_json_values(buffer)
        split = Split(*parts)
        if closed or (last and buffer[split.used :].tobytes().strip(b", \t\r\n")):
            raise DataError(f"The JSON brackets in {self.label} do not match. Copy the file again.")
        return split


def _table_rows(text: bytes, orient: str, label: str, first_row: int) -> Iterator[Any]:
    """Parses a table that pandas wrote with `orient`, and returns its rows as dicts."""
    try:
        table = json.loads(text.decode())
    except UnicodeDecodeError:
        raise DataError(f"{label} is not UTF-8 text. Pass encoding=.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{label} is not valid JSON: {error}. Fix the file.") from None
    parts = {"columns": _by_columns, "index": _by_index, "split": _by_split}[orient](table)
    if parts is None:
        raise DataError(
            f"{label} is not a table of orient={orient!r}, its parts differ in length, or a name "
            "repeats. Pass another orient, or field= with the key that holds the rows."
        )
    names, labels, rows = parts
    if labels and all(isinstance(row_label, str) for row_label in labels) and are_integers(labels):
        labels = [*map(int, labels)]
    # Labels that only count the rows are dropped. Others become a field.
    if not labels or any(labels == [*range(n, n + len(labels))] for n in (0, first_row)):
        return rows
    name = "index"
    while name in names:
        name += "_"
    return ({name: row_label, **row} for row_label, row in zip(labels, rows, strict=True))


# A table's column names, row labels (if any) and rows. None means that it has another orient.
_Table = tuple[Any, list[Any], Iterator[dict[str, Any]]] | None


def _by_columns(table: dict[str, Any]) -> _Table:
    columns = table.values()
    if all(isinstance(column, dict) for column in columns):
        labels = list(dict.fromkeys(label for column in columns for label in column))
        rows = ({name: column.get(label) for name, column in table.items()} for label in labels)
        return table, labels, rows
    if all(isinstance(column, list) for column in columns) and len({*map(len, columns)}) == 1:
        return table, [], (dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True))
    return None


def _by_index(table: dict[str, Any]) -> _Table:
    rows = [row if isinstance(row, dict) else {"value": row} for row in table.values()]
    return set().union(*rows), list(table), iter(rows)


def _by_split(table: dict[str, Any]) -> _Table:
    names, labels, rows = table.get("columns"), table.get("index", []), table.get("data")
    if not (isinstance(names, list) and isinstance(labels, list) and isinstance(rows, list)):
        return None
    names = [name if isinstance(name, str) else json.dumps(name) for name in names]
    rows_fit_names = all(isinstance(row, list) and len(row) == len(names) for row in rows)
    if not rows_fit_names or len(labels) not in (0, len(rows)) or len(set(names)) < len(names):
        return None
    return names, labels, (dict(zip(names, row, strict=True)) for row in rows)
