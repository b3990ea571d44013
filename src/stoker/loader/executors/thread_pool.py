"""A thread pool that runs one task on each thread. Idle threads help with the oldest task."""

from __future__ import annotations

import atexit
import os
import sysconfig
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

from numpy.typing import DTypeLike, NDArray

from stoker import memory
from stoker.loader.profiler import Profiler
from stoker.loader.transfer import DeviceTransfer
from stoker.runtime import Runtime, Stage, Stopped, join_threads, set_stop_check

T = TypeVar("T")

# Having more pieces than threads balances the load.
_PIECES_PER_THREAD = 4
# Each piece has a fixed overhead in Python, so pieces that no other thread would take are joined.
# They stay shorter than this, so that a cancelled batch stops soon.
_MAX_PIECE_SECONDS = 0.2
# Free-threaded Python frees an object on the thread that made it, when that thread next runs. An
# idle thread therefore wakes at this interval, or each would keep the last batches that it built.
_IDLE_SECONDS = 0.05 if sysconfig.get_config_var("Py_GIL_DISABLED") else None

_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


class _ParallelJob:
    """One call of `spread`, whose pieces any thread of the pool may run."""

    def __init__(
        self, work: Callable[[int, int], object], count: int, pieces: int, stage: Stage | None
    ) -> None:
        self.work, self.count, self.pieces, self.stage = work, count, pieces, stage
        self.taken = self.running = 0
        self.caller = getattr(work, "__code__", None)
        self.finished: threading.Condition | None = None  # Set when the caller waits for helpers.
        self.errors: dict[int, BaseException] = {}  # The key is the start of the piece.


class ThreadPool(Runtime):
    """Runs submitted tasks, and is also the `Runtime` through which they split up their work."""

    def __init__(self, threads: int, profiler: Profiler, transfer: DeviceTransfer) -> None:
        self._size, self._profiler, self._transfer = threads, profiler, transfer
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._tasks: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._jobs: list[_ParallelJob] = []
        self._idle_threads = 0
        self._item_seconds: dict[object, float] = {}  # The slowest of late, by `job.caller`.
        self._closed = False
        self._device_error: Exception | None = None
        self._pid = os.getpid()
        self._threads: list[threading.Thread] = []
        _pools.add(self)
        memory.expect_threads(threads)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            if self._closed:  # Another thread or a signal handler has closed the loader.
                future.cancel()
                return future
            self._tasks.append((task, future))
            self._changed.notify()
        while len(self._threads) < self._size:
            thread = threading.Thread(target=self._run_thread, name="stoker", daemon=True)
            thread.start()
            self._threads.append(thread)
        return future

    def close(self) -> None:
        if self._pid != os.getpid():
            return  # This is a forked child. It has no threads, and the lock may be held for ever.
        with self._changed:
            self._closed = True
            while self._tasks:
                self._tasks.pop()[1].cancel()
            self._changed.notify_all()
        if threading.current_thread() not in self._threads:
            join_threads(self._threads)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        return self._transfer.empty(shape, dtype)

    def timed(self, stage: Stage) -> AbstractContextManager[None]:
        return self._profiler.timed(stage)

    def spread(self, count: int, work: Callable[[int, int], object], grain: int = 1) -> None:
        if self._closed:
            raise Stopped
        num_pieces = min(count // max(grain, 1), self._size * _PIECES_PER_THREAD)
        if num_pieces <= 1:
            work(0, count)
            return
        job = _ParallelJob(work, count, num_pieces, self._profiler.stage)
        with self._lock:
            self._jobs.append(job)
            if self._idle_threads:
                self._changed.notify(num_pieces - 1)
            while job.taken < num_pieces:
                self._run_pieces(job)
            if job.running:
                job.finished = threading.Condition(self._lock)
                with self._profiler.timed(None):
                    job.finished.wait_for(lambda: not job.running)
        if job.errors:
            raise job.errors[min(job.errors)]

    def _run_pieces(self, job: _ParallelJob) -> None:
        """Runs the job's next pieces. The caller holds the lock, which is released meanwhile."""
        # A thread that becomes free takes a waiting task, if there is one, and otherwise helps.
        sharing = 1 if self._tasks else self._idle_threads + job.running + 2
        item_seconds = self._item_seconds.get(job.caller, 0)
        fitting = item_seconds and int(_MAX_PIECE_SECONDS / item_seconds * job.pieces / job.count)
        joined = int(max(min((job.pieces - job.taken) // sharing, fitting), 1))
        start, stop = (job.count * n // job.pieces for n in (job.taken, job.taken + joined))
        job.taken += joined
        if job.taken == job.pieces:
            self._jobs.remove(job)
        job.running += 1
        self._lock.release()
        try:
            if self._closed:
                raise Stopped
            began = time.perf_counter()
            job.work(start, stop)
            seconds = (time.perf_counter() - began) / (stop - start)
            self._item_seconds[job.caller] = max(seconds, 0.8 * item_seconds)
        except BaseException as error:
            job.errors[start] = error
        finally:
            self._lock.acquire()
            job.running -= 1
            if job.finished and not job.running:
                job.finished.notify()

    def _run_thread(self) -> None:
        set_stop_check(lambda: self._closed)
        with ExitStack() as stack:
            try:
                stack.enter_context(self._transfer.thread_context())
            except Exception as error:  # The device has failed, so every task raises this error.
                self._device_error = error
            while self._run_next():
                pass

    def _run_next(self) -> bool:
        """Waits for a task or a piece and runs it. Returns False once the pool is closed.

        This is a separate method so that no local variable of an idle thread keeps a batch alive.
        """
        with self._changed:
            self._idle_threads += 1
            while not (self._closed or self._jobs or self._tasks):
                self._changed.wait(_IDLE_SECONDS)
            self._idle_threads -= 1
            if self._closed:
                return False
            # Prefer a new task to a piece, because a task that is shared waits for its last piece.
            if not self._tasks:
                with self._profiler.timed(self._jobs[0].stage):
                    self._run_pieces(self._jobs[0])
                return True
            task, future = self._tasks.popleft()
        if future.set_running_or_notify_cancel():
            try:
                if self._device_error:
                    raise self._device_error
                future.set_result(task())
            except BaseException as error:
                future.set_exception(CancelledError() if isinstance(error, Stopped) else error)
        return True


@atexit.register
def _close_pools() -> None:
    """Stops all threads, since one that leaves native code during exit can abort the process."""
    for pool in list(_pools):
        pool.close()
