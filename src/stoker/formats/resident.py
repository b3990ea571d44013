"""Reads rows from the blocks that any number of sources have in memory, in one native call.

Python runs only when a block is missing, so a request costs about the same for any number of blocks
and sources. A `_native.Block` consists of parts, each of which is a tuple of its first row in the
block, its Arrow chunks, and where each field's lists of numbers lie. That is one of:

- for Arrow, the items, the offsets, and the bytes of an offset;
- for Megatron, the `.bin` file, the arrays of the `.idx` file, and the sizes of `in_megatron`;
- for a flat stream, the file and the sizes of `in_stream`. Both are in `gather/lists.rs`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from stoker import _native, memory
from stoker.columns import Column, Ints, Ragged, groups, offsets_of
from stoker.formats.base import ListViews, Reading, Source
from stoker.formats.wrapping import SourceWrapper
from stoker.runtime import Runtime
from stoker.storage.blocks import memory_limit


class Missing(NamedTuple):
    """A block that is not in its table, or whose mapped file may have changed."""

    source: int
    number: int
    sequential: bool  # Whether the source's rows in the request look like part of a pass in order.
    request_rows: int  # The number of those rows.


class Resident(ABC):
    """The blocks of some fields of one source, in one process."""

    table: _native.BlockTable
    # The row of the table for each row of the source, if they differ.
    row_numbers: Ints | None = None

    @property
    @abstractmethod
    def item_dtypes(self) -> Sequence[np.dtype[Any] | None]:
        """For each field, the dtype of its items, or None unless it holds lists of numbers."""

    @property
    def kind(self) -> Hashable:
        """Sources of equal kinds can be gathered together."""
        return tuple(self.item_dtypes)

    @abstractmethod
    def load(self, block: Missing, wait: bool) -> _native.Block | None:
        """Returns a block. Without `wait`, it is None if another thread is loading it."""

    def load_after(self, block: Missing) -> None:  # noqa: B027
        """Loads a block that a sequential pass will need, instead of waiting for this one."""

    def memory_needed(self, blocks: Sequence[Missing]) -> int:
        """Returns the bytes that reading these blocks together takes beyond reading each alone."""
        return 0

    def read_from_disk(self, rows: Ints, runtime: Runtime) -> list[Column]:
        """Reads rows of blocks that have no parts."""
        raise NotImplementedError

    def gather(
        self, together: Together, sources: Ints | None, rows: Ints, reading: Reading
    ) -> list[Column] | None:
        """Does the work of `Together.columns` for sources of this kind."""
        lists = together.lists(sources, rows, reading.runtime)
        return None if lists is None else [*map(_copied, lists)]


class HasResident(ABC):
    """A source that can keep its rows in memory, or map them."""

    @abstractmethod
    def resident(self, fields: Sequence[str]) -> Resident | None:
        """Returns the blocks of these fields, or None if they cannot be read in this way."""


def resident_of(source: Source, fields: Sequence[str]) -> Resident | None:
    """Returns the blocks of some fields of any source, if it keeps them in memory."""
    while isinstance(source, SourceWrapper) and not any(map(source.is_added, fields)):
        source = source.inner
    return source.resident(fields) if isinstance(source, HasResident) else None


class Together:
    """Several sources' blocks, whose fields match in number and type.

    Each method reads row `rows[i]` of source `sources[i]`, or by default of the first.
    """

    def __init__(self, residents: Sequence[Resident]) -> None:
        self._residents, self._tables = residents, [resident.table for resident in residents]

    @cached_property
    def _dtypes(self) -> list[np.dtype[Any]]:
        return [dtype for dtype in self._residents[0].item_dtypes if dtype is not None]

    def columns(self, sources: Ints | None, rows: Ints, reading: Reading) -> list[Column] | None:
        """Returns encoded columns, or None if each source has to read its rows by itself."""
        return self._residents[0].gather(self, sources, rows, reading)

    def find(
        self, sources: Ints | None, rows: Ints, runtime: Runtime
    ) -> tuple[list[Any], list[Ints], list[tuple[int, str]]] | None:
        """Returns the result of `_native.find_rows`, or None if the blocks do not fit in memory."""
        return _native.find_rows(self._tables, sources, rows, partial(self._load, runtime))

    def lists(self, sources: Ints | None, rows: Ints, runtime: Runtime) -> list[ListViews] | None:
        """Returns zero-copy views of fields that have `item_dtypes`, or None if a row is bad."""
        dtypes, load = self._dtypes, partial(self._load, runtime)
        if (found := _native.find_lists(self._tables, sources, rows, load, len(dtypes))) is None:
            return None
        fields, which, absent = found
        views = [
            ListViews(buffers, dtype, which, starts, lengths)
            for dtype, (buffers, starts, lengths) in zip(dtypes, fields, strict=True)
        ]
        for at, columns in self.from_disk(sources, rows, absent, runtime) if len(absent) else ():
            which[at] = len(views[0].buffers)
            for view, column in zip(views, columns, strict=True):
                if not (isinstance(column, Ragged) and isinstance(column.values, np.ndarray)):
                    return None
                view.buffers.append(column.values.view(np.uint8))
                view.starts[at], view.lengths[at] = column.offsets[:-1], column.lengths
        return views

    def from_disk(
        self, sources: Ints | None, rows: Ints, absent: Ints, runtime: Runtime
    ) -> Iterator[tuple[Ints, list[Column]]]:
        """Reads the rows at the indices `absent`. Yields each source's indices and its columns."""
        for source, chosen in [(0, slice(None))] if sources is None else groups(sources[absent]):
            at = absent[chosen]
            yield at, self._residents[source].read_from_disk(rows[at], runtime)

    def _load(self, runtime: Runtime, found: list[tuple[Any, ...]]) -> list[Any] | None:
        """Returns the missing blocks, or None if they do not fit in memory together."""
        missing, residents = [*map(Missing._make, found)], self._residents
        by_source: dict[int, list[Missing]] = {}
        for block in missing:
            by_source.setdefault(block.source, []).append(block)
        needed = sum(residents[n].memory_needed(blocks) for n, blocks in by_source.items())
        if needed and needed >= memory_limit() // 2:
            return None
        loaded: list[Any] = [None] * len(missing)

        def load_some(start: int, stop: int) -> None:
            for index, block in enumerate(missing[start:stop], start):
                loaded[index] = residents[block.source].load(block, wait=False)

        # Threads often need the same blocks. A thread first decodes those that no other is
        # decoding, and waits for the rest only after that.
        runtime.spread(len(missing), load_some)
        pending = [(index, block) for index, block in enumerate(missing) if loaded[index] is None]
        if pending and (last := pending[-1][1]).sequential:
            residents[last.source].load_after(last)
        for index, block in pending:
            loaded[index] = residents[block.source].load(block, wait=True)
        return loaded


def _copied(lists: ListViews) -> Ragged:
    offsets = offsets_of(lists.lengths)
    values = memory.empty((offsets[-1],), lists.dtype)
    runs = lists.which, lists.starts, lists.lengths
    _native.gather(lists.buffers, *runs, values.itemsize, values.view(np.uint8))
    return Ragged(values, offsets)
