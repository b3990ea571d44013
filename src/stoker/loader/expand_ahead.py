"""Expands compressed shards on threads, before the steps that read them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from stoker.columns import Ints
from stoker.dataset.request import PlannedRead
from stoker.formats.base import locate_rows
from stoker.loader.cores import default_threads, local_ranks
from stoker.runtime import Stopped, join_threads, set_stop_check
from stoker.storage.cache import cache_limit
from stoker.storage.expanded import ExpandedFiles

# The shards in use take up to half of the cache. Those that are expanded ahead take this fraction,
# which is small enough that eviction reaches the finished shards before it reaches them.
_CACHE_FRACTION = 1 / 8
# Expanding a remote shard is partly waiting for it.
_MIN_REMOTE_THREADS = 8
# A shard that was missing from this many plans in a row is checked again when it comes back.
_REMEMBERED_PLANS = 16


class Shard(NamedTuple):
    """A compressed file, and the fraction of the window that it takes."""

    files: ExpandedFiles
    number: int
    load: float


class ShardExpander:
    """Keeps a window of expanded shards ahead of the loader, in the order of their first use."""

    def __init__(self, lanes_per_rank: int, remote: bool) -> None:
        self._max_threads = max(default_threads(), _MIN_REMOTE_THREADS * remote)
        self._window_bytes = max(cache_limit() * _CACHE_FRACTION / local_ranks(), 1)
        self._max_shards = max(2 * self._max_threads, lanes_per_rank)
        # A `ThreadPoolExecutor` would finish its whole queue before the interpreter could exit.
        self._threads: list[threading.Thread] = []
        self._jobs: SimpleQueue[Shard | None] = SimpleQueue()
        self._closed = False
        self._plan_count = 0
        self._last_plans: dict[ExpandedFiles, Ints] = {}  # The last plan that read each shard.
        # These hold each shard with the position at which its plan ends.
        self._waiting: deque[tuple[int, Shard]] = deque()
        self._started: deque[tuple[int, Shard]] = deque()

    def shards_of(self, reads: Iterable[PlannedRead]) -> list[Shard]:
        """Returns the compressed shards that some reads need."""
        shards: dict[Shard, None] = {}
        for source, rows, fields in reads:
            if not isinstance(files := source.files, ExpandedFiles):
                continue
            if (starts := source.shard_starts()) is not None:
                numbers = locate_rows(starts, rows)[0]
            elif (extents := source.extents(rows, fields)) is not None:
                numbers = extents.numbers
            else:
                continue
            numbers = numbers[np.sort(np.unique(numbers, return_index=True)[1])]
            numbers = numbers[files.expanded[numbers]]
            loads = np.maximum(files.sizes[numbers] / self._window_bytes, 1 / self._max_shards)
            for number, load in zip(numbers.tolist(), loads.tolist(), strict=True):
                shards[Shard(files, number, load)] = None
        return [*shards]

    def without_recent(self, shards: list[Shard]) -> list[Shard]:
        oldest = self._plan_count - _REMEMBERED_PLANS
        return [shard for shard in shards if self._last_plan(shard.files)[shard.number] < oldest]

    def _last_plan(self, files: ExpandedFiles) -> Ints:
        if files not in self._last_plans:
            self._last_plans[files] = np.full(len(files), -_REMEMBERED_PLANS - 1)
        return self._last_plans[files]

    def add_plan(self, shards: list[Shard], end: int, is_due: bool) -> None:
        """Queues the shards of the steps before `end`. If those are due, all start at once."""
        for shard in self.without_recent(shards):
            if is_due:
                self._start(shard)
            else:
                self._waiting.append((end, shard))
        for shard in shards:
            self._last_plan(shard.files)[shard.number] = self._plan_count
        self._plan_count += 1
        self._start_waiting()

    def advance(self, position: int) -> None:
        """Frees the window of the shards whose steps have begun, and refills it."""
        for queue in (self._started, self._waiting):
            while queue and queue[0][0] <= position:
                queue.popleft()
        self._start_waiting()

    @property
    def is_full(self) -> bool:
        return bool(self._waiting)

    def _start_waiting(self) -> None:
        if not self._waiting:
            return
        load = sum(shard.load for _, shard in self._started)
        while self._waiting:
            shard = self._waiting[0][1]
            # One shard alone may take twice the window.
            if (load := load + shard.load) > (1 if self._started else 2):
                return
            self._started.append(self._waiting.popleft())
            self._start(shard)

    def _start(self, shard: Shard) -> None:
        self._jobs.put(shard)
        if len(self._threads) < self._max_threads:
            self._threads.append(
                threading.Thread(target=self._run, name="stoker-expand", daemon=True)
            )
            self._threads[-1].start()

    def _run(self) -> None:
        set_stop_check(lambda: self._closed)
        with suppress(Stopped):
            while (shard := self._jobs.get()) and not self._closed:
                shard.files.copies.prepare(shard.number)

    def close(self) -> None:
        self._closed = True
        for _ in self._threads:
            self._jobs.put(None)
        join_threads(self._threads)
