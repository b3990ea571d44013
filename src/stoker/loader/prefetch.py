"""Keeps a bounded number of tasks in flight, and returns their batches in order."""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import CancelledError, Future

from stoker.dataset.ops.pack.counts import save_token_counts
from stoker.loader.builder import BatchBuilder, RawBatch, Task
from stoker.loader.deferred_text import finish_text
from stoker.loader.executors.base import Session, TaskResult
from stoker.loader.read_ahead import ReadAhead
from stoker.loader.shapes import ShapeSampler
from stoker.loader.state import Cursor
from stoker.loader.task_size import TaskSize
from stoker.runtime import wait_interruptibly

_MAX_STEPS_PER_TASK = 256

_open_prefetchers: set[int] = set()


def any_loop_open() -> bool:
    """Returns whether a loop over any loader is in progress in this process."""
    return bool(_open_prefetchers)


class Prefetcher:
    """Produces the batches from a cursor to the end of its epoch."""

    def __init__(
        self,
        session: Session,
        builder: BatchBuilder,
        cursor: Cursor,
        prefetch: int,
        num_workers: int,
        task_size: TaskSize,
    ) -> None:
        self._session, self._sampler = session, builder.sampler
        self._prefetch, self._num_workers, self._task_size = prefetch, num_workers, task_size
        # Batches of different shapes cannot be slices of one array.
        sliceable = builder.node.sliceable and not isinstance(builder.sampler, ShapeSampler)
        self._max_steps = _MAX_STEPS_PER_TASK if prefetch and sliceable else 1
        self._next = cursor  # Where the next task to submit starts.
        self._in_flight: deque[Future[TaskResult]] = deque()
        self._ready: deque[RawBatch | Exception] = deque()
        self._steps_per_task, self._max_in_flight = 1, prefetch
        self._pid, self._closed = os.getpid(), False
        reads_ahead = prefetch and not getattr(session, "remote_workers", False)
        self._read_ahead = ReadAhead.if_needed(builder, cursor) if reads_ahead else None
        _open_prefetchers.add(id(self))

    @property
    def alive(self) -> bool:
        """False after `close`, and in a forked child."""
        return not self._closed and self._pid == os.getpid()

    def next(self) -> RawBatch:
        """Waits for the next batch, or raises the error that prevented it."""
        if not self._ready:
            self._submit_up_to(max(self._max_in_flight, 1))
            result = wait_interruptibly(self._in_flight[0]).result()
            if self._closed:  # Another thread or a signal handler has closed the loader.
                raise CancelledError
            self._in_flight.popleft()
            self._ready.extend(result.batches)
            self._tune(result)
            self._submit_up_to(self._max_in_flight)
        batch = self._ready.popleft()
        if isinstance(batch, Exception):
            raise batch
        finish_text(batch.values)
        return batch

    def _tune(self, result: TaskResult) -> None:
        """Sets the size and the number of later tasks from what this one cost."""
        self._steps_per_task, extra = self._task_size.after(
            result, self._max_steps, self._num_workers
        )
        self._max_in_flight = self._prefetch and self._prefetch + extra

    def _submit_up_to(self, limit: int) -> None:
        steps, workers = self._steps_per_task, min(self._num_workers, max(limit, 1))
        while len(self._in_flight) < limit and (
            left := self._sampler.count(cursor := self._next, steps * workers)
        ):
            # The workers share the end of an epoch, but not in ever smaller tasks.
            count = min(max(-(-left // workers), steps // 4), left)
            task = Task(cursor.order, cursor.epoch, cursor.position, count)
            self._in_flight.append(self._session.submit(task))
            position = cursor.position + count * self._sampler.stride
            self._next = Cursor(cursor.order, cursor.epoch, position)
        if self._read_ahead:
            self._read_ahead.advance(self._next.position)

    def close(self) -> None:
        _open_prefetchers.discard(id(self))
        if self.alive:
            self._closed = True
            self._session.close()
            if self._read_ahead:
                self._read_ahead.close(epoch_finished=not (self._in_flight or self._ready))
            self._in_flight.clear()
            self._ready.clear()
            save_token_counts()
