"""JSON Lines, and files that are one JSON array."""

from __future__ import annotations

import codecs
import logging
import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Bytes, Column, Ints, Ragged, concat, nullable, take, with_nulls
from stoker.errors import DataError
from stoker.features import nested
from stoker.features.base import Feature
from stoker.features.text import Json, Text
from stoker.features.values import Value
from stoker.formats.base import Reading
from stoker.formats.text.dialect import MAX_LINE_LENGTH, Dialect
from stoker.formats.text.indexed import RowSource, index_rows, read_head
from stoker.formats.text.rows import Chunk, Read, Split, read_rows
from stoker.storage.compression import expand
from stoker.storage.files import Files
from stoker.storage.index import Index, IndexWriter, open_index

# The name of a scalar type, a list of one type, or a dict of types.
Type: TypeAlias = Any

log = logging.getLogger("stoker")

_INDEX_VERSION = 2
_PIECE_BYTES = 2 << 20
_VALUE = "value"  # The field of rows that are not objects.
_FIRST_LINE = re.compile(rb"\s*(\[[^\r\n]*\])[ \t]*[\r\n]\s*\[")


def open_jsonl(
    files: Files,
    *,
    max_line_length: int = MAX_LINE_LENGTH,
    encoding: str = "utf-8",
    compression: str | None = "infer",
) -> JsonSource:
    files = expand(files, compression, encoding)
    options = {"max_line_length": max_line_length}
    return JsonSource(files, open_index("jsonl", _INDEX_VERSION, files, _build, options))


class JsonSource(RowSource):
    def __init__(self, files: Files, index: Index) -> None:
        super().__init__(files, index)
        meta = index.meta
        self._records = isinstance(meta["type"], dict)
        self._types = meta["type"] if self._records else {_VALUE: meta["type"]}
        self.features = {name: _feature(kind) for name, kind in self._types.items()}
        if meta["bad"]:
            row, reason = meta["first_bad"]
            log.warning(
                "%s: %s. There are %d such bad row(s).", self.describe(row), reason, meta["bad"]
            )
        if mixed := [path for name, kind in self._types.items() for path in _mixed(kind, name)]:
            log.warning(
                "In %s, these fields hold values of several types and are read as Python "
                "objects: %s.",
                *(files.label(0), ", ".join(mixed[:10])),
            )

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        text = self.read_rows(rows, reading.runtime)
        types = {name: self._types[name] for name in fields}
        kind = types if self._records else self._types[_VALUE]
        pieces = {}

        def parse_piece(start: int, stop: int) -> None:
            (valid, values), faults = _native.parse_json(take(text, slice(start, stop)), kind)
            for row, at, reason in faults:
                reading.reject(start + row, _explain(text[start + row], at, reason))
            if not self._records:
                pieces[start] = dict.fromkeys(fields, _column((valid, values), kind))
                return
            for row in np.flatnonzero(~valid).tolist():
                reading.reject(start + row, "the row is null, but the others are objects")
            found = dict(zip(types, map(_column, values, types.values()), strict=True))
            pieces[start] = found if valid.all() else {n: nullable(found[n], valid) for n in found}

        with reading.runtime.timed("decode"):
            grain = len(rows) * _PIECE_BYTES // (len(text.data) + 1) + 1
            reading.runtime.spread(len(rows), parse_piece, grain)
        return concat([pieces[start] for start in sorted(pieces)])


def _feature(kind: Type, in_list: bool = False) -> Feature:
    if isinstance(kind, dict):
        return nested.Struct(
            {name: _feature(inner) for name, inner in kind.items()}, records=in_list
        )
    if isinstance(kind, list):
        return nested.Sequence(_feature(kind[0], in_list=True))
    return {"string": Text(), "json": Json(), "mixed": Json()}.get(kind) or Value(kind)


def _mixed(kind: Type, path: str) -> Iterator[str]:
    if isinstance(kind, dict):
        for name, inner in kind.items():
            yield from _mixed(inner, f"{path}.{name}")
    elif isinstance(kind, list):
        yield from _mixed(kind[0], f"{path}[]")
    elif kind == "mixed":
        yield path


def _column(parsed: tuple[Any, Any], kind: Type) -> Column:
    valid, values = parsed
    if isinstance(kind, dict):
        values = {name: _column(part, kind[name]) for name, part in zip(kind, values, strict=True)}
    elif isinstance(kind, list):
        values = Ragged(_column(values[0], kind[0]), values[1])
    elif isinstance(values, tuple):
        values = Blobs.packed(*values)
    return with_nulls(values, valid)


def _explain(row: bytes, at: int, reason: str) -> str:
    near = row[max(at - 20, 0) : at + 20].decode(errors="replace").strip()
    return f"bad JSON at column {at + 1}, near {near!r}: {reason}. Each line must be one value"


class _ArrayItems:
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
        found = Split(*parts)
        used = len(skipped) + found.used
        self.closed |= closed
        if self.closed and buffer[used:].tobytes().strip():
            raise DataError(f"{self.label} starts as one JSON array, but there is more after it.")
        if last and not self.closed:
            raise DataError(f"{self.label} ends inside its JSON array. Copy the file again.")
        lines = skipped.count(b"\n")
        return found._replace(
            starts=found.starts + len(skipped),
            lines=found.lines + lines,
            used=len(buffer) if self.closed else used,
            line_count=found.line_count + lines,
        )


def _head(files: Files, number: int, size: int) -> bytes:
    return read_head(files, number, size).removeprefix(codecs.BOM_UTF8).lstrip()


def _build(files: Files, writer: IndexWriter, max_line_length: int) -> dict[str, Any]:
    dialect = Dialect.of_lines(True, max_line_length)
    label = ""

    @cache
    def rows_are_arrays() -> bool:
        """All files decide this, since a file of one such row looks like one array of rows."""
        return any(_FIRST_LINE.match(_head(files, n, 4 << 20)) for n in range(len(files)))

    def chunks_of(number: int, read: Read) -> Iterator[Chunk]:
        nonlocal label
        label = files.label(number)
        is_array = _head(files, number, 1 << 10).startswith(b"[") and not rows_are_arrays()
        split = _ArrayItems(label) if is_array else None
        return read_rows(read, dialect, label, split)

    shape, bad, first_bad = _native.JsonShape(), 0, None
    for first_row, chunk in index_rows(files, writer, chunks_of):
        faults = shape.add(chunk.rows)
        if faults and not bad:
            row, at, reason = faults[0]
            first_bad = first_row + row, _explain(chunk.rows[row], at, reason)
            place = f"{label}, line {chunk.lines[row]}"
        bad += len(faults)
    try:
        kind, records, others = shape.result()
    except UnicodeDecodeError:
        raise DataError(f"{files.label(0)} has keys that are not UTF-8. Pass encoding=.") from None
    if first_bad and bad > records + others:
        raise DataError(
            f"{place}: {first_bad[1]}. Most lines are like this. A file with other layout must "
            "be one array of rows."
        )
    if not records + others:
        raise DataError(f"{files.label(0)} is empty: it has no JSON values.")
    if records and not isinstance(kind, dict):
        raise DataError(
            f"The objects in {files.label(0)} have no keys, or are past the limit of 16,384 "
            "different ones. Put such a mapping under one key."
        )
    return {"type": kind, "bad": bad, "first_bad": first_bad}
