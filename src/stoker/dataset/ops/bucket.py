"""`Dataset.bucket`: the same rows, in an order that brings similar lengths together."""

from __future__ import annotations

import os
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache

from stoker.columns import Ints, groups
from stoker.dataset.config import with_view
from stoker.dataset.node import Node, View
from stoker.dataset.ops.lengths import Lengths, fields_to_measure, lengths_of
from stoker.dataset.ops.views import Select
from stoker.dataset.request import Shuffle
from stoker.errors import OptionError, check_count
from stoker.order.buckets import MIN_ROWS_PER_LANE, window_order, window_span
from stoker.order.lanes import Blocks

_MAX_WINDOW = 1 << 24
_CACHED_WINDOWS = 4


class _WindowCache:
    """Holds each node's most recently used windows outside the node, so they are not pickled."""

    def __init__(self) -> None:
        self._caches: WeakKeyDictionary[Bucket, LRUCache[Hashable, Ints]] = WeakKeyDictionary()
        self.reset_lock()

    def reset_lock(self) -> None:
        self._lock = threading.Lock()

    def get(self, node: Bucket, key: Hashable) -> Ints | None:
        with self._lock:
            cache = self._caches.get(node)
            return None if cache is None else cache.get(key)

    def put(self, node: Bucket, key: Hashable, rows: Ints) -> None:
        with self._lock:
            self._caches.setdefault(node, LRUCache(_CACHED_WINDOWS))[key] = rows


_windows = _WindowCache()
os.register_at_fork(after_in_child=_windows.reset_lock)


@dataclass(frozen=True, eq=False)
class SelectedLengths:
    """The lengths of a selection's rows, looked up in those of the whole dataset."""

    select: Select
    whole: Lengths | SelectedLengths  # The lengths of the rows that `select` chooses from.

    @property
    def metas(self) -> list[dict[str, Any]]:
        return self.whole.metas

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        return self.whole.at(self.select.child_rows(rows), None)


@dataclass(frozen=True, eq=False)
class Bucket(View):
    """Sorts each window of an epoch by length. The row numbers are those of the child."""

    lengths: Lengths | SelectedLengths
    window: int
    group: int | None
    column: str
    key: str | None

    preserves_values = True

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        span = window_span(self.window, shuffle.lanes if shuffle else 0, self.group or 1)
        numbers, offsets = np.divmod(positions, span)
        rows = np.empty_like(positions)
        for number, indices in groups(numbers):
            rows[indices] = self._window(number, span, shuffle)[offsets[indices]]
        return rows

    def _window(self, number: int, span: int, shuffle: Shuffle | None) -> Ints:
        """Returns the rows of one window in their sorted order."""
        if (cached := _windows.get(self, (number, shuffle))) is not None:
            return cached
        positions = np.arange(number * span, min((number + 1) * span, len(self)))
        rows = self.child.rows_at(positions, shuffle)
        lanes, group_key = (
            (shuffle.lanes, shuffle.key if self.group else None) if shuffle else (0, None)
        )
        lengths = self.lengths.at(rows, shuffle)
        rows = rows[window_order(lengths, number, lanes, self.group or 1, group_key)]
        _windows.put(self, (number, shuffle), rows)
        return rows

    def identity(self) -> Any:
        digests = [meta["digest"] for meta in self.lengths.metas]
        return ["bucket", self.window, self.group, digests, self.child.identity()]

    def config(self) -> dict[str, Any]:
        return with_view(
            self.child.config(), "bucket", window=self.window, group=self.group, column=self.column
        )

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        """Scales up the block size, because one lane's window can span several small blocks."""
        scaled = []
        for blocks in super().blocks_in_use(fields):
            # This is one block, plus half of those that `MIN_ROWS_PER_LANE` rows span on average.
            # It is half because `choose_lanes` already allows two blocks for each lane.
            blocks_per_window = 1 + MIN_ROWS_PER_LANE * (len(blocks.starts) - 1) // (
                2 * int(blocks.starts[-1]) + 1
            )
            scaled.append(replace(blocks, largest_bytes=blocks.largest_bytes * blocks_per_window))
        return scaled


def bucket(node: Node, name: str, window: int, group: int | None, key: str | None) -> Bucket:
    """Checks the options of `Dataset.bucket`, and measures the rows."""
    window = check_count("window", window)
    group = None if group is None else check_count("group", group)
    if max(window, group or 1) > _MAX_WINDOW:
        raise OptionError("A window or a group holds at most 2**24 rows.")
    lengths = lengths_of(fields_to_measure(node, [name], key, "bucket"), "sizes")
    return Bucket(node, lengths, window, group, name, key)


def preserve_bucketing(select: Select) -> Node:
    """Buckets a selection again if its child was bucketed, since selecting discards that order."""
    node = select.child
    while isinstance(node, View) and not isinstance(node, Select):
        if isinstance(node, Bucket):
            return replace(node, child=select, lengths=SelectedLengths(select, node.lengths))
        node = node.child
    return select
