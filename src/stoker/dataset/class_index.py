"""The rows of each class or group, which `split` and `balance` keep in an index.

Class 0 is that of the nulls and of bad rows, and may be empty. The others are numbered in the order
of their first rows, so their numbers do not depend on how the labels are spelt or stored.

- `rows`: all rows, sorted by class.
- `starts`: where each class starts in `rows`, followed by the number of rows.
- `labels`, `label_lengths`: the text of the first field, for each class from 1.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from stoker.columns import Blobs, Ints, offsets_of, runs, take
from stoker.dataset.cached_index import FieldSelection, cached_index
from stoker.dataset.keys import KeyFields, KeyTable
from stoker.dataset.node import describe_error
from stoker.errors import DataError
from stoker.storage.files import digest
from stoker.storage.index import Index, IndexWriter, MemoryIndex

VERSION = 1


class Classes:
    """The rows of a node, grouped by the value of some fields."""

    def __init__(self, keys: KeyFields) -> None:
        names = digest(repr(keys.class_names).encode())
        self.keys = keys
        self.index: Index | MemoryIndex = cached_index(
            "classes", VERSION, keys.selection, partial(_build, keys), inputs=[keys.paths, names]
        )

    @property
    def sizes(self) -> Ints:
        return np.diff(self.index["starts"])

    def rows(self, classes: Ints, places: Ints) -> Ints:
        """Returns the row at a place among the rows of each of these classes."""
        return self.index.take("rows", self.index["starts"][classes] + places).astype(np.int64)

    def numbers(self) -> Ints:
        """Returns the class of each row."""
        numbers = np.empty(len(self.keys), np.int64)
        numbers[self.index["rows"]] = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return numbers

    def labels(self) -> Blobs:
        return Blobs.packed(self.index["labels"], offsets_of(self.index["label_lengths"]))

    def check_no_nulls(self, remedy: str) -> None:
        """Raises if a row has no value or cannot be read."""
        if count := int(self.sizes[0]):
            row = int(self.index.take("rows", np.zeros(1, np.int64))[0])
            error = self.keys.read(row).errors.get(0)
            first = describe_error(error) if error else f"{self.keys.node.describe(row)}."
            raise DataError(
                f"{count:,} row(s) have no value in {self.keys.label}, which {self.keys.option} "
                f"needs. The first is {first} {remedy}"
            )


def _build(
    keys: KeyFields, fields: FieldSelection, writer: IndexWriter, inputs: object
) -> dict[str, Any]:
    table, count, bad = KeyTable([False] * len(keys.paths)), 0, 0
    numbers = np.empty(len(keys), np.int32)
    for chunk in keys.chunks():
        if (bad := bad + len(chunk.errors)) == len(keys):
            raise chunk.errors[min(chunk.errors)]
        found = table.numbers(chunk, add=True) + 1
        numbers[chunk.start : chunk.start + len(found)] = found
        # The highest number so far rises at the first row of each class.
        highest = np.maximum.accumulate(np.append(np.int64(count), found))
        labels, count = take(chunk.fields[0], np.flatnonzero(np.diff(highest))), int(highest[-1])
        writer.append("labels", labels.data[runs(labels.starts, labels.lengths)])
        writer.append("label_lengths", labels.lengths)
    del table
    # NumPy sorts 16-bit numbers in linear time.
    rows = np.argsort(numbers.astype(np.uint16) if count < 1 << 16 else numbers, kind="stable")
    writer.append("rows", rows.astype(np.uint32) if len(rows) < 1 << 32 else rows)
    writer.append("starts", offsets_of(np.bincount(numbers, minlength=1)))
    return {"digest": digest(numbers.astype("<i4").tobytes())}
