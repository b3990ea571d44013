"""Cuts an epoch into batches that each fill a budget.

The positions are dealt to groups, which hold the lanes with the same remainder. Each group is cut
into windows. A window is sorted by size and cut into batches, which are then shuffled. The epoch
takes one batch from each group in turn, and passes over the groups that have run out.

Saved states depend on these exact results, so they must not change.
"""

import math
import sys
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property, lru_cache

import numpy as np

from stoker.columns import Ints, runs
from stoker.order.keys import key_of, permute

# A default window holds about this many batches, which leaves a few percent of padding.
_WINDOW_BATCHES = 128
_MIN_WINDOW, MAX_WINDOW = 1 << 11, 1 << 24
_CACHED_WINDOWS = 32


def default_window(sample_sizes: Ints, limit: int) -> int:
    """Returns the number of rows to sort together, given the sizes of a sample of the rows."""
    rows = _WINDOW_BATCHES * limit * len(sample_sizes) // sum(sample_sizes.tolist())
    return min(max(rows, _MIN_WINDOW), MAX_WINDOW)


def group_count(lanes: int, world_size: int) -> int:
    """Returns a number of groups that divides the lanes, and suits this or up to 8 ranks."""
    return math.lcm(math.gcd(lanes, 8 * lanes // (lanes & -lanes)), world_size) if lanes else 1


class BatchPlan:
    """The batches of one epoch, which are planned as far as they are needed.

    `sizes_at` returns a size from 1 to `limit` for each position. Position 0 belongs to
    `first_group`. Without a `key`, batches are not shuffled. Threads may share a plan, because
    every change to it has the same result when it is made twice.
    """

    def __init__(
        self,
        sizes_at: Callable[[Ints], Ints],
        rows: int,
        limit: int,
        window: int,
        groups: int,
        first_group: int,
        key: int | None,
    ) -> None:
        self._sizes_at, self._rows, self._limit, self._key = sizes_at, rows, limit, key
        self._window, self._groups, self._first_group = window, groups, first_group
        # For each group, the number of batches before each window that has been planned.
        self._starts = [[0] for _ in range(groups)]
        self._full_turns = 0  # Every group has at least this many batches.
        self._batches_of = lru_cache(_CACHED_WINDOWS)(self._cut)

    def count(self, at_most: int = sys.maxsize) -> int:
        """Returns the number of batches in the epoch, or `at_most` if there are more."""
        if at_most > self._full_turns * self._groups and "_tail" not in vars(self):
            turns = -(-at_most // self._groups)
            self._full_turns = min(self._extend(group, turns) for group in range(self._groups))
        if at_most <= self._full_turns * self._groups:
            return at_most
        first, groups, _ = self._tail
        return min(first + len(groups), at_most)

    def locate(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Returns the group of each of these batches, and its number within that group."""
        turns, groups = np.divmod(numbers, self._groups)
        self.count(int(numbers.max()) + 1)
        if "_tail" in vars(self):
            first, tail_groups, tail_turns = self._tail
            late = numbers >= first
            indices = numbers[late] - first
            groups[late], turns[late] = tail_groups[indices], tail_turns[indices]
        return groups, turns

    def positions(self, group: int, turn: int) -> Ints:
        """Returns the positions in a batch that `locate` has found."""
        if group < 0:
            return self._last_batches[turn]
        window = bisect_right(starts := self._starts[group], turn) - 1
        return self._batches_of(group, window)[turn - starts[window]]

    @cached_property
    def _last_batches(self) -> list[Ints]:
        """Batches that follow those of all the groups. `locate` gives them the group -1."""
        return []

    @cached_property
    def _tail(self) -> tuple[int, Ints, Ints]:
        """The first batch after a group has run out, and the groups and turns from there on."""
        totals = np.array([self._extend(group, sys.maxsize) for group in range(self._groups)])
        shortest = int(totals.min())
        groups = np.repeat(np.arange(self._groups), totals - shortest)
        turns = runs(np.full_like(totals, shortest), totals - shortest)
        order = np.argsort(turns, kind="stable")
        last = np.arange(len(self._last_batches))
        groups = np.append(groups[order], np.full_like(last, -1))
        return shortest * self._groups, groups, np.append(turns[order], last)

    def _extend(self, group: int, turns: int) -> int:
        """Plans a group until it has this many batches or ends, and returns how many it has."""
        starts = self._starts[group]
        while starts[window := len(starts) - 1] < turns and self._span(group, window):
            count = len(self._batches_of(group, window))
            starts[window + 1 : window + 2] = [starts[window] + count]
        return starts[-1]

    def _span(self, group: int, window: int) -> range:
        positions = range((group - self._first_group) % self._groups, self._rows, self._groups)
        return positions[window * self._window : (window + 1) * self._window]

    def _cut(self, group: int, window: int) -> list[Ints]:
        span = self._span(group, window)
        positions = np.arange(span.start, span.stop, span.step)
        sizes = self._sizes_at(positions)
        order = np.argsort(-sizes, kind="stable")
        positions, sizes, batches, start = positions[order], sizes[order], [], 0
        while start < len(positions):
            stop = start + self._limit // int(sizes[start])
            batches.append(positions[start:stop])
            start = stop
        if self._key is None:
            return batches
        key = key_of(self._key, "batches", group, window)
        return [batches[n] for n in permute(np.arange(len(batches)), len(batches), key).tolist()]
