"""Decoded blocks, such as Parquet row groups, kept in memory while their rows are in use."""

from __future__ import annotations

import heapq
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from stoker import _native
from stoker.runtime import WAKE_SECONDS, check_stopped, wait_interruptibly
from stoker.storage.cache import parse_size

# Which values may be evicted to make room for a new one.
Evict: TypeAlias = Literal["any", "idle", "none"]

_DEFAULT_LIMIT = 1 << 30
# A value is idle once this many keys have been looked up since its last use. A shuffle returns to
# each of its open blocks much sooner.
_IDLE_LOOKUPS = 4096
# Blocks that are in use leave this part of the limit free, so that small values do not evict them.
_SPARE_DIVISOR = 32


def memory_limit() -> int:
    """Returns the bytes that decoded blocks may take in one process. It never affects the order."""
    text = os.environ.get("STOKER_MEMORY_SIZE")
    return parse_size(text, "STOKER_MEMORY_SIZE") if text else _DEFAULT_LIMIT


@dataclass(slots=True)
class _Entry:
    value: Any
    nbytes: int
    number: int  # It tells the entry from an earlier one with the same key.
    use: tuple[int, bool]  # The count of lookups at the last `get`, and whether it was sequential.

    @property
    def last_use(self) -> tuple[int, bool]:
        """Like `use`, but includes the reads of a block that native code has made."""
        is_block = isinstance(self.value, _native.Block)
        return max(self.use, self.value.last_use) if is_block else self.use


class BlockCache:
    """A thread-safe LRU cache of at most `memory_limit()`, except that it keeps its newest value.

    A value that was last used by a `sequential` pass counts as idle at once.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Resets the cache and its lock. No other thread may be using it."""
        self._lock = threading.Lock()
        self._decoded = threading.Condition(self._lock)
        self._entries: dict[Hashable, _Entry] = {}
        # A heap of each entry's last known use, its number and its key.
        self._by_use: list[tuple[int, int, Hashable]] = []
        self._loading: dict[Hashable, Future[Any]] = {}
        self.nbytes = self._reserved_bytes = self._decoding_bytes = 0

    def evict_all(self) -> None:
        """Drops every value. Unlike `clear`, this may be called while other threads work."""
        with self._lock:
            self._entries.clear()
            self.nbytes = 0

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self.nbytes -= entry.nbytes

    def drop_passed(self, since: int, keep_bytes: int) -> int:
        """Drops values that a sequential pass used last, and not since an earlier call.

        A pass that will not be repeated calls this after each read, with the result of the last
        call, or 0. Nothing is dropped while the cache holds at most `keep_bytes`.
        """
        with self._lock:
            for key, entry in [*self._entries.items()] if self.nbytes > keep_bytes else ():
                used, sequential = entry.last_use
                if sequential and used < since:
                    self.nbytes -= self._entries.pop(key).nbytes
            return _native.count_lookup()

    def lacks(self, key: Hashable) -> bool:
        """Whether the key is neither cached nor being loaded."""
        with self._lock:
            return key not in self._entries and key not in self._loading

    def get(
        self,
        key: Hashable,
        load: Callable[[], tuple[Any, int]],
        wait: bool = True,
        sequential: bool = True,
    ) -> Any:
        """Returns the key's value, and loads it if it is not cached.

        Only one thread calls `load`, which returns the value and its size in bytes. Other threads
        wait for that value, or get None if `wait` is false.
        """
        this_load: Future[Any] = Future()
        while True:
            with self._lock:
                if entry := self._entries.get(key):
                    entry.use = _native.count_lookup(), sequential
                    return entry.value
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
            with self._lock:
                self._make_room(nbytes, "any")
                self._add(key, value, nbytes, sequential)
            return value
        finally:
            with self._lock:
                self._loading.pop(key, None)
            this_load.set_result(value)

    def _add(self, key: Hashable, value: Any, nbytes: int, sequential: bool) -> None:
        if len(self._by_use) > 2 * len(self._entries):  # Most have been discarded.
            self._by_use = sorted((e.use[0], e.number, k) for k, e in self._entries.items())
        now = _native.count_lookup()
        self._entries[key] = _Entry(value, nbytes, now, (now, sequential))
        heapq.heappush(self._by_use, (now, now, key))
        self.nbytes += nbytes

    def _make_room(self, nbytes: int, evict: Evict) -> bool:
        """Evicts the oldest values until there is room, and returns whether there is."""
        entries, room = self._entries, memory_limit() - self._reserved_bytes - nbytes
        if evict != "any":
            room -= memory_limit() // _SPARE_DIVISOR
        while entries and self.nbytes > room and evict != "none":
            known_use, number, key = self._by_use[0]
            if (entry := entries.get(key)) is None or entry.number != number:
                heapq.heappop(self._by_use)
                continue
            used, sequential = entry.last_use
            if known_use < used:
                heapq.heapreplace(self._by_use, (used, number, key))
            elif (
                evict == "idle" and not sequential and _native.count_lookup() < used + _IDLE_LOOKUPS
            ):
                break
            else:
                self.nbytes -= entries.pop(key).nbytes
        return self.nbytes <= room

    @contextmanager
    def reserving(self, evict: Evict) -> Iterator[Callable[[int], bool]]:
        """Holds room for a value while it is loaded.

        The function that is yielded raises the room to a number of bytes, and returns whether that
        was possible. One value gets at most half of the limit.
        """
        held = 0

        def reserve(nbytes: int) -> bool:
            nonlocal held
            if nbytes > held:
                with self._lock:
                    limit = memory_limit()
                    # Decoders' memory counts too, but data of half the limit always fits.
                    needed = nbytes - held + min(self._decoding_bytes, limit * 3 // 8)
                    if nbytes > limit // 2 or not self._make_room(needed, evict):
                        return False
                    self._reserved_bytes += nbytes - held
                    held = nbytes
            return True

        try:
            yield reserve
        finally:
            with self._lock:
                self._reserved_bytes -= held

    @contextmanager
    def decoding(self, nbytes: int) -> Iterator[None]:
        """Waits until a decoder may use this much working memory.

        Together, decoders use at most half of the limit, and two can always run.
        """
        total = memory_limit() // 2
        nbytes = min(nbytes, total // 2)
        with self._lock:
            while self._decoding_bytes + nbytes > total:
                self._decoded.wait(WAKE_SECONDS)
                check_stopped()
            self._decoding_bytes += nbytes
        try:
            yield
        finally:
            with self._lock:
                self._decoding_bytes -= nbytes
                self._decoded.notify_all()


BLOCK_CACHE = BlockCache()
# A forked child has none of the threads that held the lock or were loading.
os.register_at_fork(after_in_child=BLOCK_CACHE.clear)
