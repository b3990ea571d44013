"""Reads parts of files that a source left unread, and remembers what is costly to learn of them."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias, TypeVar, overload

from stoker.columns import UnreadFile

# A file up to this size is read whole, which costs less than finding the part that is needed.
_SMALL_FILE_BYTES = 256 << 10
# Each read takes at least a block. Blocks double while a file is read from front to back.
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 32 << 10, 4 << 20
_CACHE_BYTES = 256 << 20
_MIN_ENTRY_BYTES = 2048


class LazyBytes:
    """Stands in for a `memoryview` of a file, and reads the slices that are asked for.

    It serves one thread at a time. Slices have no step.
    """

    def __init__(self, file: UnreadFile) -> None:
        self.file = file
        # An error that a library's callback could not raise. `reporting` raises it later.
        self.failure: BaseException | None = None
        self.bytes_read = 0
        self.release()

    def release(self) -> None:
        """Frees the bytes that were read last."""
        self._start, self._buffer, self._block = 0, memoryview(b""), _MIN_BLOCK_BYTES

    def read_through(self) -> None:
        """Reads the whole file without keeping it, which downloads a remote one into the cache."""
        for start in range(0, len(self), _MAX_BLOCK_BYTES):
            self[start : start + _MAX_BLOCK_BYTES]

    def __len__(self) -> int:
        return self.file.size

    @overload
    def __getitem__(self, key: int) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> memoryview: ...
    def __getitem__(self, key: int | slice) -> int | memoryview:
        if not isinstance(key, slice):
            return self[key : key + 1][0]
        start, stop, _ = key.indices(self.file.size)
        if stop <= start:
            return memoryview(b"")
        if start < self._start or stop > self._start + len(self._buffer):
            is_sequential = 0 < start - self._start <= len(self._buffer) + _MIN_BLOCK_BYTES
            doubled = min(2 * self._block, _MAX_BLOCK_BYTES)
            self._block = doubled if is_sequential else _MIN_BLOCK_BYTES
            end = min(max(stop, start + self._block), self.file.size)
            self._start, self._buffer = start, self.file.read(start, end).data
            self.bytes_read += end - start
        return self._buffer[start - self._start : stop - self._start]


Data: TypeAlias = memoryview | LazyBytes


def data_of(file: memoryview | UnreadFile) -> Data:
    """Returns an object whose slices are the file's bytes."""
    if not isinstance(file, UnreadFile):
        return file
    return LazyBytes(file) if file.size > _SMALL_FILE_BYTES else file.read(0, file.size).data


@contextmanager
def reporting(data: Data) -> Iterator[None]:
    """Raises any failure to read `data`, which a library would take for the end of the file."""
    try:
        yield
    finally:
        if isinstance(data, LazyBytes) and data.failure is not None:
            raise data.failure from None


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Entry = TypeVar("Entry", bound=Sized)


class _Cache:
    """Keeps the values that were used last. Threads that want the same value build it once."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._values: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._builders: dict[Hashable, threading.Lock] = {}
        self._lock, self._bytes = threading.Lock(), 0

    def get(self, key: Hashable, build: Callable[[], Entry | None]) -> Entry | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key][0]
            builder = self._builders.setdefault(key, threading.Lock())
        try:
            with builder:
                if (entry := self._values.get(key)) is not None:
                    return entry[0]
                value = build()
                self._put(key, value)
                return value
        finally:
            with self._lock:
                self._builders.pop(key, None)

    def _put(self, key: Hashable, value: Sized | None) -> None:
        size = _MIN_ENTRY_BYTES + (0 if value is None else value.nbytes)
        with self._lock:
            self._bytes += size - self._values.pop(key, (None, 0))[1]
            self._values[key] = value, size
            while self._bytes > _CACHE_BYTES and len(self._values) > 1:
                self._bytes -= self._values.popitem(last=False)[1][1]


_cache = _Cache()
os.register_at_fork(after_in_child=_cache.clear)


def remembered(data: Data, kind: Hashable, build: Callable[[], Entry | None]) -> Entry | None:
    """Returns `build()`, or the result of an earlier call for the same version of the file."""
    if not isinstance(data, LazyBytes):
        return build()

    def checked_build() -> Entry | None:
        with reporting(data):
            return build()

    return _cache.get((kind, data.file.version), checked_build)
