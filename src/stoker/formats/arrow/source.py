"""The base class of sources whose rows are in blocks of Arrow arrays, in files or in memory."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from stoker import columns
from stoker.columns import Column, Ints, Ragged
from stoker.features.base import Context
from stoker.formats.arrow.chunks import (
    Chunk,
    RowRuns,
    chunk_like,
    chunk_of,
    gather,
    interleave,
    list_views,
)
from stoker.formats.arrow.embedded import load_file_contents
from stoker.formats.base import ListViews, Reading, Source, locate_rows
from stoker.storage.references import UNRESTRICTED


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """Some fields of a range of rows.

    A block stays in the parts in which it was decoded, because joining them would copy all the
    data. A damaged block has a single row of nulls, and `error_message` gives the reason.
    """

    parts: list[list[Chunk]]  # Each part has one chunk for each field.
    starts: list[int]  # The source row at which each part starts.
    error_message: str | None = None


# Stands for a block whose rows must be read with `ArrowSource.read_from_disk`.
ON_DISK = Block([], [])


class _MixedRows(NamedTuple):
    """Rows of which some are in memory, and the others were read from the disk."""

    parts: list[list[Chunk]]  # The parts in memory.
    from_disk: list[Column]
    row_runs: RowRuns  # The rows from the disk count as one more part, which saves a copy.
    positions: tuple[Ints, Ints]  # Of the rows in memory, and of the others.


class ArrowSource(Source):
    """A source that gathers rows from blocks. Subclasses provide the blocks through `fetch`."""

    schema: Any
    resolver = UNRESTRICTED
    starts: Ints  # The first row of each block, then the number of rows.

    def __len__(self) -> int:
        return int(self.starts[-1])

    @abstractmethod
    def fetch(
        self, numbers: Ints, which: Ints, rows: Ints, fields: Sequence[str], reading: Reading
    ) -> list[Block]:
        """Returns the blocks with these numbers. Row `i` will be read from `numbers[which[i]]`."""

    def read_from_disk(self, rows: Ints, fields: Sequence[str], reading: Reading) -> list[Column]:
        """Reads rows of blocks that `fetch` has returned as `ON_DISK`."""
        raise NotImplementedError

    def memory_groups(self, numbers: Ints, rows: Ints, fields: Sequence[str]) -> Ints | None:
        """Assigns blocks to groups that are fetched in turn. Returns None to fetch all at once."""
        return None

    def null_chunks(self, fields: Sequence[str]) -> list[Chunk]:
        """Returns a chunk with one null row for each field."""
        return [
            chunk_of(pa.nulls(1, field.type), field) for field in map(self.schema.field, fields)
        ]

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        by_field = self.stored(rows, fields, reading)
        for name, column in by_field.items():
            if not isinstance(column, np.ndarray):
                reject = partial(reading.reject, field=name)
                context = Context(
                    reject, lambda: np.zeros(len(rows), np.uint64), runtime=reading.runtime
                )
                by_field[name] = load_file_contents(
                    self.features[name], column, context, self.resolver
                )
        return by_field

    def stored(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        """Returns the columns as the table stores them, without loading the files they refer to."""
        if not len(rows) or not fields:
            chunks = zip(fields, self.null_chunks(fields), strict=True)
            return {name: gather([chunk], RowRuns(rows, rows)) for name, chunk in chunks}
        numbers, which = distinct(np.searchsorted(self.starts, rows, "right") - 1)
        if (memory_groups := self.memory_groups(numbers, rows, fields)) is None:
            gathered = self._gather(numbers, which, rows, np.arange(len(rows)), fields, reading)
            return dict(zip(fields, gathered, strict=True))
        by_group = [positions for _, positions in columns.groups(memory_groups[which])]
        parts = [
            self._gather(*distinct(numbers[which[at]]), rows[at], at, fields, reading)
            for at in by_group
        ]
        by_field = zip(fields, zip(*parts, strict=True), strict=True)
        return {name: interleave(pieces, by_group) for name, pieces in by_field}

    def read_views(
        self, rows: Ints, fields: Sequence[str], reading: Reading
    ) -> list[ListViews] | None:
        numbers, which = distinct(np.searchsorted(self.starts, rows, "right") - 1)
        if self.memory_groups(numbers, rows, fields) is not None:
            return None
        fetched = self.fetch(numbers, which, rows, fields, reading)
        if any(block.error_message for block in fetched):
            return None
        views: list[ListViews | None]
        if ON_DISK in fetched:
            views = self._views_with_disk(fetched, numbers, which, rows, fields, reading)
        else:
            parts, row_runs = self._locate_in_parts(fetched, numbers, which, rows)
            views = [list_views(chunks, row_runs) for chunks in zip(*parts, strict=True)]
        return None if None in views else [*filter(None, views)]

    def _views_with_disk(
        self,
        fetched: list[Block],
        numbers: Ints,
        which: Ints,
        rows: Ints,
        fields: Sequence[str],
        reading: Reading,
    ) -> list[ListViews | None]:
        """Returns views of rows, some of which must first be read from the disk."""
        mixed = self._read_mixed(fetched, numbers, which, rows, fields, reading)
        if not mixed.parts:
            return [*map(_views_of, mixed.from_disk)]
        return [
            list_views([*chunks, extra], mixed.row_runs)
            if (extra := chunk_like(chunks[0], column))
            else None
            for chunks, column in zip(zip(*mixed.parts, strict=True), mixed.from_disk, strict=True)
        ]

    def _gather(
        self,
        numbers: Ints,
        which: Ints,
        rows: Ints,
        positions: Ints,
        fields: Sequence[str],
        reading: Reading,
    ) -> list[Column]:
        """Gathers rows from blocks that can be fetched together.

        Row `i` is in block `numbers[which[i]]`, and at `positions[i]` in the whole request.
        """
        fetched = self.fetch(numbers, which, rows, fields, reading)
        for number, block in enumerate(fetched):
            if block.error_message:
                rows = np.where(which == number, block.starts[0], rows)
                for position in positions[which == number].tolist():
                    reading.reject(position, block.error_message)
        return self._copy_rows(fetched, numbers, which, rows, fields, reading)

    def _copy_rows(
        self,
        fetched: list[Block],
        numbers: Ints,
        which: Ints,
        rows: Ints,
        fields: Sequence[str],
        reading: Reading,
    ) -> list[Column]:
        """Copies rows of the fetched blocks, from memory or from the disk."""
        if ON_DISK not in fetched:
            parts, row_runs = self._locate_in_parts(fetched, numbers, which, rows)
            # Consecutive rows are copied as a single run.
            if len(parts) == 1 and (np.diff(rows) == 1).all():
                row_runs = RowRuns(row_runs.which[:1], row_runs.starts[:1], np.array([len(rows)]))
            return [gather(chunks, row_runs) for chunks in zip(*parts, strict=True)]
        mixed = self._read_mixed(fetched, numbers, which, rows, fields, reading)
        if not mixed.parts:
            return mixed.from_disk
        memory_runs = RowRuns(*(array[mixed.positions[0]] for array in mixed.row_runs[:2]))
        return [
            gather([*chunks, extra], mixed.row_runs)
            if (extra := chunk_like(chunks[0], column))
            else interleave([gather(chunks, memory_runs), column], mixed.positions)
            for chunks, column in zip(zip(*mixed.parts, strict=True), mixed.from_disk, strict=True)
        ]

    def _read_mixed(
        self,
        fetched: list[Block],
        numbers: Ints,
        which: Ints,
        rows: Ints,
        fields: Sequence[str],
        reading: Reading,
    ) -> _MixedRows:
        """Reads the rows that are on the disk, and locates those that are in memory."""
        in_memory = np.array([block is not ON_DISK for block in fetched])
        here, there = np.flatnonzero(in_memory[which]), np.flatnonzero(~in_memory[which])
        from_disk = self.read_from_disk(rows[there], fields, reading)
        parts: list[list[Chunk]] = []
        row_runs = RowRuns(np.empty_like(rows), np.empty_like(rows))
        if len(here):
            blocks = [block for block in fetched if block is not ON_DISK]
            block_of_row = (in_memory.cumsum() - 1)[which[here]]
            parts, (row_runs.which[here], row_runs.starts[here], _) = self._locate_in_parts(
                blocks, numbers[in_memory], block_of_row, rows[here]
            )
        row_runs.which[there], row_runs.starts[there] = len(parts), np.arange(len(there))
        return _MixedRows(parts, from_disk, row_runs, (here, there))

    def _locate_in_parts(
        self, fetched: list[Block], numbers: Ints, which: Ints, rows: Ints
    ) -> tuple[list[list[Chunk]], RowRuns]:
        """Returns the parts that hold the rows, and the position of each row in them."""
        parts = [part for block in fetched for part in block.parts]
        if len(parts) == len(fetched):
            return parts, RowRuns(which, rows - self.starts[numbers][which])
        starts = np.fromiter(chain.from_iterable(block.starts for block in fetched), np.int64)
        part_of_row, rows = locate_rows(starts, rows)
        used, which = distinct(part_of_row)
        return [parts[number] for number in used.tolist()], RowRuns(which, rows)


def _views_of(column: Column) -> ListViews | None:
    """Returns views of a column, or None unless it holds lists of numbers with no nulls."""
    if not (isinstance(column, Ragged) and isinstance(values := column.values, np.ndarray)):
        return None
    which = np.zeros(len(column), np.int64)
    return ListViews(
        [values.view(np.uint8)], values.dtype, which, column.offsets[:-1], column.lengths
    )


def is_sequential(numbers: Ints, rows: Ints) -> bool:
    """Returns whether a request for rows of these blocks looks like part of a sequential pass."""
    if rows[0] >= rows[-1] or rows[0] > rows[1] or numbers[-1] - numbers[0] >= len(numbers):
        return False
    return bool((rows[1:] >= rows[:-1]).all())


def distinct(numbers: Ints) -> tuple[Ints, Ints]:
    """Like `np.unique` with `return_inverse`, but needs no sort if the range is narrow."""
    lowest = numbers.min()
    if numbers.max() - lowest > 8 * len(numbers):
        return np.unique(numbers, return_inverse=True)
    offsets = numbers - lowest
    used = np.bincount(offsets) > 0
    return used.nonzero()[0] + lowest, (used.cumsum() - 1)[offsets]
