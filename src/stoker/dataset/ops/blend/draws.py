"""Finds the source and the row for every row of a request to a blend, in a few native calls."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise, starmap
from typing import NamedTuple, TypeAlias

import numpy as np

from stoker import _native
from stoker.columns import Ints, groups, offsets_of
from stoker.dataset.node import Node, View, row_order
from stoker.dataset.ops.exclude import Exclude
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.views import Select
from stoker.dataset.request import Request, Shuffle
from stoker.order.blend import Schedule
from stoker.order.keys import key_of

# A source of a blend that was given as a list is named by its number.
Name: TypeAlias = str | int


def as_number(name: Name) -> Name:
    """Converts a name such as "0" to a number. A state does not tell the two apart."""
    return int(name) if re.fullmatch(r"0|[1-9][0-9]{0,17}", str(name)) else name


def pass_shuffle(name: Name, number: int, shuffle: Shuffle) -> Shuffle:
    """Returns the shuffle of one pass over the source with this name."""
    return Shuffle.of(key_of("source", shuffle.seed, as_number(name)), number, shuffle.lanes)


class Route(NamedTuple):
    """The part of a request to a blend that one source serves."""

    source: int
    indices: Ints  # The positions in the blend's request.
    rows: Ints  # The source's row for each of those positions.
    shuffle: Shuffle | None

    def request(self, parent: Request) -> Request:
        """Returns this route's part of the request to the blend."""
        return replace(parent, rows=self.rows, keys=parent.keys[self.indices], shuffle=self.shuffle)


@dataclass(frozen=True, eq=False, slots=True)
class Pass:
    """One pass over a source."""

    source: int
    shuffle: Shuffle | None  # None unless the contents of the source's rows depend on it.
    route: tuple[int, int]  # Passes for which this is equal share a route. It also sorts them.


class Draws(NamedTuple):
    """What fills each row of a request to a blend."""

    passes: Sequence[Pass]
    which: Ints  # Each row's pass.
    sources: Ints
    rows: Ints

    @classmethod
    def of(cls, routes: Iterable[Route], count: int) -> Draws:
        passes, (which, sources, rows) = list[Pass](), np.empty((3, count), np.int64)
        for number, (source, at, source_rows, shuffle) in enumerate(routes):
            passes.append(Pass(source, shuffle, (number, 0)))
            which[at], sources[at], rows[at] = number, source, source_rows
        return cls(passes, which, sources, rows)

    def take(self, indices: Ints) -> Draws:
        return Draws(self.passes, self.which[indices], self.sources[indices], self.rows[indices])

    def routes(self) -> Iterator[Route]:
        """Divides the rows among the sources."""
        by_key = dict(sorted({one.route: one for one in self.passes}.items()))
        numbers = {key: number for number, key in enumerate(by_key)}
        labels = np.array([numbers[one.route] for one in self.passes], np.int64)[self.which]
        order = np.argsort(labels, kind="stable")
        rows, bounds = self.rows[order], offsets_of(np.bincount(labels, minlength=len(numbers)))
        for one, part in zip(
            by_key.values(), starmap(slice, pairwise(bounds.tolist())), strict=True
        ):
            if part.start < part.stop:
                yield Route(one.source, order[part], rows[part], one.shuffle)


class Partition:
    """Divides a blend's sources into groups with equal keys."""

    def __init__(self, keys: Iterable[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self._labels = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
        self.groups = [sources.tolist() for _, sources in groups(self._labels)]

    def split(self, draws: Draws) -> Iterable[tuple[int, Ints, Draws]]:
        """Returns the number of each group that has rows, their indices, and their draws."""
        if len(self.groups) == 1:
            return [(0, np.arange(len(draws.rows)), draws)]
        return [(number, at, draws.take(at)) for number, at in groups(self._labels[draws.sources])]


class _PassOrder(NamedTuple):
    """How the rows of a pass are found."""

    info: Pass
    native: _native.RowOrder | None  # None if the positions are the rows, or if `slow` is set.
    slow: Shuffle | bool | None  # Unless it is False, the shuffle to call `Node.rows_at` with.


class Router:
    """The draws of a blend in one epoch."""

    def __init__(
        self,
        sources: Sequence[Node],
        names: Sequence[Name],
        schedule: Schedule,
        shuffle: Shuffle | None,
    ) -> None:
        self._sources, self._names, self._schedule = sources, names, schedule
        self._shuffle, self._epoch = shuffle, shuffle.epoch if shuffle else 0
        self._members = np.array(schedule.members)
        sizes = [len(sources[member]) for member in schedule.members]
        # The number of a pass can exceed 64 bits in a late epoch.
        starts = map(divmod, schedule.firsts(self._epoch), sizes)
        self._first_passes, firsts = zip(*starts, strict=True)
        self._firsts, self._sizes = np.array(firsts), np.array(sizes)
        self._pass_order = lru_cache(2 * len(sizes) + 64)(self._make_pass_order)

    def draws(self, slots: Ints) -> Draws:
        choices, numbers = self._schedule.draws(slots, self._epoch)
        keys, which, rows = _native.split_passes(choices, numbers, self._firsts, self._sizes)
        if not keys:
            return Draws([], which, which, rows)
        passes, orders, slow = zip(*starmap(self._pass_order, keys), strict=True)
        if any(orders):
            rows = _native.rows_at(orders, which, rows)
        for number, at in groups(which) if slow.count(False) < len(slow) else ():
            if slow[number] is not False:
                rows[at] = self._sources[passes[number].source].rows_at(rows[at], slow[number])
        return Draws(passes, which, self._members[choices], rows)

    def _make_pass_order(self, choice: int, number: int) -> _PassOrder:
        source, shuffle = self._schedule.members[choice], self._shuffle
        node = self._sources[source]
        if shuffle is not None:
            shuffle = pass_shuffle(
                self._names[source], self._first_passes[choice] + number, shuffle
            )
        if shuffle and node.uses_shuffle:
            info = Pass(source, shuffle, (choice, number))
        else:
            info = Pass(source, None, (choice, 0))
        while isinstance(node, View) and type(node).rows_at is View.rows_at:
            node = node.child
        if _keeps_positions(node):
            return _PassOrder(info, None, False)
        if _has_default_order(node, shuffle):
            return _PassOrder(info, shuffle and row_order(node, shuffle), False)
        return _PassOrder(info, None, shuffle)


def _keeps_positions(node: Node) -> bool:
    """Whether a node is read in order, because the shuffle decides what its rows hold."""
    return (
        node.uses_shuffle if isinstance(node, Pack) else node.blended and not isinstance(node, View)
    )


def _has_default_order(node: Node, shuffle: Shuffle | None) -> bool:
    """Whether `node.rows_at` does what `Node.rows_at` does."""
    method = type(node).rows_at
    if method is Select.rows_at:
        return not (shuffle and shuffle.lanes) or node.blocks is not None
    return method in (Node.rows_at, Exclude.rows_at)
