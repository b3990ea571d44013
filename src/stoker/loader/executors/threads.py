"""A pool whose threads each make a batch, and share the oldest one when no other is waiting."""

from __future__ import annotations

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, ExitStack
from itertools import pairwise
from typing import Any, TypeVar

from numpy.typing import DTypeLike, NDArray

from stoker.loader.profiler import Profiler
from stoker.loader.transfer import DeviceTransfer
from stoker.runtime import Runtime, Stage, Stopped, watch

T = TypeVar("T")

# How long `close` waits for a thread that is inside a user's function or a read.
_PATIENCE_SECONDS = 0.5
# More pieces than threads even out the ends, and let a cancelled batch stop soon.
_PIECES_A_THREAD = 4

_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


class _Job:
    """One call of `spread`."""

    def __init__(
        self, work: Callable[[int, int], object], bounds: list[int], stage: Stage | None
    ) -> None:
        self.work, self.stage = work, stage
        self.pieces = deque(pairwise(bounds))
        self.running = 0
        self.errors: dict[int, BaseException] = {}


class Pool(Runtime):
    def __init__(self, threads: int, clock: Profiler, delivery: DeviceTransfer) -> None:
        self._size, self._clock, self._delivery = threads, clock, delivery
        self._changed = threading.Condition()
        self._tasks: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._jobs: list[_Job] = []
        self._closed = False
        self._failure: Exception | None = None
        self._pid = os.getpid()
        self._threads: list[threading.Thread] = []
        _pools.add(self)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            self._tasks.append((task, future))
            self._changed.notify_all()
        while len(self._threads) < self._size:
            thread = threading.Thread(target=self._serve, name="stoker", daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def close(self) -> None:
        if self._pid != os.getpid():
            return  # The threads, and whatever locks they held, stayed in the parent.
        with self._changed:
            self._closed = True
            while self._tasks:
                self._tasks.pop()[1].cancel()
            self._changed.notify_all()
        if threading.current_thread() not in self._threads:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            for thread in self._threads:
                thread.join(max(deadline - time.monotonic(), 0))

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return self._delivery.empty(shape, dtype)

    def timed(self, stage: Stage) -> AbstractContextManager[None]:
        return self._clock.timed(stage)

    def spread(self, count: int, work: Callable[[int, int], object], grain: int = 1) -> None:
        if self._closed:
            raise Stopped
        pieces = min(count // max(grain, 1), self._size * _PIECES_A_THREAD)
        if pieces <= 1:
            work(0, count)
            return
        job = _Job(
            work, [count * piece // pieces for piece in range(pieces + 1)], self._clock.stage
        )
        with self._changed:
            self._jobs.append(job)
            self._changed.notify_all()
            while job.pieces:
                self._run_piece(job)
            with self._clock.timed(None):
                self._changed.wait_for(lambda: not job.running)
        if job.errors:
            raise job.errors[min(job.errors)]

    def _run_piece(self, job: _Job) -> None:
        """Called with the lock held, which it gives up while the piece runs."""
        start, stop = job.pieces.popleft()
        if not job.pieces:
            self._jobs.remove(job)
        job.running += 1
        self._changed.release()
        try:
            if self._closed:
                raise Stopped
            with self._clock.timed(job.stage):
                job.work(start, stop)
        except BaseException as error:
            job.errors[start] = error
        finally:
            self._changed.acquire()
            job.running -= 1
            if not (job.running or job.pieces):
                self._changed.notify_all()

    def _serve(self) -> None:
        watch(lambda: self._closed)
        with ExitStack() as stack:
            try:
                stack.enter_context(self._delivery.scope())
            except Exception as error:  # The device has failed, and every task is to say so.
                self._failure = error
            while self._serve_one():
                pass

    def _serve_one(self) -> bool:
        """A frame of its own, so that an idle thread keeps no batch alive."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._jobs or self._tasks)
            if self._closed:
                return False
            # A thread that shares a batch may idle at its end, so whole tasks come first.
            if not self._tasks:
                self._run_piece(self._jobs[0])
                return True
            task, future = self._tasks.popleft()
        if future.set_running_or_notify_cancel():
            try:
                if self._failure:
                    raise self._failure
                future.set_result(task())
            except BaseException as error:
                future.set_exception(CancelledError() if isinstance(error, Stopped) else error)
        return True


@atexit.register
def _close_pools() -> None:
    """A daemon thread that comes back from native code during shutdown can abort the process."""
    for pool in list(_pools):
        pool.close()
