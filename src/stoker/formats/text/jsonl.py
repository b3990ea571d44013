"""Reads the rows of JSON Lines and other JSON files as columns."""

from __future__ import annotations

import copy
import logging
import re
from collections.abc import Iterator, Sequence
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
from stoker.errors import OptionError, check_choice
from stoker.features import nested
from stoker.features.base import Feature
from stoker.features.text import Json, Text
from stoker.features.values import Value
from stoker.formats.base import Reading, locate_rows
from stoker.formats.text.dialect import MAX_LINE_LENGTH
from stoker.formats.text.indexed import RowSource
from stoker.formats.text.json_index import explain, open_json_index
from stoker.formats.text.json_rows import TABLES
from stoker.runtime import INLINE, Runtime
from stoker.storage.compression import expand
from stoker.storage.files import Extents, Files
from stoker.storage.index import Index

# An inferred JSON type: the name of a scalar type, a list of one type, or a dict of types.
Type: TypeAlias = Any

log = logging.getLogger("stoker")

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
    return JsonSource(files, open_json_index(files, **options))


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
                reading.reject(start + row, explain(text[start + row], offset, reason))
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
