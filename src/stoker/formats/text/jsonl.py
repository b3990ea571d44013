"""JSON Lines and other JSON files.

The index is the same as for other text files. If any file is a table in a single object, the index
also has the array `text`, which holds every row as JSON. The row offsets then refer to that array
instead of the files.
"""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from stoker import _native
from stoker.columns import (
    Blobs,
    Column,
    Ints,
    Ragged,
    concat,
    nullable,
    offsets_of,
    runs,
    take,
    with_nulls,
)
from stoker.errors import DataError, OptionError, check_choice
from stoker.features import nested
from stoker.features.base import Feature
from stoker.features.text import Json, Text
from stoker.features.values import Value
from stoker.formats.base import Reading, locate_rows
from stoker.formats.text.dialect import MAX_LINE_LENGTH, Dialect
from stoker.formats.text.indexed import RowSource, index_rows
from stoker.formats.text.json_layout import find_layouts
from stoker.formats.text.json_rows import TABLES, chunks_in
from stoker.formats.text.rows import Chunk, Read
from stoker.runtime import INLINE, Runtime
from stoker.storage.compression import expand
from stoker.storage.files import Extents, Files
from stoker.storage.index import Index, IndexWriter, open_index

# An inferred JSON type: the name of a scalar type, a list of one type, or a dict of types.
Type: TypeAlias = Any

log = logging.getLogger("stoker")

_INDEX_VERSION = 4
_PIECE_BYTES = 2 << 20
_VALUE_FIELD = "value"  # The field name for rows that are not objects.
_LINES_SUFFIX = re.compile(
    r"\.(jsonl|ndjson|jsonlines|ldjson)(-\d+-of-\d+)?(\.\w+)?$", re.IGNORECASE
)


def open_jsonl(
    files: Files,
    *,
    field: str | None = None,
    orient: str = "infer",
    max_line_length: int = MAX_LINE_LENGTH,
    encoding: str = "utf-8",
    compression: str | None = "infer",
) -> JsonSource:
    check_choice("orient", orient, ["infer", "lines", *TABLES])
    if field is not None and (not isinstance(field, str) or orient == "lines"):
        raise OptionError('field must be the key of the rows, which excludes orient="lines".')
    lines = bool(_LINES_SUFFIX.search(files.name(0)))
    options = {"max_line_length": max_line_length, "field": field, "orient": orient, "lines": lines}
    files = expand(files, compression, encoding)
    return JsonSource(files, open_index("jsonl", _INDEX_VERSION, files, _build, options))


class JsonSource(RowSource):
    """The rows of JSON files, parsed into columns of the types that indexing inferred."""

    def __init__(self, files: Files, index: Index) -> None:
        super().__init__(files, index)
        meta = index.meta
        self._rows_are_objects = isinstance(meta["type"], dict)
        self._types = meta["type"] if self._rows_are_objects else {_VALUE_FIELD: meta["type"]}
        self.features = {name: _feature(json_type) for name, json_type in self._types.items()}
        if meta["bad"]:
            row, reason = meta["first_bad"]
            log.warning(
                "%s: %s. There are %d such bad row(s).", self.describe(row), reason, meta["bad"]
            )
        if mixed := [
            path
            for name, json_type in self._types.items()
            for path in _mixed_paths(json_type, name)
        ]:
            log.warning(
                "In %s, these fields hold values of several types and are read as Python "
                "objects: %s.",
                *(files.label(0), ", ".join(mixed[:10])),
            )

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        return super().extents(rows[:0] if self.index.meta["copied"] else rows, fields)

    def read_rows(self, rows: Ints, runtime: Runtime = INLINE) -> Blobs:
        if not self.index.meta["copied"]:
            return super().read_rows(rows, runtime)
        _, starts, lengths = super().extents(rows, ())
        return Blobs.packed(self.index.take("text", runs(starts, lengths)), offsets_of(lengths))

    def describe(self, row: int) -> str:
        if not self.index.meta["items"]:
            return super().describe(row)
        item = locate_rows(self.file_starts, np.array([row]))[1][0]
        return f"{super().describe(row)} (item {item})"

    def corrections(self) -> Sequence[str]:
        reason = "its rows are read from inside a JSON object, which counted as one row"
        return [reason] * self.index.meta["nested"]

    def with_json_objects(self, fields: Sequence[str]) -> JsonSource:
        source = copy.copy(self)
        source._types = self._types | dict.fromkeys(fields, "json")
        source.features = {**self.features, **dict.fromkeys(fields, Json())}
        return source

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        text = self.read_rows(rows, reading.runtime)
        types = {name: self._types[name] for name in fields}
        json_type = types if self._rows_are_objects else self._types[_VALUE_FIELD]
        pieces = {}

        def parse_piece(start: int, stop: int) -> None:
            (valid, values), errors = _native.parse_json(take(text, slice(start, stop)), json_type)
            for row, offset, reason in errors:
                reading.reject(start + row, _explain(text[start + row], offset, reason))
            if not self._rows_are_objects:
                pieces[start] = dict.fromkeys(fields, _column((valid, values), json_type))
                return
            for row in np.flatnonzero(~valid).tolist():
                reading.reject(start + row, "the row is null, but the others are objects")
            by_field = dict(zip(types, map(_column, values, types.values()), strict=True))
            pieces[start] = (
                by_field if valid.all() else {n: nullable(by_field[n], valid) for n in by_field}
            )

        with reading.runtime.timed("decode"):
            piece_rows = len(rows) * _PIECE_BYTES // (len(text.data) + 1) + 1
            reading.runtime.spread(len(rows), parse_piece, piece_rows)
        return concat([pieces[start] for start in sorted(pieces)])


def _feature(json_type: Type, in_list: bool = False) -> Feature:
    if isinstance(json_type, dict):
        return nested.Struct(
            {name: _feature(inner) for name, inner in json_type.items()}, records=in_list
        )
    if isinstance(json_type, list):
        return nested.Sequence(_feature(json_type[0], in_list=True))
    return {"string": Text(), "json": Json(), "mixed": Json()}.get(json_type) or Value(json_type)


def _mixed_paths(json_type: Type, path: str) -> Iterator[str]:
    """Yields the path of each field that holds values of several types."""
    if isinstance(json_type, dict):
        for name, inner in json_type.items():
            yield from _mixed_paths(inner, f"{path}.{name}")
    elif isinstance(json_type, list):
        yield from _mixed_paths(json_type[0], f"{path}[]")
    elif json_type == "mixed":
        yield path


def _column(parsed: tuple[Any, Any], json_type: Type) -> Column:
    valid, values = parsed
    if isinstance(json_type, dict):
        values = {
            name: _column(part, json_type[name])
            for name, part in zip(json_type, values, strict=True)
        }
    elif isinstance(json_type, list):
        values = Ragged(_column(values[0], json_type[0]), values[1])
    elif isinstance(values, tuple):
        values = Blobs.packed(*values)
    return with_nulls(values, valid)


def _explain(row: bytes, offset: int, reason: str) -> str:
    excerpt = row[max(offset - 20, 0) : offset + 20].decode(errors="replace").strip()
    return (
        f"bad JSON at column {offset + 1}, near {excerpt!r}: {reason}. Each row must be one value"
    )


def _build(
    files: Files,
    writer: IndexWriter,
    max_line_length: int,
    field: str | None,
    orient: str,
    lines: bool,
) -> dict[str, Any]:
    dialect = Dialect.of_lines(True, max_line_length)
    layouts = find_layouts(files, field, orient, lines)
    copied = any(layout.form in TABLES for layout in layouts)
    label, count, size = "", 0, 0

    def chunks_of(number: int, read: Read) -> Iterator[Chunk]:
        nonlocal label, count, size
        label = files.label(number)
        for chunk in chunks_in(layouts[number], read, dialect, label, count):
            count += len(chunk.rows)
            if copied:
                writer.append("text", chunk.rows.data)
                chunk, size = replace(chunk, offset=size), size + len(chunk.rows.data)
            yield chunk

    shape, bad_count, first_bad = _native.JsonShape(), 0, None
    for first_row, chunk in index_rows(files, writer, chunks_of):
        errors = shape.add(chunk.rows)
        if errors and not bad_count:
            row, offset, reason = errors[0]
            first_bad = first_row + row, _explain(chunk.rows[row], offset, reason)
            location = f"{label}, line {chunk.lines[row]}"
        bad_count += len(errors)
    try:
        json_type, object_count, other_count = shape.result()
    except UnicodeDecodeError:
        raise DataError(f"{files.label(0)} has keys that are not UTF-8. Pass encoding=.") from None
    if first_bad and bad_count > object_count + other_count:
        raise DataError(
            f"{location}: {first_bad[1]}. Most rows are like this. Check that the file is "
            "JSON and is complete."
        )
    if not object_count + other_count:
        raise DataError(f"{files.label(0)} is empty: it has no JSON values.")
    if object_count and not isinstance(json_type, dict):
        raise DataError(
            f"The objects in {files.label(0)} have no keys, or exceed the limit of 16,384 "
            "different ones. Put such a mapping under one key."
        )
    return {
        "type": json_type,
        "bad": bad_count,
        "first_bad": first_bad,
        "copied": copied,
        "items": any(layout.form not in ("lines", "values") for layout in layouts),
        "nested": any(layout.stop is not None for layout in layouts),
    }
