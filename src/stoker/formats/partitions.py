"""Columns that come from folder names such as `year=2024/`."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import numpy as np

from stoker.columns import Blobs, Column, Ints, take, with_nulls
from stoker.features.base import Feature
from stoker.features.text import Text
from stoker.features.values import Value
from stoker.formats.base import ListViews, Matrix, Reading, RecordSource, Source, locate_rows
from stoker.formats.messages import PayloadSource
from stoker.order.lanes import Blocks
from stoker.storage.files import Extents, Files

_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


def _values(names: Iterable[str], taken: Collection[str]) -> dict[str, tuple[str, list[Any]]]:
    """For each column, "int64" or "string", and a value or None for each file."""
    found = [{unquote(key): text for key, text in _PARTITION.findall(name)} for name in names]
    columns: dict[str, tuple[str, list[Any]]] = {}
    for key in dict.fromkeys(key for pairs in found for key in pairs if key not in taken):
        texts = [pairs.get(key, _NULL_PARTITION) for pairs in found]
        values = [None if text == _NULL_PARTITION else unquote(text) for text in texts]
        if all(text is None or _WHOLE.fullmatch(text) for text in values):
            columns[key] = "int64", [None if text is None else int(text) for text in values]
        else:
            columns[key] = "string", values
    return columns


def partition_columns(files: Files, taken: Sequence[str]) -> dict[str, Any]:
    """The columns that the folders stand for, as Arrow arrays with a value for each file."""
    import pyarrow as pa

    found = _values(files.each_name(), taken)
    return {key: pa.array(values, type) for key, (type, values) in found.items()}


def with_partitions(source: Source, root: str) -> Source:
    """A source of records, with a column for each `key=value/` folder below `root`."""
    if not isinstance(source, RecordSource | PayloadSource) or source.files is None:
        return source
    # The labels are the paths of the user's files, also where expanded copies are read.
    names = (source.files.label(n).removeprefix(root) for n in range(len(source.files)))
    if not (found := _values(names, source.features)):
        return source
    starts = source.file_starts if isinstance(source, RecordSource) else source.records.starts
    return Partitioned(source, np.array(starts), found)


class Partitioned(Source):
    """The rows of another source, with fields that have one value for each of its files."""

    def __init__(
        self, inner: Source, starts: Ints, values: Mapping[str, tuple[str, list[Any]]]
    ) -> None:
        self.inner, self.files, self._starts = inner, inner.files, starts
        self._columns: dict[str, Column] = {}
        self._valid = {}
        # For each matrix with folders' columns in it: their places in it, and each file's values.
        self._inserts: dict[str, tuple[list[int], Any]] = {}
        features: dict[str, Feature] = dict(inner.features)
        for name, (type, column) in values.items():
            self._valid[name] = np.array([value is not None for value in column])
            if type == "string":
                encoded = ((value or "").encode(errors="surrogateescape") for value in column)
                features[name], self._columns[name] = Text(), Blobs.of(encoded)
            else:
                numbers = np.array([value or 0 for value in column], np.int64)
                features[name], self._columns[name] = Value("int64"), numbers
        self.features = features

    def __len__(self) -> int:
        return len(self.inner)

    def _stored(self, fields: Sequence[str]) -> list[str]:
        return [name for name in fields if name not in self._columns]

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        stored = self._stored(fields)
        found = self.inner.read(rows, stored, reading) if stored or not fields else {}
        numbers = locate_rows(self._starts, rows)[0]
        for name in fields:
            if name in self._columns:
                valid = self._valid[name][numbers]
                found[name] = with_nulls(take(self._columns[name], numbers[valid]), valid)
            elif name in self._inserts:
                places, values = self._inserts[name]
                found[name] = np.insert(found[name], places, values[numbers], axis=1)
        return {name: found[name] for name in fields}

    def with_matrix(self, field: str, matrix: Matrix) -> Source | None:
        stored = self._stored(matrix.columns)
        own = [(at, name) for at, name in enumerate(matrix.columns) if name in self._columns]
        if not stored or any(name in self._inserts for name in stored):
            return None
        if (inner := self.inner.with_matrix(field, replace(matrix, columns=tuple(stored)))) is None:
            return None
        source = copy.copy(self)
        source.inner, source.features = inner, {**self.features, field: inner.features[field]}
        if own:
            columns = [self._columns[name] for _, name in own]
            if not all(self._valid[name].all() for _, name in own) or Blobs in map(type, columns):
                return None
            with np.errstate(over="ignore"):
                values = np.stack(columns, axis=1).astype(matrix.dtype)
            if not np.array_equal(values.T, columns):
                return None
            places = [at - earlier for earlier, (at, _) in enumerate(own)]
            source._inserts = {**self._inserts, field: (places, values)}
            source.features = {**self.features, field: Value(matrix.dtype, (len(matrix.columns),))}
        return source

    def read_views(
        self, rows: Ints, fields: Sequence[str], reading: Reading
    ) -> list[ListViews] | None:
        plain = not any(name in self._columns or name in self._inserts for name in fields)
        return self.inner.read_views(rows, fields, reading) if plain else None

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents | None:
        stored = self._stored(fields)
        return self.inner.extents(rows, stored) if stored or not fields else None

    def blocks(self, fields: Sequence[str]) -> Blocks | None:
        return self.inner.blocks(self._stored(fields))

    def describe(self, row: int) -> str:
        return self.inner.describe(row)

    def identity(self) -> Any:
        return self.inner.identity()

    def corrections(self) -> Sequence[str]:
        return self.inner.corrections()

    def settings(self) -> Mapping[str, Any]:
        return self.inner.settings()
