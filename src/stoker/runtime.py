"""How work is carried out. Nothing here may change what comes out."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, TypeAlias, TypeVar

from numpy.typing import DTypeLike, NDArray

from stoker import memory

Stage: TypeAlias = Literal["read", "decode", "function", "transfer"]
T = TypeVar("T")

# The system may hand Ctrl-C to any thread. Python then raises it once the main thread runs, so a
# wait that may be on that thread has to wake this often.
WAKE_SECONDS = 0.2


class Runtime:
    """Runs everything on the calling thread. A loader passes its own, backed by its threads."""

    def spread(self, count: int, work: Callable[[int, int], object], grain: int = 1) -> None:
        """Calls `work(start, stop)` on pieces that cover `range(count)`, perhaps in parallel.

        A piece holds at least `grain` items, if there are that many. Choose it so that a piece
        takes a millisecond or more.
        """
        work(0, count)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Memory for a large array that goes into a batch as it is."""
        return memory.empty(shape, dtype)

    def timed(self, stage: Stage) -> AbstractContextManager[None]:
        """Counts the time inside the block towards a stage of the loader's statistics."""
        return nullcontext()


INLINE = Runtime()


class Stopped(BaseException):
    """Unwinds work that is no longer wanted. Nothing may catch it as a bad sample."""


_thread = threading.local()


def watch(stopped: Callable[[], bool]) -> None:
    """Tells long waits on this thread how to learn that their result is no longer wanted."""
    _thread.stopped = stopped


def check_stopped() -> None:
    if getattr(_thread, "stopped", bool)():
        raise Stopped


@contextmanager
def stopping_pool(threads: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """When the block ends, waiting work is dropped and running work stops at `check_stopped`."""
    stopped = threading.Event()
    pool = ThreadPoolExecutor(threads, name, watch, (stopped.is_set,))
    try:
        yield pool
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)


def wait_interruptibly(future: Future[T]) -> Future[T]:
    """The future, once it is done. Ctrl-C always ends the wait."""
    while not future.done():
        wait([future], WAKE_SECONDS)
    return future
