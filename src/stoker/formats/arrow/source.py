"""What Parquet files, Arrow files and tables in memory share: rows in blocks of Arrow arrays."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from stoker import columns
from stoker.columns import Column, Ints
from stoker.features.base import Context
from stoker.formats.arrow.chunks import Chunk, Picks, chunk_of, gather, list_views
from stoker.formats.arrow.embedded import unwrap
from stoker.formats.base import ListViews, Reading, Source, locate_rows
from stoker.order import lanes
from stoker.storage.references import ANYWHERE


@dataclass(frozen=True, slots=True)
class Block:
    """Some fields of a run of rows. A damaged block has one row of nulls, and says why.

    It stays in the parts that it was decoded in, since joining them would copy it all.
    """

    parts: list[list[Chunk]]  # Each has a chunk for each field.
    starts: list[int]  # The row of the source with which each part starts.
    damage: str | None = None


class ArrowSource(Source):
    schema: Any
    home = ANYWHERE
    starts: Ints  # The first row of each block, then the number of rows.

    def __len__(self) -> int:
        return int(self.starts[-1])

    @abstractmethod
    def fetch(
        self, numbers: Ints, rows: Ints, fields: Sequence[str], reading: Reading
    ) -> list[Block]:
        """The blocks with these numbers, which are wanted for these rows."""

    def costs(self, numbers: Ints, fields: Sequence[str]) -> Ints:
        """Roughly the memory that holding each of these blocks takes."""
        return np.zeros_like(numbers)

    def blank(self, fields: Sequence[str]) -> list[Chunk]:
        return [
            chunk_of(pa.nulls(1, field.type), field) for field in map(self.schema.field, fields)
        ]

    def read(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        found = self.stored(rows, fields, reading)
        for name, column in found.items():
            if not isinstance(column, np.ndarray):
                reject = partial(reading.reject, field=name)
                context = Context(
                    reject, lambda: np.zeros(len(rows), np.uint64), runtime=reading.runtime
                )
                found[name] = unwrap(self.features[name], column, context, self.home)
        return found

    def stored(self, rows: Ints, fields: Sequence[str], reading: Reading) -> dict[str, Column]:
        """The columns just as the table holds them."""
        if not len(rows) or not fields:
            chunks = zip(fields, self.blank(fields), strict=True)
            return {name: gather([chunk], Picks(rows, rows)) for name, chunk in chunks}
        numbers, which = _distinct(np.searchsorted(self.starts, rows, "right") - 1)
        if (waves := self._waves(numbers, fields)) is None:
            return self._gather(numbers, which, rows, np.arange(len(rows)), fields, reading)
        parts, taken = [], []
        for _, places in columns.groups(waves[which]):
            own = _distinct(numbers[which[places]])
            parts.append(self._gather(*own, rows[places], places, fields, reading))
            taken.append(places)
        return columns.take(columns.concat(parts), np.argsort(np.concatenate(taken)))

    def read_views(
        self, rows: Ints, fields: Sequence[str], reading: Reading
    ) -> list[ListViews] | None:
        numbers, which = _distinct(np.searchsorted(self.starts, rows, "right") - 1)
        if self._waves(numbers, fields) is not None:
            return None
        held = self.fetch(numbers, rows, fields, reading)
        if any(block.damage for block in held):
            return None
        parts, picks = self._pick(held, numbers, which, rows)
        found = [list_views(chunks, picks) for chunks in zip(*parts, strict=True)]
        return None if None in found else [*filter(None, found)]

    def _waves(self, numbers: Ints, fields: Sequence[str]) -> Ints | None:
        """A group for each block, unless they may all be in memory together."""
        costs = self.costs(numbers, fields)
        if costs[:-1].sum() < lanes.BLOCK_MEMORY // 2:
            return None
        return (np.cumsum(costs) - costs) // (lanes.BLOCK_MEMORY // 2)

    def _gather(
        self,
        numbers: Ints,
        which: Ints,
        rows: Ints,
        places: Ints,
        fields: Sequence[str],
        reading: Reading,
    ) -> dict[str, Column]:
        """Row i lies in the block `numbers[which[i]]`, and at `places[i]` in the request."""
        held = self.fetch(numbers, rows, fields, reading)
        for number, block in enumerate(held):
            if block.damage:
                rows = np.where(which == number, block.starts[0], rows)
                for place in places[which == number].tolist():
                    reading.reject(place, block.damage)
        parts, picks = self._pick(held, numbers, which, rows)
        if len(parts) == 1 and (np.diff(rows) == 1).all():
            picks = Picks(picks.which[:1], picks.starts[:1], np.array([len(rows)]))
        by_field = zip(fields, zip(*parts, strict=True), strict=True)
        return {name: gather(chunks, picks) for name, chunks in by_field}

    def _pick(
        self, held: list[Block], numbers: Ints, which: Ints, rows: Ints
    ) -> tuple[list[list[Chunk]], Picks]:
        """The parts that hold the rows, and where."""
        parts = [part for block in held for part in block.parts]
        if len(parts) == len(held):
            return parts, Picks(which, rows - self.starts[numbers][which])
        starts = np.fromiter(chain.from_iterable(block.starts for block in held), np.int64)
        of_row, rows = locate_rows(starts, rows)
        used, which = _distinct(of_row)
        return [parts[number] for number in used.tolist()], Picks(which, rows)


def _distinct(blocks: Ints) -> tuple[Ints, Ints]:
    """`np.unique` with its inverse, without sorting where the numbers lie close together."""
    first = blocks.min()
    if blocks.max() - first > 8 * len(blocks):
        return np.unique(blocks, return_inverse=True)
    near = blocks - first
    used = np.bincount(near) > 0
    return used.nonzero()[0] + first, (used.cumsum() - 1)[near]
