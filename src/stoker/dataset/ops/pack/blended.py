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

from stoker.columns import Ints, offsets_of
from stoker.dataset.ops.pack.index import RowSizes
from stoker.dataset.ops.pack.layout import Layout, Plan
from stoker.dataset.ops.pack.options import PackOptions
from stoker.dataset.ops.pack.windows import Recent, cut, window_of, window_of_packs
from stoker.dataset.request import Shuffle
from stoker.order import packs as planning
from stoker.order.pack_windows import LaneGroups, permute_in_spans

# A window has this many rows, divided among the groups of lanes, but at least `_GROUP_ROWS`.
_WINDOW_ROWS, _GROUP_ROWS = 1 << 17, 1 << 14
# A small blend's window is limited to this many epochs, because each pass has a cost of its own.
_WINDOW_EPOCHS = 32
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
            packs = permute_in_spans(packs, len(self), span, packs * 0, shuffle.key)
        groups, indices = stream.groups.locate(packs + shuffle.epoch * len(self))
        rounds, indices = np.divmod(indices, stream.packs)
        numbers, length = rounds * stream.groups.total + groups, self.options.length
        window = partial(stream.windows.get, make=partial(self._window, stream))
        starts = indices * (length - self.options.overlap)
        if self.options.method == "concat":
            counts, (starts, sizes, rows, lengths) = cut(
                window, 2, numbers, starts, starts + length
            )
        else:
            counts, pieces = cut(window, 4, numbers, starts, starts + length)
            rows, starts, sizes, lengths = pieces[2:]
        return Layout.of(slots, counts, length, (rows, starts, sizes, lengths))

    def _stream(self, shuffle: Shuffle) -> _Stream:
        groups, options = LaneGroups.of(shuffle.lanes or 1), self.options
        rows = min(max(_WINDOW_ROWS // groups.total, _GROUP_ROWS), _WINDOW_EPOCHS * self.rows)
        # A window fills at least one pack, and every lane of its group has the same number of rows.
        rows = max(rows, int(options.length / self.mean_size) + 1)
        rows += -rows % groups.size
        stream = _Stream(shuffle, groups, rows, 0, Recent(2 * groups.total))
        tokens_per_pack = float(options.length - options.overlap)
        if options.method == "best_fit":
            # The padding is estimated from one window's rows. The last, partial fit is left out.
            sizes = self.sizes.at(groups.positions(0, 0, rows), shuffle)
            parts = list(planning.best_fit([sizes], options.length, self._fitted_packs(groups)))
            if parts := parts[:-1] or parts:
                tokens = sum(int(part.pieces.sizes.sum()) for part in parts)
                tokens_per_pack = tokens / sum(len(part.first_pieces) for part in parts)
        return stream._replace(packs=max(round(rows * self.mean_size / tokens_per_pack), 1))

    def _fitted_packs(self, groups: LaneGroups) -> int:
        """Best fit reorders rows, so it looks little more than an epoch ahead."""
        packs = max(len(self) // groups.total, min(len(self), _MIN_FITTED_PACKS))
        return min(packs, planning.FITTED_PACKS)

    def _window(self, stream: _Stream, number: int) -> Ints:
        measured: list[Ints] = []

        def chunks() -> Iterator[Ints]:
            """Yields the sizes of the window's rows, and then of as many more as are needed."""
            round_number, group = divmod(number, stream.groups.total)
            start, more = round_number * stream.rows, stream.rows // 16 + 1
            for stop in count(start + stream.rows, more):
                rows = stream.groups.positions(group, start, stop)
                uncut, lengths = self.sizes.uncut(rows, stream.shuffle)
                measured.append(np.stack([rows, lengths, sizes := self.sizes.limited(uncut)]))
                yield sizes
                start = stop

        length, overlap = self.options.length, self.options.overlap
        if self.options.method == "concat":
            missing = stream.packs * (length - overlap) + overlap
            for sizes in chunks():
                if (missing := missing - int(sizes.sum())) <= 0:
                    break
            rows, lengths, sizes = np.concatenate(measured, axis=1)
            return window_of(offsets_of(sizes), rows, lengths)
        parts, missing = [], stream.packs
        for part in planning.best_fit(chunks(), length, self._fitted_packs(stream.groups)):
            parts.append((*part.pieces, np.diff(part.first_pieces, append=len(part.pieces.rows))))
            if (missing := missing - len(part.first_pieces)) <= 0:
                break
        indices, starts, sizes, counts = map(np.concatenate, zip(*parts, strict=True))
        rows, lengths, _ = np.concatenate(measured, axis=1)[:, indices]
        return window_of_packs(np.arange(len(counts)), counts, length, rows, starts, sizes, lengths)
