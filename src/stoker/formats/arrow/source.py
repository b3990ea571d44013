"""The base class of sources whose rows are in blocks of Arrow arrays, in files or in memory."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from stoker import _native, columns
from stoker.columns import Column, Ints
from stoker.features.file_places import holds_media
from stoker.formats.arrow.chunks import Chunk, RowRuns, chunk_like, chunk_of, gather, interleave
from stoker.formats.base import Reading, Source
from stoker.formats.resident import HasResident, Resident, Together
from stoker.order.recent import Recent

# A source keeps track of the blocks of this many sets of fields.
_FIELD_SETS = 256


class ArrowBlocks(Resident):
    """Blocks whose parts have one chunk for each field.

    A block stays in the parts in which it was decoded, because joining them would copy all the
    data. A damaged block has a single row of nulls.
    """

    def __init__(self, schema: Any, starts: Ints, fields: Sequence[str]) -> None:
        self.table = _native.BlockTable(starts)
        self.schema_fields = [*map(schema.field, fields)]

    @cached_property
    def null_chunks(self) -> list[Chunk]:
        """A chunk with one null row for each field."""
        return [chunk_of(pa.nulls(1, field.type), field) for field in self.schema_fields]

    @cached_property
    def no_rows(self) -> list[Column]:
        """An empty column for each field."""
        return [gather([chunk], RowRuns(*np.zeros((2, 0), np.int64))) for chunk in self.null_chunks]

    @cached_property
    def item_dtypes(self) -> Sequence[np.dtype[Any] | None]:
        return [chunk.inner[0].dtype if _holds_lists(chunk) else None for chunk in self.null_chunks]

    @cached_property
    def kind(self) -> Hashable:
        schema = pa.schema(field.with_name("") for field in self.schema_fields)
        return schema.serialize().to_pybytes()

    def memory_groups(self, numbers: Ints) -> Ints:
        """Assigns blocks to groups that fit in memory."""
        return np.zeros_like(numbers)

    def gather(
        self, together: Together, sources: Ints | None, rows: Ints, reading: Reading
    ) -> list[Column] | None:
        if (found := together.find(sources, rows, reading.runtime)) is None:
            return None
        parts, (which, starts, absent), errors = found
        for index, reason in errors:
            reading.reject(index, reason)
        if not len(absent):
            row_runs = RowRuns(which, starts)
            # Consecutive rows are copied as a single run.
            if len(parts) == 1 and (np.diff(starts) == 1).all():
                row_runs = RowRuns(which[:1], starts[:1], np.array([len(rows)]))
            return [gather(chunks, row_runs) for chunks in zip(*parts, strict=True)]
        positions, pieces = zip(
            *together.from_disk(sources, rows, absent, reading.runtime), strict=True
        )
        if not parts and len(pieces) == 1:
            return pieces[0]
        # The rows from the disk count as further parts, which saves a copy.
        in_memory = np.flatnonzero(which >= 0)
        for number, at in enumerate(positions, len(parts)):
            which[at], starts[at] = number, np.arange(len(at))
        gathered = []
        for field, model in enumerate(self.null_chunks):
            chunks, read = [part[field] for part in parts], [piece[field] for piece in pieces]
            extra = [chunk for column in read if (chunk := chunk_like(model, column))]
            if len(extra) == len(read):
                gathered.append(gather([*chunks, *extra], RowRuns(which, starts)))
            else:
                here = gather(chunks or [model], RowRuns(which[in_memory], starts[in_memory]))
                gathered.append(interleave([here, *read], [in_memory, *positions]))
        return gathered


def part_of(first_row: int, chunks: list[Chunk]) -> tuple[Any, ...]:
    """Returns a part of a `_native.Block`."""
    # A pack never asks for a null list, so only null items keep it from using the buffers.
    if not all(_holds_lists(chunk) and chunk.inner[0].valid is None for chunk in chunks):
        return first_row, chunks, []
    return first_row, chunks, [(c.inner[0].data, c.data, c.dtype.itemsize) for c in chunks]


def _holds_lists(chunk: Chunk) -> bool:
    return chunk.form == "lists" and chunk.inner[0].form == "values"


class ArrowSource(Source, HasResident):
    """A source that gathers rows from blocks. Subclasses provide the blocks."""

    schema: Any
    starts: Ints  # The first row of each block, then the number of rows.

    @cached_property
    def path_fields(self) -> Collection[str]:  # type: ignore[override]
        """Hugging Face stores each picture, sound or video as a dict of `bytes` and `path`."""
        return {name for name, feature in self.features.items() if holds_media(feature)}

    def __len__(self) -> int:
        return int(self.starts[-1])

    @abstractmethod
    def open_blocks(self, fields: Sequence[str]) -> ArrowBlocks:
        """Returns a new record of the blocks of these fields."""

    @cached_property
    def _blocks(self) -> Recent[tuple[str, ...], ArrowBlocks]:
        return Recent(_FIELD_SETS)

    def resident(self, fields: Sequence[str]) -> ArrowBlocks:
        return self._blocks.get(tuple(fields), self.open_blocks)

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        return self.stored(rows, fields, reading)

    def stored(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        """Returns the columns as the table stores them, without loading the files they refer to."""
        blocks = self.resident(fields)
        if not len(rows) or not fields:
            return dict(zip(fields, blocks.no_rows, strict=True))
        rows = np.ascontiguousarray(rows, np.int64)
        if blocks.row_numbers is not None:
            rows = blocks.row_numbers[rows]
        return dict(zip(fields, self._gather(blocks, rows, reading), strict=True))

    def _gather(self, blocks: ArrowBlocks, rows: Ints, reading: Reading) -> list[Column]:
        """Reads the rows at once if their blocks fit in memory, and otherwise in groups."""
        if (gathered := Together([blocks]).columns(None, rows, reading)) is not None:
            return gathered
        numbers, which = distinct(np.searchsorted(self.starts, rows, "right") - 1)
        by_group = [at for _, at in columns.groups(blocks.memory_groups(numbers)[which])]

        def reject(at: Ints, index: int, reason: str, field: str | None = None) -> None:
            reading.reject(int(at[index]), reason, field)

        parts = [
            self._gather(blocks, rows[at], replace(reading, reject=partial(reject, at)))
            for at in by_group
        ]
        return [interleave(pieces, by_group) for pieces in zip(*parts, strict=True)]


def distinct(numbers: Ints) -> tuple[Ints, Ints]:
    """Like `np.unique` with `return_inverse`, but needs no sort if the range is narrow."""
    lowest = numbers.min()
    if numbers.max() - lowest > 8 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    offsets = numbers - lowest
    used = np.bincount(offsets) > 0
    return used.nonzero()[0] + lowest, (used.cumsum() - 1)[offsets]
