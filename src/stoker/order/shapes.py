"""Cuts an epoch into batches whose rows all have the same shape.

As for a budget, the positions are dealt to groups of lanes, and the epoch takes one batch from each
group in turn. Within a group, each row waits with the others of its shape, and they become a batch
as soon as there are enough. The rows that are left in all groups form the last batches, so an
epoch has at most one short batch for each shape.

Saved states depend on these exact results, so they must not change.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, groups, runs
from stoker.order.budget import BatchPlan

_NO_POSITIONS = np.empty(0, np.int64)


class ShapePlan(BatchPlan):
    """The batches of one epoch. `shapes_at` returns a number for each position's shape.

    The window only says how far to plan at a time, and does not affect the batches.
    """

    def __init__(
        self,
        shapes_at: Callable[[Ints], NDArray[Any]],
        rows: int,
        batch_size: int,
        window: int,
        groups: int,
        first_group: int,
        keeps_short: bool,
    ) -> None:
        super().__init__(shapes_at, rows, batch_size, window, groups, first_group, None)
        self._keeps_short = keeps_short
        # The positions that still wait at the start of each group's window.
        self._waiting: dict[tuple[int, int], Ints] = {}

    def _cut(self, group: int, window: int) -> list[Ints]:
        span = self._span(group, window)
        waiting = self._waiting.get((group, window), _NO_POSITIONS)
        positions = np.concatenate([waiting, np.arange(span.start, span.stop, span.step)])
        batches, self._waiting[group, window + 1] = self._full_batches(positions)
        return batches

    @cached_property
    def _last_batches(self) -> list[Ints]:
        left = [
            self._waiting.get((group, len(starts) - 1), _NO_POSITIONS)
            for group, starts in enumerate(self._starts)
        ]
        batches, rest = self._full_batches(np.sort(np.concatenate(left)))
        if self._keeps_short and len(rest):
            numbers = np.unique(self._sizes_at(rest), return_inverse=True)[1]
            batches += sorted((rest[indices] for _, indices in groups(numbers)), key=min)
        return batches

    def _full_batches(self, positions: Ints) -> tuple[list[Ints], Ints]:
        """Returns the batches in the order in which ascending positions fill them, and the rest."""
        if not len(positions):
            return [], positions
        shapes, size = self._sizes_at(positions), self._limit
        counts = np.unique(shapes, return_counts=True)[1]
        chosen = runs(np.cumsum(counts) - counts, counts - counts % size)
        batches = np.argsort(shapes, kind="stable")[chosen].reshape(-1, size)
        batches = batches[np.argsort(batches[:, -1])]
        return list(positions[batches]), np.delete(positions, batches.reshape(-1))
