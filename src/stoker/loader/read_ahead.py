"""Downloads and expands data before the steps that read it, as the order is known in advance."""

from __future__ import annotations

import atexit
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from queue import SimpleQueue

import numpy as np

from stoker.columns import Ints
from stoker.dataset.linked import LinkedRead
from stoker.dataset.node import Node, tree
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.request import PlannedRead, Request
from stoker.errors import StokerError, StorageError
from stoker.loader.builder import BatchBuilder, Task
from stoker.loader.cores import local_ranks
from stoker.loader.expand_ahead import ShardExpander
from stoker.loader.state import Cursor
from stoker.order.keys import permute
from stoker.runtime import INLINE, Stopped, check_stopped, join_threads, set_stop_check
from stoker.storage.archives.store import stored_extents
from stoker.storage.cache import cache_limit
from stoker.storage.files import Extents, Files
from stoker.storage.remote.connection import end_fetcher
from stoker.storage.remote.store import Prefetch

# Downloads run ahead of the current step by about this many bytes.
_WINDOW_BYTES = 256 << 20
# With many lanes the window is larger, so that a request still fetches several chunks of a lane.
_WINDOW_BYTES_PER_LANE, _MAX_WINDOW_BYTES = 8 << 20, 2 << 30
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
    def if_needed(cls, builder: BatchBuilder, cursor: Cursor) -> ReadAhead | None:
        """Starts reading ahead if any file is remote or compressed."""
        lists = _file_lists(builder.node)
        is_needed = any(files.remote or files.expanded is not None for files in lists)
        has_remote_paths = any(leaf.resolver.remote for leaf in _leaves(builder.node))
        return cls(builder, cursor) if is_needed or has_remote_paths else None

    def advance(self, position: int) -> None:
        self._positions.put(position)

    def _run(self, planner: Planner) -> None:
        set_stop_check(lambda: self._closed)
        # Errors are ignored here, because the step that reads the data raises them again.
        with closing(planner), suppress(Stopped, StokerError):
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
    """Keeps a window of downloads, and one of expanded shards, ahead of the loader.

    A plan is a run of steps whose downloads start together. It covers about a quarter of the
    window, so that neighbouring chunks can share a request.
    """

    def __init__(self, builder: BatchBuilder, cursor: Cursor) -> None:
        self._builder, self._task = builder, Task(cursor.order, cursor.epoch, cursor.position, 1)
        lanes = cursor.order.lanes * cursor.order.shuffle // builder.sampler.world_size
        wanted = min(max(_WINDOW_BYTES, lanes * _WINDOW_BYTES_PER_LANE), _MAX_WINDOW_BYTES)
        self._window_bytes = min(wanted, cache_limit() // (4 * local_ranks()))
        self._prefetch = Prefetch()
        remote = any(files.originals.remote for files in _file_lists(builder.node))
        self._expander = ShardExpander(lanes, remote)
        self._planned_until, self._steps_per_plan = cursor.position, 1
        self._plans: deque[tuple[int, int]] = deque()  # Each plan's end position and bytes.

    def advance(self, position: int) -> None:
        """Refills the window. The steps before `position` have already been sent to workers."""
        sampler, plans = self._builder.sampler, self._plans
        while plans and plans[0][0] <= position:
            plans.popleft()
        self._expander.advance(position)
        self._planned_until = max(self._planned_until, position)
        while (
            not self._expander.is_full
            and (count := sampler.count(self._cursor(), self._steps_per_plan))
            and sum(size for _, size in plans) < self._window_bytes
            and (self._planned_until - position) * sampler.batch_size
            < _MAX_ROWS_AHEAD * sampler.stride
        ):
            check_stopped()
            request = replace(self._request(count), linked=[], downloads=[])
            reads = [*self._builder.node.planned_reads(request)]
            shards = self._expander.shards_of(reads)
            loads = [shard.load for shard in self._expander.without_recent(shards)]
            # A shard holds its place in the window until its plan ends, so plans must be short.
            if count > 1 and len(loads) > 1 and sum(loads) > 0.5:
                self._steps_per_plan = max(count // 4, 1)
                continue
            size = self._start_downloads(reads, request.linked or ())
            is_due = count == 1 and self._planned_until == position
            self._planned_until += count * sampler.stride
            self._expander.add_plan(shards, self._planned_until, is_due)
            size += sum(map(self._download_linked, request.linked or ()))
            size += sum(download() for download in request.downloads or ())
            plans.append((self._planned_until, size))
            size = max(size, int(sum(loads) * self._window_bytes))
            # Aim at a quarter of the window, and grow at most fourfold at a time.
            next_count = min(count * self._window_bytes // (4 * size + 1), 4 * count)
            self._steps_per_plan = max(
                min(next_count, _MAX_ROWS_AHEAD // 4 // sampler.batch_size), 1
            )

    def _cursor(self) -> Cursor:
        return Cursor(self._task.order, self._task.epoch, self._planned_until)

    def _request(self, count: int) -> Request:
        positions: Ints = self._builder.positions(
            Task(self._task.order, self._task.epoch, self._planned_until, count)
        )[0]
        if count > 1 and len(positions) > _MAX_ROWS_PER_PLAN:
            positions = positions[
                permute(np.arange(_MAX_ROWS_PER_PLAN), len(positions), self._planned_until)
            ]
        return self._builder.request(self._task, positions, INLINE)

    def _start_downloads(self, reads: list[PlannedRead], linked: Sequence[LinkedRead]) -> int:
        """Starts the downloads for some reads, and returns how much of the window they take up."""
        # The segments of these fields are downloaded through `Request.downloads`.
        in_parts = {id(entry.source): entry.unread_fields for entry, _, _ in linked}
        total = 0
        for source, rows, fields in reads:
            if (files := source.files) is None or not files.remote:
                continue
            whole = [name for name in fields if name not in in_parts.get(id(source), ())]
            if (whole or not fields) and (extents := source.extents(rows, whole)) is not None:
                size, chunks = self._download(files, extents)
                total += max(size, chunks * _MIN_REQUEST_BYTES)
        return total

    def _download(self, files: Files, extents: Extents) -> tuple[int, int]:
        """Starts downloading ranges of remote files. Returns the new bytes and chunks."""
        if files.expanded is not None:
            is_plain = ~files.expanded[extents.numbers]
            extents = Extents(*(array[is_plain] for array in extents))
        return self._prefetch.request(*stored_extents(files.originals, extents))

    def _download_linked(self, read: LinkedRead) -> int:
        """Downloads the remote files that rows name, and returns how much of the window they take.

        This waits for the start of each file, since its size is not known before.
        """
        linked, total = read.linked, 0
        if not linked.resolver.remote:
            return 0
        # One file that fails must not end the reading ahead. Its own step reports the error.
        with suppress(StorageError):
            for name, found in linked.find(read.rows, read.fields, ahead=True):
                for files, numbers, _ in (part for part in found.parts if part.files.remote):
                    sizes = files.sizes[numbers] * (name not in linked.on_demand)
                    self._download(files, Extents(numbers, np.zeros_like(numbers), sizes))
                    total += int(np.maximum(sizes, _MIN_REQUEST_BYTES).sum())
        return total

    def close(self) -> None:
        self._expander.close()
        self._prefetch.close()


def _leaves(node: Node) -> list[Leaf]:
    return [leaf for leaf in tree(node) if isinstance(leaf, Leaf)]


def _file_lists(node: Node) -> list[Files]:
    return [leaf.source.files for leaf in _leaves(node) if leaf.source.files is not None]
