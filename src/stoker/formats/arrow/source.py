"""What Parquet files, Arrow files and tables in memory share: rows in blocks of Arrow arrays."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from stoker import columns
from stoker.columns import Column, Ints
from stoker.features.base import Context
from stoker.formats.arrow.chunks import Chunk, Picks, chunk_of, gather
from stoker.formats.arrow.embedded import unwrap
from stoker.formats.arrow.home import ANYWHERE
from stoker.formats.base import Reading, Source, locate_rows
from stoker.order import lanes


@dataclass(frozen=True, slots=True)
class Block:
    """Some fields of a run of rows. A damaged block has one row of nulls, and says why."""

    chunks: list[Chunk]
    damage: str | None = None


class ArrowSource(Source):
    schema: Any
    home = ANYWHERE
    starts: Ints  # The first row of each block, then the number of rows.

    def __len__(self) -> int:
        return int(self.starts[-1])

    @abstractmethod
    def fetch(self, numbers: Ints, fields: Sequence[str], reading: Reading) -> list[Block]:
        """These blocks, with a chunk for each field."""

    def costs(self, numbers: Ints, fields: Sequence[str]) -> Ints:
        """Roughly the memory that holding each of these blocks takes."""
        return np.zeros_like(numbers)

    def blank(self, fields: Sequence[str], damage: str | None = None) -> Block:
        nulls = (pa.nulls(1, self.schema.field(name).type) for name in fields)
        return Block([chunk_of(array) for array in nulls], damage)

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
            chunks = zip(fields, self.blank(fields).chunks, strict=True)
            return {name: gather([chunk], Picks(rows, rows)) for name, chunk in chunks}
        blocks, rows = locate_rows(self.starts, rows)
        waves = list(self._waves(blocks, fields))
        parts = [self._gather(blocks[wave], rows[wave], wave, fields, reading) for wave in waves]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(waves))
        return columns.take(columns.concat(parts), order)

    def _waves(self, blocks: Ints, fields: Sequence[str]) -> Iterator[Ints]:
        """The places of a request in groups whose blocks may be in memory together."""
        numbers, which = _distinct(blocks)
        costs = self.costs(numbers, fields)
        wave = (np.cumsum(costs) - costs) // (lanes.BLOCK_MEMORY // 2)
        if not wave[-1]:
            return iter([np.arange(len(blocks))])
        return (places for _, places in columns.groups(wave[which]))

    def _gather(
        self, blocks: Ints, rows: Ints, places: Ints, fields: Sequence[str], reading: Reading
    ) -> dict[str, Column]:
        numbers, which = _distinct(blocks)
        held = self.fetch(numbers, fields, reading)
        for number, block in enumerate(held):
            if block.damage:
                rows = np.where(which == number, 0, rows)
                for place in places[which == number].tolist():
                    reading.reject(place, block.damage)
        picks = Picks(which, rows)
        if len(held) == 1 and (np.diff(rows) == 1).all():
            picks = Picks(which[:1], rows[:1], np.array([len(rows)]))
        return {
            name: gather([block.chunks[i] for block in held], picks)
            for i, name in enumerate(fields)
        }


def _distinct(blocks: Ints) -> tuple[Ints, Ints]:
    """`np.unique` with its inverse, without sorting where the numbers lie close together."""
    first = blocks.min()
    if blocks.max() - first > 8 * len(blocks):
        return np.unique(blocks, return_inverse=True)
    near = blocks - first
    used = np.bincount(near) > 0
    return np.flatnonzero(used) + first, (np.cumsum(used) - 1)[near]
