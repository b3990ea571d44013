"""Processes many files at once, and returns the results in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from typing import TypeVar

import numpy as np

from stoker.runtime import WAKE_SECONDS, check_stopped, stopping_pool
from stoker.storage.cache import cache_limit, progress
from stoker.storage.expanded import ExpandedFiles, scan_threads
from stoker.storage.files import Extents, Files
from stoker.storage.local import convert_read_errors
from stoker.storage.remote.store import Prefetch

T = TypeVar("T")

# `iterate_with_prefetch` fetches this much of each file, up to `_WINDOW_BYTES` in total.
_HEAD_BYTES = 32 << 20
_WINDOW_BYTES = 256 << 20
_MAX_FILES_AHEAD = 256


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
    """Like `map_in_order`, with a progress bar. This is for building an index."""

    def scan_one(number: int) -> T:
        with convert_read_errors(files, number):
            return scan(number)

    stored_sizes = files.originals.sizes
    with progress("Indexing", int(stored_sizes.sum())) as bar:
        for number, result in enumerate(map_in_order(files, scan_one)):
            yield result
            bar.update(int(stored_sizes[number]))


def iterate_with_prefetch(files: Files) -> Generator[int]:
    """Yields the files' numbers for a sequential scan, and downloads or expands the next ones.

    Only the start of each file is prefetched, because an open file prefetches its own remainder.
    """
    if isinstance(files, ExpandedFiles):
        yield from files.expand_in_turn()
        return
    if not files.remote:
        yield from range(len(files))
        return
    head_sizes = np.minimum(files.sizes, _HEAD_BYTES)
    ends, window, start = (np.cumsum(head_sizes), min(_WINDOW_BYTES, cache_limit() // 4), 0)
    with closing(Prefetch()) as prefetch:
        for number in range(len(files)):
            stop = int(np.searchsorted(ends, ends[number] + window, "right"))
            numbers = np.arange(start, start := min(stop, number + _MAX_FILES_AHEAD))
            prefetch.request(files, Extents(numbers, np.zeros_like(numbers), head_sizes[numbers]))
            yield number
