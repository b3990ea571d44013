"""Work done in the background and handed over in order."""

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
from stoker.runtime import WAKE_SECONDS, check_stopped, wait_interruptibly, watch

T = TypeVar("T")

_EXIT_SECONDS = 5


class Ahead(Generic[T]):
    """One thread draws tasks from a generator, at most `depth` ahead, and a pool runs them.

    The end is None. The end, or a failure, is given again on every later call. The threads end
    when `owner` is freed.
    """

    def __init__(
        self, owner: object, tasks: Generator[Callable[[], T]], depth: int, threads: int
    ) -> None:
        self._results: SimpleQueue[Future[T | None]] = SimpleQueue()
        # A token for each result that was taken. Unlike a lock, a finaliser may touch this.
        self._taken: SimpleQueue[None] = SimpleQueue()
        self._next: Future[T | None] | None = None
        self._stopped, self._pid = False, os.getpid()
        self._feeder = threading.Thread(
            target=self._feed, args=(tasks, depth, threads), name="stoker-mlio", daemon=True
        )
        # Weakly, because a kept failure refers to the owner through its traceback.
        stop = weakref.WeakMethod(self.stop)
        self._finalizer = weakref.finalize(owner, lambda: (stop() or bool)())
        _running.add(self)
        self._feeder.start()

    def take(self) -> T | None:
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
            self._feeder.join(timeout)

    def _watch(self) -> None:
        watch(lambda: self._stopped)

    def _feed(self, tasks: Generator[Callable[[], T]], depth: int, threads: int) -> None:
        def run(task: Callable[[], T]) -> T | None:
            check_stopped()
            return task()

        self._watch()
        end: Future[T | None] = Future()
        with ThreadPoolExecutor(threads, "stoker-mlio", self._watch) as pool:
            try:
                with closing(tasks):
                    for made, task in enumerate(tasks, 1):
                        self._results.put(pool.submit(run, task))
                        if made >= depth:
                            self._taken.get()
                        check_stopped()
                end.set_result(None)
            except BaseException as error:
                end.set_exception(error)
            self._results.put(end)


_running: weakref.WeakSet[Ahead[Any]] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """No thread may be inside native code when the interpreter ends."""
    for ahead in list(_running):
        ahead.close(_EXIT_SECONDS)
