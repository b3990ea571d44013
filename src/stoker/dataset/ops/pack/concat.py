"""The plan of `method="concat"`: all documents are joined, and the result is cut into packs."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from stoker import _native
from stoker.columns import Ints, offsets_of, runs
from stoker.dataset.ops.pack.index import RowSizes
from stoker.dataset.ops.pack.layout import Layout, OrderedPlan
from stoker.dataset.ops.pack.windows import cut, window_of
from stoker.dataset.request import Shuffle
from stoker.order import pack_windows
from stoker.order.keys import key_of
from stoker.order.lanes import Blocks
from stoker.order.pack_windows import Chunks, LaneWindows, SampleWindows
from stoker.order.recent import Recent
from stoker.storage.index import Index, MemoryIndex

_Windows: TypeAlias = SampleWindows | LaneWindows
# The offsets in "cuts" of a pack's first row, its start in that row, and its last possible row.
_CUT_FIELDS = np.arange(3)[:, None]


@dataclass(frozen=True, eq=False)
class ConcatPlan(OrderedPlan):
    """With a shuffle, a pack's number is its position in the epoch."""

    index: Index | MemoryIndex
    sizes: RowSizes
    overlap: int
    rows: int
    blocks: Blocks | None  # Those of the rows.
    in_sequence: bool  # See `LaneWindows`.
    _epochs: Recent[Shuffle, _native.PackOrder] = field(default_factory=lambda: Recent(2))

    def __len__(self) -> int:
        return int(self.index.meta["packs"])

    def unshuffled(self, packs: Ints, slots: Ints) -> Layout:
        firsts, starts, lasts = self.index.take("cuts", 2 * packs + _CUT_FIELDS)
        rows = runs(firsts, counts := lasts + 1 - firsts)
        uncut, lengths = self.sizes.uncut(rows)
        offsets = offsets_of(self.sizes.limited(uncut))
        bounds = offsets[offsets_of(counts)]
        starts, window = bounds[:-1] + starts, window_of(offsets, rows, lengths)
        stops = np.minimum(starts + self.sizes.length, bounds[1:])
        counts, pieces = cut(lambda _: window, 2, np.zeros_like(packs), starts, stops)
        starts, sizes, rows, lengths = pieces
        return Layout.of(slots, counts, self.sizes.length, (rows, starts, sizes, lengths))

    def order(self, shuffle: Shuffle | None) -> _native.PackOrder | None:
        return shuffle and self._epochs.get(shuffle, self._epoch)

    def _epoch(self, shuffle: Shuffle) -> _native.PackOrder:
        stride, key = self.sizes.length - self.overlap, shuffle.key
        windows: _Windows
        if shuffle.lanes and self.blocks is not None:
            chunks = self._chunks(self.blocks)
            windows = LaneWindows(chunks, len(self), stride, shuffle.lanes, key, self.in_sequence)
        else:
            windows = SampleWindows(self.index["samples"], self.rows, len(self), stride, key)
        return windows.order(self.sizes.length, partial(_window, self.sizes, windows, key))

    @cached_property
    def lane_rows(self) -> int:
        """About how many rows a lane has in use at a time."""
        window_rows = 0 if self.blocks is None else self.blocks.window_rows
        return pack_windows.lane_rows_per_window(self.rows, self.index.meta["tokens"], window_rows)

    def _chunks(self, blocks: Blocks) -> Chunks:
        counts = pack_windows.chunk_counts(blocks.starts, self.lane_rows)
        starts = pack_windows.chunk_starts(blocks.starts, counts)
        return Chunks(counts, starts, self.index["chunks"], self.lane_rows, blocks.window_rows > 0)


def _window(sizes: RowSizes, windows: _Windows, key: int, number: int) -> Ints:
    rows = windows.rows(number)
    uncut, lengths = sizes.uncut(rows)
    offset, key = windows.offsets[number], key_of(key, "window", number)
    return _native.shuffled_window(rows, sizes.limited(uncut), lengths, offset, key)
