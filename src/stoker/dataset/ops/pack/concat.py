"""The plan of `method="concat"`: all documents are joined, and the result is cut into packs."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from stoker.columns import Ints, offsets_of, runs
from stoker.dataset.ops.pack.index import RowSizes
from stoker.dataset.ops.pack.layout import Layout
from stoker.dataset.ops.pack.windows import Recent, cut, cut_across, window_of
from stoker.dataset.request import Shuffle
from stoker.order import pack_windows
from stoker.order.keys import key_of, permute
from stoker.order.lanes import Blocks
from stoker.order.pack_windows import Chunks, LaneWindows, SampleWindows
from stoker.storage.index import Index, MemoryIndex

_Order: TypeAlias = SampleWindows | LaneWindows
# The offsets in "cuts" of a pack's first row, its start in that row, and its last possible row.
_CUT_FIELDS = np.arange(3)[:, None]


@dataclass(frozen=True, eq=False)
class ConcatPlan:
    """With a shuffle, a pack's number is its position in the epoch."""

    index: Index | MemoryIndex
    sizes: RowSizes
    overlap: int
    rows: int
    blocks: Blocks | None  # Those of the rows.
    in_sequence: bool  # See `LaneWindows`.
    _epochs: Recent[Shuffle, tuple[_Order, Recent[int, Ints]]] = field(
        default_factory=lambda: Recent(2)
    )

    def __len__(self) -> int:
        return int(self.index.meta["packs"])

    def layout(self, packs: Ints, slots: Ints, shuffle: Shuffle | None) -> Layout:
        counts, (starts, sizes, rows) = (
            self._unshuffled(packs) if shuffle is None else self._shuffled(packs, shuffle)
        )
        lengths = self.sizes.lengths.at(rows, None)
        return Layout.of(slots, counts, self.sizes.length, (rows, starts, sizes, lengths))

    def _unshuffled(self, packs: Ints) -> tuple[Ints, Ints]:
        firsts, starts, lasts = self.index.take("cuts", 2 * packs + _CUT_FIELDS)
        rows = runs(firsts, counts := lasts + 1 - firsts)
        offsets = offsets_of(self.sizes.at(rows))
        bounds = offsets[offsets_of(counts)]
        starts, window = bounds[:-1] + starts, window_of(offsets, rows)
        stops = np.minimum(starts + self.sizes.length, bounds[1:])
        return cut(lambda _: window, 1, np.zeros_like(packs), starts, stops)

    def _shuffled(self, positions: Ints, shuffle: Shuffle) -> tuple[Ints, Ints]:
        order, windows = self._epochs.get(shuffle, self._epoch)
        starts = order.packs_at(positions) * (self.sizes.length - self.overlap)
        window = partial(windows.get, make=partial(self._window, order, shuffle.key))
        return cut_across(window, order.offsets, starts, starts + self.sizes.length)

    def _epoch(self, shuffle: Shuffle) -> tuple[_Order, Recent[int, Ints]]:
        stride, key = self.sizes.length - self.overlap, shuffle.key
        order: _Order
        if shuffle.lanes and self.blocks is not None:
            chunks = self._chunks(self.blocks)
            order = LaneWindows(chunks, len(self), stride, shuffle.lanes, key, self.in_sequence)
        else:
            order = SampleWindows(self.index["samples"], self.rows, len(self), stride, key)
        return order, Recent(order.open_windows)

    @cached_property
    def lane_rows(self) -> int:
        """About how many rows a lane has in use at a time."""
        window_rows = 0 if self.blocks is None else self.blocks.window_rows
        return pack_windows.lane_rows_per_window(self.rows, self.index.meta["tokens"], window_rows)

    def _chunks(self, blocks: Blocks) -> Chunks:
        counts = pack_windows.chunk_counts(blocks.starts, self.lane_rows)
        starts = pack_windows.chunk_starts(blocks.starts, counts)
        return Chunks(counts, starts, self.index["chunks"], self.lane_rows, blocks.window_rows > 0)

    def _window(self, order: _Order, key: int, number: int) -> Ints:
        rows = order.rows(number)
        sizes = self.sizes.at(rows)
        indices = permute(np.arange(len(rows)), len(rows), key_of(key, "window", number))
        return window_of(order.offsets[number] + offsets_of(sizes[indices]), rows[indices])
