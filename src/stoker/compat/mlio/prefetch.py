"""Runs tasks in background threads, and returns their results in order."""

from __future__ import annotations

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from stoker.compat.mlio.errors import DataReaderError
from stoker.runtime import WAKE_SECONDS, check_stopped, set_stop_check, wait_interruptibly

T = TypeVar("T")

_EXIT_TIMEOUT_SECONDS = 5


class OrderedPrefetcher(Generic[T]):
    """Runs the tasks from a generator on a thread pool, up to `depth` ahead of the consumer.

    The generator has a thread of its own, because it reads the stores. All the threads stop when
    `owner` is freed.
    """

    def __init__(
        self, owner: object, tasks: Generator[Callable[[], T]], depth: int, threads: int
    ) -> None:
        self._results: SimpleQueue[Future[T | None]] = SimpleQueue()
        # The producer waits on this queue, which gets a token for each result that is taken.
        # Unlike a semaphore, a queue is safe to use in a finaliser.
        self._taken: SimpleQueue[None] = SimpleQueue()
        self._next: Future[T | None] | None = None
        self._stopped, self._pid = False, os.getpid()
        self._producer = threading.Thread(
            target=self._produce, args=(tasks, depth, threads), name="stoker-mlio", daemon=True
        )
        # The reference is weak, because a stored exception refers to the owner through its
        # traceback.
        stop = weakref.WeakMethod(self.stop)
        # If this prefetcher has been freed too, `bool` stands in as a call that does nothing.
        self._finalizer = weakref.finalize(owner, lambda: (stop() or bool)())
        _running.add(self)
        self._producer.start()

    def take(self) -> T | None:
        """Returns the next result, or None at the end. Later calls repeat that or any error."""
        if os.getpid() != self._pid:
            raise DataReaderError("This reader was started before a fork. Call reset() first.")
        while self._next is None:
            with suppress(Empty):
                self._next = self._results.get(timeout=WAKE_SECONDS)
        if wait_interruptibly(self._next).exception():
            self.stop()
        if (result := self._next.result()) is not None:
            self._next = None
            self._taken.put(None)
        return result

    def stop(self) -> None:
        self._stopped = True
        self._taken.put(None)

    def close(self, timeout: float | None = None) -> None:
        self._finalizer.detach()
        self.stop()
        if os.getpid() == self._pid:
            self._producer.join(timeout)

    def _watch_for_stop(self) -> None:
        set_stop_check(lambda: self._stopped)

    def _produce(self, tasks: Generator[Callable[[], T]], depth: int, threads: int) -> None:
        def run(task: Callable[[], T]) -> T | None:
            check_stopped()
            return task()

        self._watch_for_stop()
        end_marker: Future[T | None] = Future()
        with ThreadPoolExecutor(threads, "stoker-mlio", self._watch_for_stop) as pool:
            try:
                with closing(tasks):
                    for submitted, task in enumerate(tasks, 1):
                        self._results.put(pool.submit(run, task))
                        if submitted >= depth:
                            self._taken.get()
                        check_stopped()
                end_marker.set_result(None)
            except BaseException as error:
                end_marker.set_exception(error)
            self._results.put(end_marker)


_running: weakref.WeakSet[OrderedPrefetcher[Any]] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Stops all threads at exit, since none may be in native code when the interpreter ends."""
    for prefetcher in list(_running):
        prefetcher.close(_EXIT_TIMEOUT_SECONDS)
