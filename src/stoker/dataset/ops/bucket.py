"""`Dataset.bucket`: the same rows, in an order that brings similar lengths together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from stoker.columns import Ints, groups
from stoker.dataset.node import Node, View
from stoker.dataset.ops.lengths import Lengths, fields_to_measure, lengths_of
from stoker.dataset.ops.views import Select
from stoker.dataset.request import Shuffle
from stoker.errors import OptionError, check_count
from stoker.order.buckets import LEAST_TURNS, window_order, window_span
from stoker.order.lanes import Blocks

_LARGEST_WINDOW = 1 << 24
_WINDOWS_KEPT = 4

# Each node's latest sorted windows. They are kept apart from it, so that they are never pickled.
_recent: WeakKeyDictionary[Bucket, tuple[tuple[Any, Ints], ...]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Selected:
    """The lengths of some rows of a dataset that was measured whole."""

    select: Select
    whole: Lengths | Selected

    @property
    def metas(self) -> list[dict[str, Any]]:
        return self.whole.metas

    def at(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        return self.whole.at(self.select.beneath(rows), None)


@dataclass(frozen=True, eq=False)
class Bucket(View):
    lengths: Lengths | Selected
    window: int
    group: int | None
    column: str

    def rows_at(self, positions: Ints, shuffle: Shuffle | None) -> Ints:
        span = window_span(self.window, shuffle.lanes if shuffle else 0, self.group or 1)
        numbers, inside = np.divmod(positions, span)
        rows = np.empty_like(positions)
        for number, places in groups(numbers):
            rows[places] = self._window(number, span, shuffle)[inside[places]]
        return rows

    def _window(self, number: int, span: int, shuffle: Shuffle | None) -> Ints:
        if (known := dict(_recent.get(self, ())).get((number, shuffle))) is not None:
            return known
        positions = np.arange(number * span, min((number + 1) * span, len(self)))
        rows = self.child.rows_at(positions, shuffle)
        lanes, key = (shuffle.lanes, shuffle.key if self.group else None) if shuffle else (0, None)
        lengths = self.lengths.at(rows, shuffle)
        rows = rows[window_order(lengths, number, lanes, self.group or 1, key)]
        _recent[self] = (((number, shuffle), rows), *_recent.get(self, ()))[:_WINDOWS_KEPT]
        return rows

    def identity(self) -> Any:
        digests = [meta["digest"] for meta in self.lengths.metas]
        return ["bucket", self.window, self.group, digests, self.child.identity()]

    def blocks_in_use(self, fields: Sequence[str] | None = None) -> list[Blocks]:
        """A lane's window may span several small blocks."""
        found = []
        for blocks in super().blocks_in_use(fields):
            spanned = 1 + LEAST_TURNS * (len(blocks.starts) - 1) // (2 * int(blocks.starts[-1]) + 1)
            found.append(replace(blocks, largest_bytes=blocks.largest_bytes * spanned))
        return found


def bucket(node: Node, name: str, window: int, group: int | None, key: str | None) -> Bucket:
    window = check_count("window", window)
    group = None if group is None else check_count("group", group)
    if max(window, group or 1) > _LARGEST_WINDOW:
        raise OptionError("A window or a group holds at most 2**24 rows.")
    lengths = lengths_of(fields_to_measure(node, [name], key, "bucket"), "sizes")
    return Bucket(node, lengths, window, group, name)


def keeping_buckets(select: Select) -> Node:
    """A selection has an order of its own, so it is bucketed anew if its rows were."""
    node = select.child
    while isinstance(node, View) and not isinstance(node, Select):
        if isinstance(node, Bucket):
            return replace(node, child=select, lengths=Selected(select, node.lengths))
        node = node.child
    return select
