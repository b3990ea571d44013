"""A small cache for values that belong to one process."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar
from weakref import WeakSet

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """The most recently made values. If several threads need a missing one, only one makes it.

    The values are not pickled, and a forked child starts without them, so they may hold locks.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._clear()
        _caches.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._capacity,)

    def _clear(self) -> None:
        self._values: dict[Key, Value] = {}
        self._locks: dict[Key, threading.Lock] = {}

    def get(self, key: Key, make: Callable[[Key], Value]) -> Value:
        """Returns the key's value, and calls `make(key)` if there is none."""
        try:
            return self._values[key]
        except KeyError:
            pass
        with self._locks.setdefault(key, threading.Lock()):
            try:
                with suppress(KeyError):
                    return self._values[key]
                value = self._values[key] = make(key)
            finally:
                self._locks.pop(key, None)
        for oldest in list(self._values)[: -self._capacity or None]:
            self._values.pop(oldest, None)
        return value


_caches: WeakSet[Recent[Any, Any]] = WeakSet()


def _clear_all() -> None:
    for cache in [*_caches]:
        cache._clear()


os.register_at_fork(after_in_child=_clear_all)
