"""`Budget`, and the sampler that deals its batches to the ranks."""

from __future__ import annotations

import math
import sys
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from stoker.columns import Ints, offsets_of
from stoker.dataset.ops.limit import Limit
from stoker.dataset.scan import evenly_spaced_rows
from stoker.errors import OptionError, StateError, check_count
from stoker.loader.sampler import Last, Sampler
from stoker.loader.state import Batching, Cursor, Order
from stoker.order.budget import MAX_WINDOW, BatchPlan, default_window, group_count
from stoker.order.lanes import lane_places
from stoker.storage.files import digest

# The default window is chosen from the sizes of this many rows. Saved states hold the result.
_SAMPLED_ROWS = 2048


@dataclass(frozen=True)
class Budget:
    """A batch size in tokens, seconds or pixels, to pass to a `Loader` in place of a row count.

    A batch has as many rows as fit in `limit` when each is padded to the size of its largest. Rows
    of similar size are batched together, and a shuffling loader shuffles the batches. A row that
    exceeds the limit by itself is a bad sample. The sizes are measured once, and cached.

    Args:
        column: The field that gives a row's size. That is the length of a list or of text, the
            number of pixels in a picture, or the value of a number such as a duration.
        limit: The most that one batch may hold on one rank, counting padding.
        window: The number of rows that are sorted together. By default they fill about 128
            batches, and are at least 2,048.
        key: A name under which to cache sizes that come from your own code, as for `Dataset.pack`.

    Raises:
        ValueError: If `limit` is not a positive number, or `window` is out of range.

    Example:
        >>> data = stoker.open({"ids": [[1], [2, 2, 2, 2], [3, 3], [4, 4], [5, 5, 5]]})
        >>> loader = stoker.Loader(data, stoker.Budget("ids", 8))
        >>> [batch.ids.tolist() for batch in loader]
        [[1, 4], [2, 3, 0]]
    """

    column: str
    limit: float
    _: KW_ONLY
    window: int | None = None
    key: str | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.limit, Real) and 0 < self.limit < math.inf):
            raise OptionError(f"A budget's limit must be a positive number, not {self.limit!r}.")
        if self.window is not None and check_count("window", self.window) > MAX_WINDOW:
            raise OptionError("A window holds at most 2**24 rows.")


class _Plans(dict[tuple[Order, int], BatchPlan]):
    """The plans of the latest epochs, which a copy in another process works out for itself."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Plans, ()


@dataclass(frozen=True)
class BudgetSampler:
    """Deals an epoch's batches to the ranks, one to each in every step.

    A cursor's position counts batches. In the last step, a rank without a batch gets a filler.
    """

    node: Limit
    budget: Budget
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

    @property
    def batch_size(self) -> int:
        """A typical number of rows in a batch."""
        return max(int(self.node.limit // self._sample_sizes.mean()), 1)

    @cached_property
    def _sample_sizes(self) -> Ints:
        return self.node.sizes(evenly_spaced_rows(self.rows, _SAMPLED_ROWS), None)

    def batching(self, lanes: int, world_size: int) -> Batching:
        """Returns the settings that fix the batches. The lanes are a multiple of `world_size`."""
        node = self.node
        window = int(self.budget.window or default_window(self._sample_sizes, node.limit))
        sizes = digest(*(meta["digest"].encode() for meta in node.lengths.metas))
        limit = float(self.budget.limit)
        return Batching(node.column, limit, window, group_count(lanes, world_size), sizes)

    def _plan(self, cursor: Cursor) -> BatchPlan:
        order, node = cursor.order, self.node
        if (plan := self._plans.get((order, cursor.epoch))) is None:
            assert order.budget is not None
            shuffle = order.shuffle_of(cursor.epoch)
            plan = BatchPlan(
                lambda positions: node.sizes(node.rows_at(positions, shuffle), shuffle),
                self.rows,
                node.limit,
                order.budget.window,
                order.budget.groups,
                node.first_position(shuffle) if shuffle else 0,
                shuffle.key if shuffle else None,
            )
            for key in list(self._plans)[:-1]:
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
            batches.append(positions)
        return np.concatenate(batches), offsets_of([len(batch) for batch in batches])

    def rows_before(self, cursor: Cursor) -> int:
        return cursor.position and self.rows * cursor.position // self._plan(cursor).count()


def with_batching(cursor: Cursor, sampler: Sampler, world_size: int) -> Cursor:
    """Returns the cursor with the settings of the sampler's budget, unless it already has them."""
    order, saved = cursor.order, cursor.order.budget
    wanted = None
    if isinstance(sampler, BudgetSampler):
        wanted = sampler.batching(order.dealt_lanes, world_size)
        if saved and (saved.column, saved.limit) == (wanted.column, wanted.limit):
            window = int(sampler.budget.window or saved.window)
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
    return f"Budget({batching.column!r}, {batching.limit:.15g}, window={batching.window})"
