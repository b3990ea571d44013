"""Hive-style partitions: columns whose values come from folder names such as `year=2024/`."""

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
from stoker.formats.base import (
    Matrix,
    Reading,
    RecordSource,
    Source,
    locate_rows,
)
from stoker.formats.messages import PayloadSource
from stoker.formats.wrapping import SourceWrapper
from stoker.storage.files import Files

_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def _partition_values(
    names: Iterable[str], taken: Collection[str]
) -> dict[str, tuple[str, list[Any]]]:
    """Returns each partition column's type ("int64" or "string") and its value for each file.

    A value is None if the file has no such folder. Columns named in `taken` are left out.
    """
    pairs_by_file = [
        {unquote(key): text for key, text in _PARTITION.findall(name)} for name in names
    ]
    columns: dict[str, tuple[str, list[Any]]] = {}
    for key in dict.fromkeys(key for pairs in pairs_by_file for key in pairs if key not in taken):
        texts = [pairs.get(key, _NULL_PARTITION) for pairs in pairs_by_file]
        values = [None if text == _NULL_PARTITION else unquote(text) for text in texts]
        if all(text is None or _INTEGER.fullmatch(text) for text in values):
            columns[key] = "int64", [None if text is None else int(text) for text in values]
        else:
            columns[key] = "string", values
    return columns


def partition_columns(files: Files, taken: Sequence[str]) -> dict[str, Any]:
    """Returns the partition columns as Arrow arrays, with one value for each file."""
    import pyarrow as pa

    partitions = _partition_values(files.each_name(), taken)
    return {key: pa.array(values, dtype) for key, (dtype, values) in partitions.items()}


def with_partitions(source: Source, root: str) -> Source:
    """Adds a column to a record source for each `key=value/` folder below `root`."""
    if not isinstance(source, RecordSource | PayloadSource) or source.files is None:
        return source
    # Labels are the user's original paths, even when decompressed copies are read instead.
    names = (source.files.label(n).removeprefix(root) for n in range(len(source.files)))
    if not (partitions := _partition_values(names, source.features)):
        return source
    starts = source.file_starts if isinstance(source, RecordSource) else source.records.starts
    return Partitioned(source, np.array(starts), partitions)


class Partitioned(SourceWrapper):
    """Wraps a source, and adds fields that have one value for each of its files."""

    def __init__(
        self, inner: Source, starts: Ints, values: Mapping[str, tuple[str, list[Any]]]
    ) -> None:
        super().__init__(inner)
        self._starts = starts
        self._columns: dict[str, Column] = {}
        self._valid = {}  # For each partition column, a mask of the files that have a value.
        # For each matrix that includes partition columns, this holds the positions at which to
        # insert them and their values for each file.
        self._inserts: dict[str, tuple[list[int], Any]] = {}
        features: dict[str, Feature] = dict(inner.features)
        for name, (dtype, column) in values.items():
            self._valid[name] = np.array([value is not None for value in column])
            if dtype == "string":
                encoded = ((value or "").encode(errors="surrogateescape") for value in column)
                features[name], self._columns[name] = Text(), Blobs.of(encoded)
            else:
                numbers = np.array([value or 0 for value in column], np.int64)
                features[name], self._columns[name] = Value("int64"), numbers
        self.features = features

    def is_added(self, field: str) -> bool:
        return field in self._columns or field in self._inserts

    def inner_fields(self, fields: Sequence[str]) -> list[str]:
        """Returns the fields that are stored in the files, and not in folder names."""
        return [name for name in fields if name not in self._columns]

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        stored = self.inner_fields(fields)
        columns = self.inner.read(rows, stored, reading) if stored or not fields else {}
        file_numbers = locate_rows(self._starts, rows)[0]
        for name in fields:
            if name in self._columns:
                valid = self._valid[name][file_numbers]
                columns[name] = with_nulls(take(self._columns[name], file_numbers[valid]), valid)
            elif name in self._inserts:
                positions, values = self._inserts[name]
                columns[name] = np.insert(columns[name], positions, values[file_numbers], axis=1)
        return {name: columns[name] for name in fields}

    def with_matrix(self, field: str, matrix: Matrix) -> Source | None:
        stored = self.inner_fields(matrix.columns)
        partitions = [
            (index, name) for index, name in enumerate(matrix.columns) if name in self._columns
        ]
        if not stored or any(name in self._inserts for name in stored):
            return None
        if (inner := self.inner.with_matrix(field, replace(matrix, columns=tuple(stored)))) is None:
            return None
        source = copy.copy(self)
        source.inner, source.features = inner, {**self.features, field: inner.features[field]}
        if partitions:
            columns = [self._columns[name] for _, name in partitions]
            if not all(self._valid[name].all() for _, name in partitions) or Blobs in map(
                type, columns
            ):
                return None
            with np.errstate(over="ignore"):
                values = np.stack(columns, axis=1).astype(matrix.dtype)
            if not np.array_equal(values.T, columns):
                return None
            # `np.insert` takes positions in the matrix as it is before any insertion.
            positions = [index - earlier for earlier, (index, _) in enumerate(partitions)]
            source._inserts = {**self._inserts, field: (positions, values)}
            source.features = {**self.features, field: Value(matrix.dtype, (len(matrix.columns),))}
        return source
