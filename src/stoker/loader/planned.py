"""What the samplers of budgets and of shapes share: dealing a sequence of batches to the ranks."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stoker.columns import Ints, offsets_of
from stoker.dataset.node import Node
from stoker.dataset.request import Shuffle
from stoker.errors import StateError
from stoker.loader.sampler import Last, Sampler
from stoker.loader.state import Batching, Cursor, Order
from stoker.order.budget import BatchPlan
from stoker.order.lanes import lane_places


class _Plans(dict[tuple[Order, int], BatchPlan]):
    """The plans of the latest epochs, which a copy in another process works out for itself."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Plans, ()


@dataclass(frozen=True)
class PlannedSampler(ABC):
    """Deals an epoch's batches to the ranks, one to each in every step.

    A cursor's position counts batches. In the last step, a rank without a batch gets a filler.
    """

    node: Node
    rank: int
    world_size: int
    last: Last
    _plans: _Plans = field(default_factory=_Plans, compare=False, init=False)

    @property
    def rows(self) -> int:
        return len(self.node)

    @property
    def stride(self) -> int:
        return self.world_size

    @abstractmethod
    def batching(self, lanes: int, world_size: int) -> Batching:
        """Returns the settings that fix the batches. The lanes are a multiple of `world_size`."""

    def resumed_window(self, saved: int) -> int:
        """Returns the window with which to go on from a state that has this one."""
        return saved

    @abstractmethod
    def _new_plan(self, batching: Batching, shuffle: Shuffle | None, first_group: int) -> BatchPlan:
        """Returns the plan of one epoch."""

    def _padded(self, positions: Ints) -> Ints:
        """Returns a batch with the fillers that `last="pad"` adds."""
        return positions

    def _plan(self, cursor: Cursor) -> BatchPlan:
        order = cursor.order
        if (plan := self._plans.get((order, cursor.epoch))) is None:
            assert order.budget is not None
            shuffle = order.shuffle_of(cursor.epoch)
            first_group = self.node.first_position(shuffle) if shuffle else 0
            plan = self._new_plan(order.budget, shuffle, first_group)
            for key in list(self._plans.copy())[:-1]:  # Other threads may change the original.
                self._plans.pop(key, None)
            self._plans[order, cursor.epoch] = plan
        return plan

    def count(self, cursor: Cursor, at_most: int = sys.maxsize) -> int:
        batches = self._plan(cursor).count(cursor.position + at_most * self.stride)
        full_steps, tail = divmod(max(batches - cursor.position, 0), self.stride)
        return full_steps + (tail > 0 and self.last != "drop")

    def positions(self, cursor: Cursor, count: int, first_lane: int) -> tuple[Ints, Ints]:
        plan, batches = self._plan(cursor), []
        assert cursor.order.budget is not None
        stop = plan.count(cursor.position + count * self.stride)
        for first in range(cursor.position, stop, self.stride):
            groups, turns = plan.locate(np.arange(first, min(first + self.stride, stop)))
            places = lane_places(groups, cursor.order.budget.groups)
            own = np.argsort(places, kind="stable")[min(self.rank, len(groups) - 1)]
            positions = plan.positions(int(groups[own]), int(turns[own]))
            if self.rank >= len(groups):
                positions = self.rows + (positions if self.last == "pad" else positions[:1])
            batches.append(self._padded(positions) if self.last == "pad" else positions)
        return np.concatenate(batches), offsets_of([len(batch) for batch in batches])

    def rows_before(self, cursor: Cursor) -> int:
        return cursor.position and self.rows * cursor.position // self._plan(cursor).count()


def with_batching(cursor: Cursor, sampler: Sampler, world_size: int) -> Cursor:
    """Returns the cursor with the settings of the sampler's batches, unless it already has them."""
    order, saved = cursor.order, cursor.order.budget
    wanted = None
    if isinstance(sampler, PlannedSampler):
        wanted = sampler.batching(order.dealt_lanes, world_size)
        if saved and (saved.column, saved.limit) == (wanted.column, wanted.limit):
            window = sampler.resumed_window(saved.window)
            wanted = wanted._replace(window=window, groups=saved.groups)
    if wanted == saved:
        return cursor
    if cursor.position:
        same_options = saved and wanted and saved._replace(sizes=wanted.sizes) == wanted
        raise StateError(
            f"The epoch began with {_describe(saved)}, and cannot go on with "
            f"{'other sizes of the rows' if same_options else _describe(wanted)}. Keep the same "
            "batches until the epoch ends, or move to the start of an epoch with set_epoch."
        )
    return replace(cursor, order=replace(order, budget=wanted))


def _describe(batching: Batching | None) -> str:
    if batching is None:
        return "a batch size in rows"
    if not batching.column:
        return f"batches of {batching.limit:.0f} pictures of one shape"
    return f"Budget({batching.column!r}, {batching.limit:.15g}, window={batching.window})"
