"""Threads, memory and timing for the code that reads and decodes. None of it affects results."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, TypeAlias, TypeVar

from numpy.typing import DTypeLike, NDArray

from stoker import memory

Stage: TypeAlias = Literal["read", "decode", "function", "transfer"]
T = TypeVar("T")

# The system may deliver Ctrl-C to any thread, and Python raises it only when the main thread next
# runs. A wait that may happen on the main thread must therefore wake up at this interval.
WAKE_SECONDS = 0.2
# How long a closing loader waits for a thread or process that is still busy.
SHUTDOWN_TIMEOUT_SECONDS = 0.5


class Runtime:
    """Gives sources and features access to a loader's threads, memory and statistics.

    This base class runs everything on the calling thread. A loader passes a subclass, as
    `Reading.runtime` and `Context.runtime`.
    """

    def spread(self, count: int, work: Callable[[int, int], object], grain: int = 1) -> None:
        """Calls `work(start, stop)` on pieces that cover `range(count)`, perhaps in parallel.

        Args:
            count: The number of items.
            work: The function to call for each piece. It may run on several threads at once.
            grain: The minimum number of items in a piece, if there are that many. Choose it so
                that a piece takes a millisecond or more.
        """
        work(0, count)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Allocates a large array that goes into a batch without a copy. It may be pinned."""
        return memory.empty(shape, dtype)

    def timed(self, stage: Stage) -> AbstractContextManager[None]:
        """Counts the time inside the block towards a stage of the loader's statistics."""
        return nullcontext()


INLINE = Runtime()


class Stopped(BaseException):
    """Aborts cancelled work. It is not an `Exception`, so it is never taken for a bad sample."""


_thread_state = threading.local()


def set_stop_check(stopped: Callable[[], bool]) -> None:
    """Sets the function that `check_stopped` calls on this thread."""
    _thread_state.stopped = stopped


def check_stopped() -> None:
    """Raises `Stopped` if this thread's work was cancelled. Long waits call this regularly."""
    if getattr(_thread_state, "stopped", bool)():  # Without a stop check, `bool()` gives False.
        raise Stopped


@contextmanager
def stopping_pool(threads: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """A thread pool that, on exit, cancels queued work and stops the rest at `check_stopped`."""
    stopped = threading.Event()
    pool = ThreadPoolExecutor(threads, name, set_stop_check, (stopped.is_set,))
    try:
        yield pool
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def join_threads(threads: Iterable[threading.Thread]) -> None:
    """Joins the threads, except the current one, waiting `SHUTDOWN_TIMEOUT_SECONDS` at most."""
    deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))


def wait_interruptibly(future: Future[T]) -> Future[T]:
    """Waits until the future is done, and returns it. Ctrl-C always ends the wait."""
    while not future.done():
        wait([future], WAKE_SECONDS)
    return future
