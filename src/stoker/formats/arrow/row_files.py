"""Stores decoded blocks in the disk cache row by row, so that one read fetches a whole row.

`rust/core/src/row_file.rs` defines the format. Each column is a fixed series of buffers: a mask of
its nulls, and then its values, or its lengths and the buffers of its items.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import numpy as np

from stoker import _native, memory
from stoker.columns import Blobs, Bytes, Column, Ints, Nullable, Ragged, offsets_of
from stoker.formats.arrow.chunks import Chunk, RowRuns, gather

VERSION = 1
# Rows are encoded in steps of about this size.
_STEP_BYTES = 4 << 20

# The bytes of a buffer, or None if all are 1; the first item of each row; the size of an item.
_Buffer = tuple[Bytes | None, Ints, int]


def write_rows(
    out: BinaryIO, encoder: _native.RowEncoder, parts: Iterable[tuple[list[Chunk], int]]
) -> None:
    """Writes a file from parts, each of which is a chunk for each field and a number of rows."""
    offsets = [np.zeros(1, np.int64)]
    for chunks, count in parts:
        step = max(count * _STEP_BYTES // (sum(map(_gathered_bytes, chunks)) + 8 * count + 1), 1)
        for start in range(0, count, step):
            rows = min(step, count - start)
            run, bounds = RowRuns(*np.array([[0], [start], [rows]])), np.arange(rows + 1)
            buffers = [part for chunk in chunks for part in _split(gather([chunk], run), bounds)]
            records, ends = encoder.encode(buffers, rows)
            out.write(records.data)
            offsets.append(ends + offsets[-1][-1])
    out.writelines(ends.astype("<i8", copy=False).data for ends in offsets)


def _gathered_bytes(chunk: Chunk) -> int:
    """Returns a limit on the size of all the chunk's rows once dictionaries are expanded."""
    if chunk.form == "indices":
        values = chunk.inner[0]
        if values.form == "bytes":
            longest = 8 + int(np.diff(values.data.view(values.dtype)).max(initial=0))
        else:
            longest = values.dtype.itemsize if values.form == "values" else _gathered_bytes(values)
        return len(chunk.data) // chunk.dtype.itemsize * longest
    if chunk.form == "objects":
        return 0
    inner = chunk.inner.values() if chunk.form == "struct" else chunk.inner
    return len(chunk.data) + sum(map(_gathered_bytes, inner))


def _split(column: Column, bounds: Ints) -> Iterator[_Buffer]:
    """Yields the buffers of a gathered column, whose values from `bounds[i]` on are in row `i`."""
    if isinstance(column, Nullable):
        yield column.valid.view(np.uint8), bounds, 1
        column, bounds = column.values, offsets_of(column.valid)[bounds]
    else:
        yield None, bounds, 1
    match column:
        case np.ndarray():
            yield column.view(np.uint8), bounds, column.itemsize
        case Blobs():
            yield column.lengths.astype(np.int64, copy=False).view(np.uint8), bounds, 8
            yield column.data, offsets_of(column.lengths)[bounds], 1
        case Ragged():
            yield column.lengths.view(np.uint8), bounds, 8
            yield from _split(column.values, column.offsets[bounds])
        case dict():
            for inner in column.values():
                yield from _split(inner, bounds)


def count_buffers(templates: Sequence[Column]) -> int:
    """Returns the number of buffers that columns like these empty ones have."""
    return sum(1 for column in templates for _ in _split(column, np.zeros(1, np.int64)))


def unpack_rows(
    records: _native.RowRecords, referenced: Bytes, templates: Sequence[Column]
) -> list[Column]:
    """Returns the columns of some records. `templates` are empty columns of the same types."""
    buffers = [memory.empty((size,), np.uint8) for size in records.sizes]
    records.unpack(referenced, buffers)
    remaining = iter(buffers)
    return [_join(template, remaining) for template in templates]


def _join(template: Column, buffers: Iterator[Bytes]) -> Column:
    """Reverses `_split`."""
    valid = next(buffers).view(bool)
    column: Column
    match template:
        case np.ndarray():
            column = next(buffers).view(template.dtype)
        case Blobs():
            lengths = next(buffers).view(np.int64)
            column = Blobs(next(buffers), offsets_of(lengths)[:-1], lengths)
        case Ragged():
            offsets = offsets_of(next(buffers).view(np.int64))
            column = Ragged(_join(template.values, buffers), offsets)
        case dict():
            column = {name: _join(inner, buffers) for name, inner in template.items()}
        case _:
            column = []  # A column of the null type has no values.
    return column if valid.all() else Nullable(column, valid)
