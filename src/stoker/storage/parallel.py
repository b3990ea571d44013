"""Processes many files at once, and returns the results in order."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from stoker.runtime import WAKE_SECONDS, check_stopped, stopping_pool
from stoker.storage.cache import progress
from stoker.storage.expanded import scan_threads
from stoker.storage.files import Files
from stoker.storage.local import convert_read_errors

T = TypeVar("T")


def result_of(future: Future[T]) -> T:
    """Waits for a result. Ctrl-C ends the wait, and so does cancelling this thread's work."""
    while not future.done():
        check_stopped()
        wait([future], WAKE_SECONDS)
    return future.result()


def map_in_order(files: Files, work: Callable[[int], T]) -> Iterator[T]:
    """Yields `work(number)` for each file, computed on threads.

    Only a few results are held at a time. If several files fail, the first one's error is raised.
    """
    if len(files) == 1:
        yield work(0)
        return
    threads = scan_threads(files.originals.remote)
    pending: deque[Future[T]] = deque()
    with stopping_pool(threads, "stoker-files") as pool:
        for number in range(len(files)):
            for ahead in range(number + len(pending), min(number + 2 * threads, len(files))):
                pending.append(pool.submit(work, ahead))
            yield result_of(pending.popleft())


def scan_files(files: Files, scan: Callable[[int], T]) -> Iterator[T]:
    """Like `map_in_order`, with a progress bar. Unlike `scans.scan_shards`, it stores nothing."""

    def scan_one(number: int) -> T:
        with convert_read_errors(files, number):
            return scan(number)

    stored_sizes = files.originals.sizes
    with progress("Indexing", int(stored_sizes.sum())) as bar:
        for number, result in enumerate(map_in_order(files, scan_one)):
            yield result
            bar.update(int(stored_sizes[number]))
