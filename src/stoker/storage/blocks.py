"""Decoded blocks, such as Parquet row groups, kept in memory while their rows are in use."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from typing import Any

from stoker.runtime import wait_interruptibly

# The most memory that decoded blocks take in one process. It does not affect the sample order.
CACHE_BYTES = 1 << 30


class BlockCache:
    """Keeps the most recently used values within `CACHE_BYTES`, and always the newest."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._loading: dict[Hashable, Future[Any]] = {}
        self.nbytes = 0

    def forget(self) -> None:
        """Drops what is kept. Unlike `clear`, this may be called while other threads work."""
        with self._lock:
            self._kept.clear()
            self.nbytes = 0

    def find(self, keys: Iterable[Hashable]) -> list[Any]:
        """The value of each key, or None where it is not here."""
        kept, found = self._kept, []
        with self._lock:
            for key in keys:
                if entry := kept.get(key):
                    kept.move_to_end(key)
                found.append(entry and entry[0])
        return found

    def lacks(self, key: Hashable) -> bool:
        """Whether the key's value is neither here nor on its way."""
        with self._lock:
            return key not in self._kept and key not in self._loading

    def get(self, key: Hashable, load: Callable[[], tuple[Any, int]], wait: bool = True) -> Any:
        """The key's value. One thread calls `load` for the value and its bytes.

        Others wait for it, or get None if they would rather not.
        """
        mine: Future[Any] = Future()
        while True:
            with self._lock:
                if key in self._kept:
                    self._kept.move_to_end(key)
                    return self._kept[key][0]
                loading = self._loading.setdefault(key, mine)
            if loading is mine:
                break
            if not wait:
                return None
            # A failure, such as Ctrl-C, may be that thread's alone, so this one then tries itself.
            if (value := wait_interruptibly(loading).result()) is not None:
                return value
        value = None
        try:
            value, size = load()
            self._keep(key, value, size)
            return value
        finally:
            with self._lock:
                self._loading.pop(key, None)
            mine.set_result(value)

    def _keep(self, key: Hashable, value: Any, size: int) -> None:
        with self._lock:
            while self._kept and self.nbytes + size > CACHE_BYTES:
                self.nbytes -= self._kept.popitem(last=False)[1][1]
            self._kept[key] = value, size
            self.nbytes += size


BLOCK_CACHE = BlockCache()
# A child has none of the threads that held the lock or were loading.
os.register_at_fork(after_in_child=BLOCK_CACHE.clear)
