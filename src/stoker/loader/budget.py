"""`Budget`, and the sampler that deals its batches to the ranks."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Real

from stoker.columns import Ints
from stoker.dataset.ops.limit import Limit
from stoker.dataset.request import Shuffle
from stoker.dataset.scan import evenly_spaced_rows
from stoker.errors import OptionError, check_count
from stoker.loader.planned import PlannedSampler
from stoker.loader.state import Batching
from stoker.order.budget import MAX_WINDOW, BatchPlan, default_window, group_count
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
            number of pixels in a picture, the seconds of audio, or the value of a number such as a
            duration. A number is the quickest to measure, since no other field is read.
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


@dataclass(frozen=True)
class BudgetSampler(PlannedSampler):
    """Deals batches that each fill a budget."""

    node: Limit
    budget: Budget

    @property
    def batch_size(self) -> int:
        """A typical number of rows in a batch."""
        return max(int(self.node.limit // self._sample_sizes.mean()), 1)

    @cached_property
    def _sample_sizes(self) -> Ints:
        return self.node.sizes(evenly_spaced_rows(self.rows, _SAMPLED_ROWS), None)

    def batching(self, lanes: int, world_size: int) -> Batching:
        node = self.node
        window = int(self.budget.window or default_window(self._sample_sizes, node.limit))
        sizes = digest(*(meta["digest"].encode() for meta in node.lengths.metas))
        limit = float(self.budget.limit)
        return Batching(node.column, limit, window, group_count(lanes, world_size), sizes)

    def resumed_window(self, saved: int) -> int:
        return int(self.budget.window or saved)

    def _new_plan(self, batching: Batching, shuffle: Shuffle | None, first_group: int) -> BatchPlan:
        node = self.node
        return BatchPlan(
            lambda positions: node.sizes(node.rows_at(positions, shuffle), shuffle),
            self.rows,
            node.limit,
            batching.window,
            batching.groups,
            first_group,
            shuffle.key if shuffle else None,
        )
