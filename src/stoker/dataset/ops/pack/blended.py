"""The plan of packs over a blend whose rows go on from epoch to epoch.

Where a pack starts in the blend's endless sequence depends on the lengths of all earlier rows. So
that no resume has to add those up, each group of lanes cuts its rows into windows, and makes a
fixed number of packs from each: as many as that many rows fill on average. A window's last rows are
therefore left out if its rows happen to be long, and the next window's first rows are used twice
if they are short. Which rows those are is random, and differs from pass to pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np

from stoker.columns import Ints, offsets_of, runs
from stoker.dataset.ops.pack.index import RowSizes
from stoker.dataset.ops.pack.layout import Layout, Plan
from stoker.dataset.ops.pack.options import PackOptions
from stoker.dataset.ops.pack.windows import cut, window_of, window_of_packs
from stoker.dataset.request import Shuffle
from stoker.order import packs as planning
from stoker.order.keys import key_of, permute
from stoker.order.pack_windows import LaneGroups, permute_in_spans
from stoker.order.recent import Recent

# A window has this many rows, divided among the groups of lanes, but at least `_GROUP_ROWS`.
_WINDOW_ROWS, _GROUP_ROWS = 1 << 17, 1 << 14
# A small blend's window is limited to this many epochs, because each pass has a cost of its own. It
# still has `_MIN_ROWS`.
_WINDOW_EPOCHS, _MIN_ROWS = 32, 64
_SHUFFLED_PACKS = 4096
_MIN_FITTED_PACKS = 32


def stream_shuffle(shuffle: Shuffle) -> Shuffle:
    """Returns the shuffle under which a blend's rows are numbered from the start of epoch 0."""
    return Shuffle.of(shuffle.seed, 0, shuffle.lanes)


class _Stream(NamedTuple):
    """The packs for one seed and number of lanes."""

    shuffle: Shuffle
    groups: LaneGroups
    rows: int  # In each window.
    packs: int  # In each window.
    windows: Recent[int, Ints]


@dataclass(frozen=True, eq=False)
class BlendPlan:
    """With a shuffle, a pack's number is its position in the epoch."""

    unshuffled: Plan
    sizes: RowSizes
    options: PackOptions
    rows: int  # In one epoch of the blend.
    mean_size: float
    _streams: Recent[Shuffle, _Stream] = field(default_factory=lambda: Recent(2))

    def __len__(self) -> int:
        return len(self.unshuffled)

    def layout(self, packs: Ints, slots: Ints, shuffle: Shuffle | None) -> Layout:
        if shuffle is None:
            return self.unshuffled.layout(packs, slots, None)
        stream = self._streams.get(stream_shuffle(shuffle), self._stream)
        if not shuffle.lanes:  # Otherwise the packs of a long document would share a batch.
            span = min(stream.packs, _SHUFFLED_PACKS)
            packs = permute_in_spans(packs, len(self), span, shuffle.key)
        groups, indices = stream.groups.locate(packs + shuffle.epoch * len(self))
        rounds, indices = np.divmod(indices, stream.packs)
        numbers, length = rounds * stream.groups.total + groups, self.options.length
        is_concat = self.options.method == "concat"
        make = partial(self._concat_window if is_concat else self._best_fit_window, stream)
        window, starts = (
            partial(stream.windows.get, make=make),
            indices * (length - self.options.overlap),
        )
        counts, pieces = cut(window, 2 if is_concat else 4, numbers, starts, starts + length)
        rows, starts, sizes, lengths = pieces[[2, 0, 1, 3]] if is_concat else pieces[2:]
        return Layout.of(slots, counts, length, (rows, starts, sizes, lengths))

    def _stream(self, shuffle: Shuffle) -> _Stream:
        groups, options = LaneGroups.of(shuffle.lanes or 1), self.options
        rows = max(_WINDOW_ROWS // groups.total, _GROUP_ROWS)
        rows = min(rows, max(_WINDOW_EPOCHS * self.rows // groups.total, _MIN_ROWS))
        # A window fills at least one pack, and every lane of its group has the same number of rows.
        rows = max(rows, int(options.length / self.mean_size) + 1)
        rows += -rows % groups.size
        tokens_per_pack = float(options.length - options.overlap)
        if options.method == "best_fit":  # The padding is estimated from one window.
            sizes = self.sizes.at(groups.positions(0, 0, rows), shuffle)
            if packs := sum(len(part.first_pieces) for part in self._fit(sizes, groups)):
                tokens_per_pack = int(sizes.sum()) / packs
        packs = max(round(rows * self.mean_size / tokens_per_pack), 1)
        return _Stream(shuffle, groups, rows, packs, Recent(2 * groups.total))

    def _fit(self, sizes: Ints, groups: LaneGroups) -> Iterator[planning.PlanPart]:
        """Best fit reorders rows, so it looks little more than an epoch ahead."""
        packs = max(len(self) // groups.total, min(len(self), _MIN_FITTED_PACKS))
        return planning.best_fit([sizes], self.options.length, min(packs, planning.FITTED_PACKS))

    def _measured(self, stream: _Stream, number: int) -> Iterator[tuple[Ints, Ints, Ints]]:
        """Yields the rows, lengths and sizes of a window, and then of as many more as are asked."""
        round_number, group = divmod(number, stream.groups.total)
        start = round_number * stream.rows
        for stop in count(start + stream.rows, stream.rows // 8 + 1):
            rows, start = stream.groups.positions(group, start, stop), stop
            uncut, lengths = self.sizes.uncut(rows, stream.shuffle)
            yield rows, lengths, self.sizes.limited(uncut)

    def _concat_window(self, stream: _Stream, number: int) -> Ints:
        length, overlap = self.options.length, self.options.overlap
        parts, missing = [], stream.packs * (length - overlap) + overlap
        for rows, lengths, sizes in self._measured(stream, number):
            parts.append((rows, lengths, sizes))
            if (missing := missing - int(sizes.sum())) <= 0:
                break
        rows, lengths, sizes = map(np.concatenate, zip(*parts, strict=True))
        return window_of(offsets_of(sizes), rows, lengths)

    def _best_fit_window(self, stream: _Stream, number: int) -> Ints:
        parts, missing = [], stream.packs
        for rows, lengths, sizes in self._measured(stream, number):
            for pieces, firsts, _ in self._fit(sizes, stream.groups):
                # In a random order of packs, long and short rows are equally likely to be left out.
                key = key_of(stream.shuffle.key, "fit", number, missing)
                order = permute(np.arange(len(firsts)), len(firsts), key)
                counts = np.diff(firsts, append=len(pieces.rows))[order]
                indices, starts, piece_sizes = pieces.take(runs(firsts[order], counts))
                parts.append((counts, rows[indices], starts, piece_sizes, lengths[indices]))
                missing -= len(firsts)
            if missing <= 0:
                break
        counts, *values = map(np.concatenate, zip(*parts, strict=True))
        return window_of_packs(np.arange(len(counts)), counts, self.options.length, *values)
