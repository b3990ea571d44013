"""Keeps a bounded number of tasks in flight, and hands out their batches in order."""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import Future

from stoker.loader.builder import BatchBuilder, RawBatch, Task
from stoker.loader.executors.base import Result, Run
from stoker.loader.read_ahead import ReadAhead
from stoker.loader.state import Cursor
from stoker.runtime import wait_interruptibly

# Small batches are made several to a task, so that Python's cost for each task is spread thin.
_TASK_SECONDS = 0.02
_TASK_BYTES = 8 << 20
_MOST_STEPS = 256
# Beyond `prefetch`, each further worker gets a task of its own while they fit in this.
_EXTRA_BYTES = 256 << 20

_open: set[int] = set()


def looping() -> bool:
    """Whether a loop over any loader is under way in this process."""
    return bool(_open)


class Prefetcher:
    """The rest of one epoch, from a cursor on."""

    def __init__(
        self, run: Run, builder: BatchBuilder, cursor: Cursor, prefetch: int, workers: int
    ) -> None:
        self._run, self._steps, self._cursor = run, builder.steps, cursor
        self._prefetch, self._workers = prefetch, workers
        self._most_steps = _MOST_STEPS if prefetch and builder.node.sliceable else 1
        self._unsent = cursor.position
        self._flying: deque[Future[Result]] = deque()
        self._ready: deque[RawBatch | Exception] = deque()
        self._steps_a_task, self._ahead = 1, prefetch
        self._pid, self._closed = os.getpid(), False
        # Workers on other machines fill their own caches.
        here = prefetch and not getattr(run, "elsewhere", False)
        self._read_ahead = ReadAhead.of(builder, cursor) if here else None
        _open.add(id(self))

    @property
    def alive(self) -> bool:
        return not self._closed and self._pid == os.getpid()

    def next(self) -> RawBatch:
        if not self._ready:
            self._send(max(self._ahead, 1))
            result = wait_interruptibly(self._flying[0]).result()
            self._flying.popleft()
            self._ready.extend(result.made)
            self._adapt(result)
            self._send(self._ahead)
        made = self._ready.popleft()
        if isinstance(made, Exception):
            raise made
        return made

    def _adapt(self, result: Result) -> None:
        room = min(_TASK_SECONDS / (result.seconds + 1e-9), _TASK_BYTES / (result.nbytes + 1), 4)
        self._steps_a_task = min(max(int(len(result.made) * room), 1), self._most_steps)
        if self._prefetch:
            extra = min(self._workers - 1, _EXTRA_BYTES // (result.nbytes + 1))
            self._ahead = self._prefetch + extra

    def _send(self, wanted: int) -> None:
        while len(self._flying) < wanted and (left := self._steps.count(self._unsent)):
            count = min(self._steps_a_task, left)
            task = Task(self._cursor.order, self._cursor.epoch, self._unsent, count)
            self._flying.append(self._run.submit(task))
            self._unsent += count * self._steps.stride
        if self._read_ahead:
            self._read_ahead.advance(self._unsent)

    def close(self) -> None:
        _open.discard(id(self))
        if self.alive:
            self._closed = True
            self._run.close()
            if self._read_ahead:
                self._read_ahead.close(finished=not (self._flying or self._ready))
            self._flying.clear()
            self._ready.clear()
