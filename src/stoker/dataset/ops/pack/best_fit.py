"""The plan of `method="best_fit"`, in which rows stay whole.

The number of packs must not depend on the epoch, so a shuffle does not fit the rows again. It takes
a window of the unshuffled packs in a shuffled order, and lets them exchange rows that fit.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from stoker import _native
from stoker.columns import Ints, runs
from stoker.dataset.ops.pack.layout import Layout, OrderedPlan
from stoker.dataset.ops.pack.windows import window_of_packs
from stoker.dataset.request import Shuffle
from stoker.order.keys import key_of, permute
from stoker.order.lanes import Blocks, lane_rows
from stoker.order.pack_windows import WINDOW_ROWS, LaneGroups
from stoker.order.recent import Recent
from stoker.storage.index import Index, MemoryIndex

# A lane adds about this many pieces to a window, in at most this many packs.
_LANE_PIECES, _LANE_PACKS = 1024, 256
# Offsets into the index's arrays. `_BOUNDS` selects a pack's first piece and the next pack's in
# "firsts". `_PIECE_FIELDS` selects the four numbers of a piece in "pieces".
_BOUNDS, _PIECE_FIELDS = np.arange(2)[:, None], np.arange(4)[:, None]


@dataclass(frozen=True, eq=False)
class BestFitPlan(OrderedPlan):
    """With a shuffle, a pack's number is its position in the epoch."""

    index: Index | MemoryIndex
    length: int
    blocks: Blocks | None  # Those of the unshuffled packs.
    _epochs: Recent[Shuffle, _native.PackOrder] = field(default_factory=lambda: Recent(2))

    def __len__(self) -> int:
        return int(self.index.meta["packs"])

    def unshuffled(self, packs: Ints, slots: Ints) -> Layout:
        counts, (rows, starts, sizes, lengths) = self._pieces(packs)
        return Layout.of(slots, counts, self.length, (rows, starts, sizes, lengths))

    def _pieces(self, packs: Ints) -> tuple[Ints, Ints]:
        """Returns how many pieces each unshuffled pack has, and the four numbers of each piece."""
        firsts, stops = self.index.take("firsts", packs + _BOUNDS)
        pieces = runs(firsts, counts := stops - firsts)
        return counts, self.index.take("pieces", 4 * pieces + _PIECE_FIELDS)

    def order(self, shuffle: Shuffle | None) -> _native.PackOrder | None:
        return shuffle and self._epochs.get(shuffle, self._epoch)

    def _epoch(self, shuffle: Shuffle) -> _native.PackOrder:
        lanes = 0 if self.blocks is None else shuffle.lanes
        groups, piece_count = LaneGroups.of(lanes or 1), self.index.meta["pieces"]
        if lanes:
            span = groups.size * min(-(-_LANE_PIECES * len(self) // piece_count), _LANE_PACKS)
        else:
            span = -(-len(self) // -(-piece_count // WINDOW_ROWS))
        # The garbage collector cannot see into the order, so that must not refer to its own cache.
        window = partial(replace(self, _epochs=Recent(0))._window, groups, span, shuffle)
        sizes, windows = (len(self), self.length, self.length), (window, 2 * groups.total)
        return _native.PackOrder.of_fitted(sizes, (groups.size, groups.places, span), windows)

    def _window(self, groups: LaneGroups, span: int, shuffle: Shuffle, number: int) -> Ints:
        round_number, group = divmod(number, groups.total)
        positions = groups.positions(group, round_number * span, (round_number + 1) * span)
        positions = positions[indices := np.flatnonzero(positions < len(self))]
        if shuffle.lanes and self.blocks is not None:
            packs = lane_rows(positions, self.blocks, shuffle.lanes, shuffle.key)
        else:
            packs = permute(positions, len(self), shuffle.key)
        counts, pieces = self._pieces(packs)
        key = key_of(shuffle.key, "remix", number)
        order, counts = _native.remix_packs(pieces[2], counts, self.length, key)
        return window_of_packs(indices, counts, self.length, *pieces.take(order, axis=1))
