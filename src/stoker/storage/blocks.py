"""Decoded blocks, such as Parquet row groups, kept in memory while their rows are in use."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from operator import itemgetter
from typing import Any

from cachetools import LRUCache

from stoker.runtime import wait_interruptibly

# The most memory that decoded blocks take in one process. It does not affect the sample order.
CACHE_BYTES = 1 << 30


class BlockCache:
    """A thread-safe LRU cache of at most `CACHE_BYTES`, except that it keeps its newest value."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Resets the cache and its lock. No other thread may be using it."""
        self._lock = threading.Lock()
        # Entries are (value, bytes). `_add` applies the limit, because `LRUCache` would refuse a
        # value that is larger than it.
        self._entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(math.inf, itemgetter(1))
        self._loading: dict[Hashable, Future[Any]] = {}

    @property
    def nbytes(self) -> int:
        return int(self._entries.currsize)

    def evict_all(self) -> None:
        """Drops every value. Unlike `clear`, this may be called while other threads work."""
        with self._lock:
            self._entries.clear()

    def find(self, keys: Iterable[Hashable]) -> list[Any]:
        """Returns the value of each key, or None for a key that is not cached."""
        entries, values = self._entries, []
        with self._lock:
            for key in keys:
                try:
                    values.append(entries[key][0])
                except KeyError:
                    values.append(None)
        return values

    def lacks(self, key: Hashable) -> bool:
        """Whether the key is neither cached nor being loaded."""
        with self._lock:
            return key not in self._entries and key not in self._loading

    def get(self, key: Hashable, load: Callable[[], tuple[Any, int]], wait: bool = True) -> Any:
        """Returns the key's value, and loads it if it is not cached.

        Only one thread calls `load`, which returns the value and its size in bytes. Other threads
        wait for that value, or get None if `wait` is false.
        """
        this_load: Future[Any] = Future()
        while True:
            with self._lock:
                if key in self._entries:
                    return self._entries[key][0]
                active_load = self._loading.setdefault(key, this_load)
            if active_load is this_load:
                break
            if not wait:
                return None
            # The other thread may fail for a reason of its own, such as Ctrl-C. This thread then
            # tries the load itself.
            if (value := wait_interruptibly(active_load).result()) is not None:
                return value
        value = None
        try:
            value, nbytes = load()
            self._add(key, value, nbytes)
            return value
        finally:
            with self._lock:
                self._loading.pop(key, None)
            this_load.set_result(value)

    def _add(self, key: Hashable, value: Any, nbytes: int) -> None:
        with self._lock:
            while self._entries and self._entries.currsize + nbytes > CACHE_BYTES:
                self._entries.popitem()
            self._entries[key] = value, nbytes


BLOCK_CACHE = BlockCache()
# A forked child has none of the threads that held the lock or were loading.
os.register_at_fork(after_in_child=BLOCK_CACHE.clear)
