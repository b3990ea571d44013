"""Keeps tokenised text in memory until packs have used it, within one limit for the process."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from stoker.storage.blocks import memory_limit

T = TypeVar("T")

# Tokens may take this fraction of the limit for decoded blocks, in addition to those blocks.
_MEMORY_DIVISOR = 4


@dataclass(eq=False)
class Kept(Generic[T]):
    """Some tokens in the pool."""

    value: T | None  # None once it has been used up or evicted.
    unused: int  # How much of it has not gone into a pack yet, in any unit.
    nbytes: int


class TokenPool:
    """Drops tokens when they are used up, and the least recently used ones when it is full."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Resets the pool and its lock. No other thread may be using it."""
        self._lock, self._entries, self.nbytes = threading.Lock(), OrderedDict[Kept[Any], None](), 0

    def add(self, entries: Iterable[Kept[Any]]) -> None:
        limit = memory_limit() // _MEMORY_DIVISOR
        with self._lock:
            for entry in entries:
                self._entries[entry] = None
                self.nbytes += entry.nbytes
            while self.nbytes > limit and len(self._entries) > 1:
                self._remove(next(iter(self._entries)))

    def use(self, amounts: Iterable[tuple[Kept[Any], int]]) -> None:
        """Takes note of how much of some entries has gone into packs."""
        with self._lock:
            for entry, amount in amounts:
                entry.unused -= amount
                if entry in self._entries:
                    (self._entries.move_to_end if entry.unused > 0 else self._remove)(entry)

    def _remove(self, entry: Kept[Any]) -> None:
        del self._entries[entry]
        entry.value, self.nbytes = None, self.nbytes - entry.nbytes

    def fair_bytes(self) -> int:
        """Returns the size that each entry could have if they filled the pool equally."""
        return memory_limit() // _MEMORY_DIVISOR // (len(self._entries) + 1)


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
