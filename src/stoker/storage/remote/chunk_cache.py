"""Writes chunks into the cache that a machine's processes share.

A chunk is written under a temporary name, which its writer keeps locked, and is then renamed. Its
access time records its last use. `ledger.py` keeps the cache within its limit.
"""

import asyncio
import contextlib
import errno
import os
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from stoker import _native
from stoker.storage.ledger import (
    PAGE_BYTES,
    PARTIAL,
    Ledger,
    disk_usage,
    locked_ledger,
    mark_used,
    try_lock,
)
from stoker.storage.remote.protocol import OLD_CHUNK_FOLDERS, CacheConfig

# A chunk's data is followed by a checksum of this size for each page.
_CHECKSUM_BYTES = 8
# Data is copied for the checksum function, in pieces small enough to stay in the CPU's cache.
_COPY_BYTES = 32 << 10
# After a failed write, the cache is bypassed for this long.
_BYPASS_SECONDS = 30


class CacheUnavailableError(Exception):
    """The cache cannot store a chunk at the moment, so readers bypass it."""


@dataclass
class ChunkWriter:
    """The exclusive right to write one chunk, until `finish`, `abort` or the process's exit."""

    path: str
    descriptor: int | None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        assert self.descriptor is not None
        self._checksums = _native.ChunkChecksums(os.path.basename(self.path))
        self._status = os.fstat(self.descriptor)

    def write(self, data: memoryview) -> None:
        for start in range(0, len(data), _COPY_BYTES):
            self._checksums.update(bytes(data[start : start + _COPY_BYTES]))
        self._append(data)

    def _append(self, data: memoryview) -> None:
        assert self.descriptor is not None
        while data:
            data = data[os.write(self.descriptor, data) :]

    def finish(self) -> None:
        """Appends the checksums and publishes the chunk."""
        assert self.descriptor is not None
        self._append(memoryview(self._checksums.finish()))
        mark_used(self.descriptor)
        with contextlib.suppress(FileNotFoundError):
            if self._owns_temporary_name():
                os.replace(self.path + PARTIAL, self.path)
        self._close(self.descriptor)

    def _owns_temporary_name(self) -> bool:
        """Whether the name is still this writer's. Another may take it if the cache is cleared."""
        return os.path.samestat(self._status, os.stat(self.path + PARTIAL))

    def abort(self) -> None:
        """Removes the unfinished chunk. This does nothing after `finish`."""
        if self.descriptor is not None:
            with contextlib.suppress(OSError):
                if self._owns_temporary_name():
                    os.unlink(self.path + PARTIAL)
            self._close(self.descriptor)

    def _close(self, descriptor: int) -> None:
        self.descriptor = None
        self.ended.set()
        os.close(descriptor)


class ChunkCache:
    """The writing side of the chunk cache. `store.py` reads chunks directly from their files."""

    def __init__(self, config: CacheConfig) -> None:
        self._folder, self._limit, self._min_free = config
        self._bypass_until = 0.0
        # The reason for the last failed write, for a warning to the user.
        self.write_error: str | None = None
        # The chunks that this process is writing, by name.
        self.writers: WeakValueDictionary[str, ChunkWriter] = WeakValueDictionary()
        # Chunks of an earlier format are never read or counted, and can take much space.
        for name in OLD_CHUNK_FOLDERS:
            if os.path.isdir(old_folder := os.path.join(os.path.dirname(self._folder), name)):
                threading.Thread(target=shutil.rmtree, args=(old_folder, True), daemon=True).start()

    def touch(self, name: str, size: int) -> bool:
        """Whether the chunk is cached with its full size. If so, it is marked as just used."""
        path = f"{self._folder}/{name}"
        try:
            status = os.stat(path)
        except OSError:
            return False
        if status.st_size != _file_size(size):
            return False
        mark_used(path)
        return True

    def start_writing(self, name: str, size: int) -> ChunkWriter | None:
        """Reserves space for a chunk and returns its writer.

        Returns None if another writer is writing the chunk or has just finished it. Raises
        `CacheUnavailableError` if the cache cannot store it.
        """
        if (writer := self.writers.get(name)) and not writer.ended.is_set():
            return None
        if disk_usage(_file_size(size)) > self._limit or time.monotonic() < self._bypass_until:
            raise CacheUnavailableError
        path = f"{self._folder}/{name}"
        with self.convert_write_errors(), locked_ledger(self._folder) as ledger:
            descriptor = try_lock(path + PARTIAL, os.O_WRONLY | os.O_CREAT)
            if descriptor is None:
                return None
            writer = ChunkWriter(path, descriptor)
            try:
                if self.touch(name, size):
                    writer.abort()
                    return None
                self._reserve(ledger, disk_usage(_file_size(size)))
                # A scan of the folder must count the chunk's final size.
                os.ftruncate(descriptor, _file_size(size))
            except BaseException:
                writer.abort()
                raise
            self.writers[name] = writer
            return writer

    @contextlib.contextmanager
    def convert_write_errors(self) -> Iterator[None]:
        """Turns a failed write into `CacheUnavailableError`, and bypasses the cache for a while.

        If the disk is full, some chunks are evicted too.
        """
        try:
            yield
        except FileNotFoundError:  # The cache is being cleared.
            raise CacheUnavailableError from None
        except OSError as error:
            self._bypass_until = time.monotonic() + _BYPASS_SECONDS
            self.write_error = error.strerror
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                with contextlib.suppress(OSError), locked_ledger(self._folder) as ledger:
                    ledger.shrink()
            raise CacheUnavailableError from None

    def _reserve(self, ledger: Ledger, size: int) -> None:
        """Adds `size` bytes to the ledger, and first evicts entries if there is no room."""
        limit = min(self._limit, ledger.capacity() - self._min_free)
        if limit < size:
            self.write_error = "its disk is nearly full"
            self._bypass_until = time.monotonic() + _BYPASS_SECONDS
            raise CacheUnavailableError
        if not ledger.make_room(size, limit):
            raise CacheUnavailableError
        ledger.add(size)


def _file_size(size: int) -> int:
    """Returns the size of a chunk's file, which holds its data and its checksums."""
    return size + _CHECKSUM_BYTES * -(-size // PAGE_BYTES)
