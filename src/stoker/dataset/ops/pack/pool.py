"""Keeps tokenised text in memory until packs have used it, within one limit for the process."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stoker import _native
from stoker.storage.blocks import memory_limit

T = TypeVar("T")

# Tokens may take this fraction of the limit for decoded blocks, in addition to those blocks.
_MEMORY_DIVISOR = 4
# A full pool frees this fraction of its limit at once, because evicting looks at all that it holds.
_SPARE_DIVISOR = 16


@dataclass(eq=False)
class Kept(Generic[T]):
    """Some tokens in the pool."""

    value: T | None  # None once it has been used up or evicted.
    unused: int  # How much of it has not gone into a pack yet, in any unit.
    nbytes: int

    def size(self) -> tuple[int, int]:
        """Returns the bytes and the number of its chunks, as `_native.Streams.size` does."""
        return (0, 0) if self.value is None else (self.nbytes, 1)

    def shrink(self, nbytes: int, count: int) -> None:
        """Drops the tokens, unless `count` chunks are to stay. They cannot be dropped in part."""
        if not count:
            self.value = None


class TokenPool:
    """Drops tokens when they are used up, and the least recently used ones when it is full."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Resets the pool and its lock. No other thread may be using it."""
        # Each entry's `size` when it was last seen.
        self._sizes = OrderedDict[Kept[Any] | _native.Streams, tuple[int, int]]()
        self._lock, self.nbytes, self._count = threading.Lock(), 0, 0

    def add(self, entries: Iterable[Kept[Any] | _native.Streams]) -> None:
        """Adds entries, or takes note of their new sizes. They become the most recently used."""
        limit = memory_limit() // _MEMORY_DIVISOR
        with self._lock:
            for entry in entries:
                self._measure(entry, is_used=True)
            if self.nbytes <= limit:
                return
            limit -= limit // _SPARE_DIVISOR
            for entry in list(self._sizes):
                # The newest tokens stay, so that a long document is not tokenised for each pack.
                is_newest = len(self._sizes) == 1
                entry.shrink(max(self._sizes[entry][0] - (self.nbytes - limit), 0), int(is_newest))
                self._measure(entry)
                if self.nbytes <= limit:
                    break

    def use(self, amounts: Iterable[tuple[Kept[Any], int]]) -> None:
        """Takes note of how much of some entries has gone into packs."""
        with self._lock:
            for entry, amount in amounts:
                entry.unused -= amount
                if entry in self._sizes:
                    if entry.unused <= 0:
                        entry.shrink(0, 0)
                    self._measure(entry, is_used=True)

    def _measure(self, entry: Kept[Any] | _native.Streams, is_used: bool = False) -> None:
        old_bytes, old_count = self._sizes.get(entry, (0, 0))
        nbytes, count = self._sizes[entry] = entry.size()
        self.nbytes, self._count = self.nbytes + nbytes - old_bytes, self._count + count - old_count
        if not count:
            del self._sizes[entry]
        elif is_used:
            self._sizes.move_to_end(entry)

    def fair_bytes(self) -> int:
        """Returns the size that each chunk of tokens could have if they filled the pool equally."""
        return memory_limit() // _MEMORY_DIVISOR // (self._count + 1)


POOL = TokenPool()
os.register_at_fork(after_in_child=POOL.clear)


class PerProcess(Generic[T]):
    """A value that each process makes for itself on first use. Pickling and forking drop it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, (self._make,)

    def get(self) -> T:
        if (pid := os.getpid()) not in self._values:
            self._values.setdefault(pid, self._make())  # If threads race, they agree on one value.
        return self._values[pid]
