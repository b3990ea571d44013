"""Downloads remote data before the steps that read it. The order of samples is known in advance."""

from __future__ import annotations

import atexit
import threading
from collections import deque
from contextlib import closing, suppress
from queue import SimpleQueue

import numpy as np

from stoker.columns import Ints
from stoker.dataset.node import Node
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.request import Request
from stoker.errors import StokerError
from stoker.loader.builder import BatchBuilder, Task
from stoker.loader.cores import local_ranks
from stoker.loader.state import Cursor
from stoker.order.keys import permute
from stoker.runtime import INLINE, Stopped, check_stopped, join_threads, set_stop_check
from stoker.storage.cache import cache_limit
from stoker.storage.remote.connection import end_fetcher
from stoker.storage.remote.store import Prefetch

# Downloads run ahead of the current step by about this many bytes.
_WINDOW_BYTES = 256 << 20
# A request for a small object takes about as long as a request for this many bytes.
_MIN_REQUEST_BYTES = 64 << 10
# A larger plan is sampled down to this many rows. Its rows lie so close together that the sample
# still covers their chunks.
_MAX_ROWS_PER_PLAN = 8192
_MAX_ROWS_AHEAD = 1 << 21


class ReadAhead:
    """Runs a `Planner` on its own thread, because planning may have to wait for a remote index."""

    def __init__(self, builder: BatchBuilder, cursor: Cursor) -> None:
        self._positions: SimpleQueue[int] = SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(
            target=self._run, args=(Planner(builder, cursor),), name="stoker-ahead", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)

    @classmethod
    def if_remote(cls, builder: BatchBuilder, cursor: Cursor) -> ReadAhead | None:
        return cls(builder, cursor) if _is_remote(builder.node) else None

    def advance(self, position: int) -> None:
        self._positions.put(position)

    def _run(self, planner: Planner) -> None:
        set_stop_check(lambda: self._closed)
        # Errors are ignored here, because the step that reads the data raises them again.
        with closing(planner.prefetch), suppress(Stopped, StokerError):
            while (position := self._positions.get()) >= 0:
                if self._positions.empty():
                    planner.advance(position)

    def close(self, epoch_finished: bool = False) -> None:
        """Stops planning. After a complete epoch, the fetcher process is kept for the next one."""
        atexit.unregister(self.close)
        self._closed = True
        self._positions.put(-1)  # This ends the loop in `_run`.
        join_threads([self._thread])
        if not epoch_finished:
            end_fetcher()


class Planner:
    """Keeps a window of downloads ahead of the loader.

    A plan is a run of steps whose downloads start together. It covers about a quarter of the
    window, so that neighbouring chunks can share a request.
    """

    def __init__(self, builder: BatchBuilder, cursor: Cursor) -> None:
        self._builder, self._task = builder, Task(cursor.order, cursor.epoch, cursor.position, 1)
        ranks = local_ranks()
        self._window_bytes = min(_WINDOW_BYTES, cache_limit() // (4 * ranks))
        self.prefetch = Prefetch()
        self._planned_until, self._steps_per_plan = cursor.position, 1
        self._plans: deque[tuple[int, int]] = deque()  # Each plan's end position and bytes.

    def advance(self, position: int) -> None:
        """Refills the window. The steps before `position` have already been sent to workers."""
        sampler, plans = self._builder.sampler, self._plans
        while plans and plans[0][0] <= position:
            plans.popleft()
        self._planned_until = max(self._planned_until, position)
        while (
            (steps_left := sampler.count(self._planned_until))
            and sum(size for _, size in plans) < self._window_bytes
            and self._planned_until - position < _MAX_ROWS_AHEAD * sampler.world_size
        ):
            check_stopped()
            count = min(self._steps_per_plan, steps_left)
            size = self._start_downloads(self._request(count))
            self._planned_until += count * sampler.stride
            plans.append((self._planned_until, size))
            # Aim at a quarter of the window, and grow at most fourfold at a time.
            next_count = min(count * self._window_bytes // (4 * size + 1), 4 * count)
            self._steps_per_plan = max(
                min(next_count, _MAX_ROWS_AHEAD // 4 // sampler.batch_size), 1
            )

    def _request(self, count: int) -> Request:
        positions: Ints = self._builder.positions(
            Task(self._task.order, self._task.epoch, self._planned_until, count)
        )[0]
        if count > 1 and len(positions) > _MAX_ROWS_PER_PLAN:
            positions = positions[
                permute(np.arange(_MAX_ROWS_PER_PLAN), len(positions), self._planned_until)
            ]
        return self._builder.request(self._task, positions, INLINE)

    def _start_downloads(self, request: Request) -> int:
        """Starts the downloads for a request, and returns how much of the window they take up."""
        total = 0
        for source, rows, fields in self._builder.node.planned_reads(request):
            if source.files is None or not source.files.store.remote:
                continue
            if (extents := source.extents(rows, fields)) is not None:
                size, chunks = self.prefetch.request(source.files, extents)
                total += max(size, chunks * _MIN_REQUEST_BYTES)
        return total


def _is_remote(node: Node) -> bool:
    if isinstance(node, Leaf):
        return node.source.files is not None and node.source.files.store.remote
    return any(map(_is_remote, node.children))
