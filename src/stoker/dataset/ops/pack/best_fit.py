"""The plan of `method="best_fit"`, in which rows stay whole.

The number of packs must not depend on the epoch, so a shuffle does not fit the rows again. It takes
a window of the unshuffled packs in a shuffled order, and lets them exchange rows that fit.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from stoker import _native
from stoker.columns import Ints, runs
from stoker.dataset.ops.pack.layout import Layout
from stoker.dataset.ops.pack.windows import Recent, cut, window_of_packs
from stoker.dataset.request import Shuffle
from stoker.order.keys import key_of, permute
from stoker.order.lanes import Blocks, lane_rows
from stoker.order.pack_windows import WINDOW_ROWS, LaneGroups
from stoker.storage.index import Index, MemoryIndex

# A lane adds about this many pieces to a window, in at most this many packs.
_LANE_PIECES, _LANE_PACKS = 1024, 256
# Offsets into the index's arrays. `_BOUNDS` selects a pack's first piece and the next pack's in
# "firsts". `_PIECE_FIELDS` selects the four numbers of a piece in "pieces".
_BOUNDS, _PIECE_FIELDS = np.arange(2)[:, None], np.arange(4)[:, None]


@dataclass(frozen=True, eq=False)
class BestFitPlan:
    """With a shuffle, a pack's number is its position in the epoch."""

    index: Index | MemoryIndex
    length: int
    blocks: Blocks | None  # Those of the unshuffled packs.
    _epochs: Recent[Shuffle, Recent[int, Ints]] = field(default_factory=lambda: Recent(2))

    def __len__(self) -> int:
        return int(self.index.meta["packs"])

    def layout(self, packs: Ints, slots: Ints, shuffle: Shuffle | None) -> Layout:
        counts, pieces = (
            self._unshuffled(packs) if shuffle is None else self._shuffled(packs, shuffle)
        )
        rows, starts, sizes, lengths = self.index.take("pieces", 4 * pieces + _PIECE_FIELDS)
        return Layout.of(slots, counts, self.length, (rows, starts, sizes, lengths))

    def _unshuffled(self, packs: Ints) -> tuple[Ints, Ints]:
        """Returns how many pieces each pack has, and the numbers of those pieces."""
        firsts, stops = self.index.take("firsts", packs + _BOUNDS)
        return stops - firsts, runs(firsts, stops - firsts)

    def _shuffled(self, positions: Ints, shuffle: Shuffle) -> tuple[Ints, Ints]:
        lanes = 0 if self.blocks is None else shuffle.lanes
        groups, piece_count = LaneGroups.of(lanes or 1), self.index.meta["pieces"]
        if lanes:
            span = groups.size * min(-(-_LANE_PIECES * len(self) // piece_count), _LANE_PACKS)
        else:
            span = -(-len(self) // -(-piece_count // WINDOW_ROWS))
        group_numbers, indices = groups.locate(positions)
        rounds, indices = np.divmod(indices, span)
        windows = self._epochs.get(shuffle, lambda _: Recent(2 * groups.total))
        window = partial(windows.get, make=partial(self._window, groups, span, shuffle))
        numbers, starts = rounds * groups.total + group_numbers, indices * self.length
        counts, (_, _, pieces) = cut(window, 1, numbers, starts, starts + self.length)
        return counts, pieces

    def _window(self, groups: LaneGroups, span: int, shuffle: Shuffle, number: int) -> Ints:
        round_number, group = divmod(number, groups.total)
        positions = groups.positions(group, round_number * span, (round_number + 1) * span)
        positions = positions[indices := np.flatnonzero(positions < len(self))]
        if shuffle.lanes and self.blocks is not None:
            packs = lane_rows(positions, self.blocks, shuffle.lanes, shuffle.key)
        else:
            packs = permute(positions, len(self), shuffle.key)
        counts, pieces = self._unshuffled(packs)
        sizes, key = self.index.take("pieces", 4 * pieces + 2), key_of(shuffle.key, "remix", number)
        order, counts = _native.remix_packs(sizes, counts, self.length, key)
        return window_of_packs(indices, counts, self.length, pieces[order])
