"""Downloads what coming steps will read. The order is arithmetic, so that is known exactly."""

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
from stoker.runtime import INLINE, Stopped, check_stopped, watch
from stoker.storage.cache import cache_limit
from stoker.storage.remote.connection import end_fetcher
from stoker.storage.remote.store import Prefetch

_PATIENCE_SECONDS = 0.3
_WINDOW_BYTES = 256 << 20
# A request for a small object takes about as long as one for this much.
_LEAST_BYTES = 64 << 10
# Beyond this many rows in a plan, they lie so close together that a sample finds their chunks.
_MOST_ROWS = 8192
_MOST_ROWS_AHEAD = 1 << 21


class ReadAhead:
    """Runs a `Planner` on a thread, since it may have to wait for an index that is far away."""

    def __init__(self, builder: BatchBuilder, cursor: Cursor) -> None:
        self._positions: SimpleQueue[int] = SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(
            target=self._run, args=(Planner(builder, cursor),), name="stoker-ahead", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)

    @classmethod
    def of(cls, builder: BatchBuilder, cursor: Cursor) -> ReadAhead | None:
        return cls(builder, cursor) if _is_remote(builder.node) else None

    def advance(self, position: int) -> None:
        self._positions.put(position)

    def _run(self, planner: Planner) -> None:
        watch(lambda: self._closed)
        # Whatever fails here fails again in the step that needs it, where it is reported.
        with closing(planner.prefetch), suppress(Stopped, StokerError):
            while (position := self._positions.get()) >= 0:
                if self._positions.empty():
                    planner.advance(position)

    def close(self, finished: bool = False) -> None:
        """After a whole epoch, the fetcher stays with its connections for the next one."""
        atexit.unregister(self.close)
        self._closed = True
        self._positions.put(-1)
        if threading.current_thread() is not self._thread:
            self._thread.join(_PATIENCE_SECONDS)
        if not finished:
            end_fetcher()


class Planner:
    """Plans a quarter of the window at a time, so that neighbouring chunks share a request."""

    def __init__(self, builder: BatchBuilder, cursor: Cursor) -> None:
        self._builder, self._task = builder, Task(cursor.order, cursor.epoch, cursor.position, 1)
        ranks = local_ranks()
        self._window = min(_WINDOW_BYTES, cache_limit() // (4 * ranks))
        self.prefetch = Prefetch()
        self._planned, self._steps_a_plan = cursor.position, 1
        self._plans: deque[tuple[int, int]] = deque()  # Where each ends, and its bytes.

    def advance(self, position: int) -> None:
        """Tops the window up, given that the steps before `position` are being made already."""
        steps, plans = self._builder.steps, self._plans
        while plans and plans[0][0] <= position:
            plans.popleft()
        self._planned = max(self._planned, position)
        while (
            (left := steps.count(self._planned))
            and sum(size for _, size in plans) < self._window
            and self._planned - position < _MOST_ROWS_AHEAD * steps.world_size
        ):
            check_stopped()
            count = min(self._steps_a_plan, left)
            size = self._ask(self._request(count))
            self._planned += count * steps.stride
            plans.append((self._planned, size))
            fitting = min(count * self._window // (4 * size + 1), 4 * count)
            self._steps_a_plan = max(min(fitting, _MOST_ROWS_AHEAD // 4 // steps.batch_size), 1)

    def _request(self, count: int) -> Request:
        positions: Ints = self._builder.steps.positions(self._planned, count)[0]
        if count > 1 and len(positions) > _MOST_ROWS:
            positions = positions[permute(np.arange(_MOST_ROWS), len(positions), self._planned)]
        return self._builder.request(self._task, positions, INLINE)

    def _ask(self, request: Request) -> int:
        total = 0
        for source, rows, fields in self._builder.node.planned_reads(request):
            if source.files is None or not source.files.store.remote:
                continue
            if (extents := source.extents(rows, fields)) is not None:
                size, chunks = self.prefetch.ask(source.files, extents)
                total += max(size, chunks * _LEAST_BYTES)
        return total


def _is_remote(node: Node) -> bool:
    if isinstance(node, Leaf):
        return node.source.files is not None and node.source.files.store.remote
    return any(map(_is_remote, node.children))
