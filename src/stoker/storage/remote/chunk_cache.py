"""Writes chunks into the cache that a machine's processes share, and keeps it within its limit.

A chunk is written under a temporary name, which its writer keeps locked, and is then renamed. A
file named `ledger` counts the bytes in use. Bytes are added to it before they are written, so a
killed writer can only leave the count too high. When the count reaches the limit, the folder is
scanned and the least recently used chunks are evicted. A chunk's access time records its last use.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import shutil
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from stoker import _native
from stoker.storage.remote.protocol import OLD_CHUNK_FOLDERS, CacheConfig

_LEDGER = "ledger"
_PARTIAL = ".partial"
_PAGE_BYTES = 4096
# A chunk's data is followed by a checksum of this size for each page.
_CHECKSUM_BYTES = 8
# Data is copied for the checksum function, in pieces small enough to stay in the CPU's cache.
_COPY_BYTES = 32 << 10
# Scanning the folder is slow, so each eviction frees this fraction of the limit.
_EVICTED_FRACTION = 0.1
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
        _mark_used(self.descriptor)
        with contextlib.suppress(FileNotFoundError):
            if self._owns_temporary_name():
                os.replace(self.path + _PARTIAL, self.path)
        self._close(self.descriptor)

    def _owns_temporary_name(self) -> bool:
        """Whether the name is still this writer's. Another may take it if the cache is cleared."""
        return os.path.samestat(self._status, os.stat(self.path + _PARTIAL))

    def abort(self) -> None:
        """Removes the unfinished chunk. This does nothing after `finish`."""
        if self.descriptor is not None:
            with contextlib.suppress(OSError):
                if self._owns_temporary_name():
                    os.unlink(self.path + _PARTIAL)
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
        with contextlib.suppress(OSError):  # It belongs to another user, or was just removed.
            _mark_used(path)
        return True

    def start_writing(self, name: str, size: int) -> ChunkWriter | None:
        """Reserves space for a chunk and returns its writer.

        Returns None if another writer is writing the chunk or has just finished it. Raises
        `CacheUnavailableError` if the cache cannot store it.
        """
        if (writer := self.writers.get(name)) and not writer.ended.is_set():
            return None
        if _disk_usage(_file_size(size)) > self._limit or time.monotonic() < self._bypass_until:
            raise CacheUnavailableError
        path = f"{self._folder}/{name}"
        with self.convert_write_errors(), self._locked_ledger() as ledger:
            descriptor = _try_lock(path + _PARTIAL)
            if descriptor is None:
                return None
            writer = ChunkWriter(path, descriptor)
            try:
                if self.touch(name, size):
                    writer.abort()
                    return None
                self._reserve(ledger, _disk_usage(_file_size(size)))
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
                with contextlib.suppress(OSError), self._locked_ledger() as ledger:
                    target = int(_read_ledger(ledger) * (1 - _EVICTED_FRACTION))
                    _write_ledger(ledger, self._evict(target))
            raise CacheUnavailableError from None

    @contextlib.contextmanager
    def _locked_ledger(self) -> Iterator[int]:
        os.makedirs(self._folder, exist_ok=True)
        ledger = os.open(f"{self._folder}/{_LEDGER}", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            os.close(ledger)

    def _reserve(self, ledger: int, size: int) -> None:
        """Adds `size` bytes to the ledger, and first evicts chunks if there is no room."""
        used = _read_ledger(ledger)
        disk = os.fstatvfs(ledger)
        limit = min(self._limit, used + disk.f_bavail * disk.f_frsize - self._min_free)
        if limit < size:
            self.write_error = "its disk is nearly full"
            self._bypass_until = time.monotonic() + _BYPASS_SECONDS
            raise CacheUnavailableError
        if not used or used + size > limit:
            target = min(limit - size, int(limit * (1 - _EVICTED_FRACTION)))
            used = self._evict(target, threshold=limit - size)
        fits = used + size <= limit
        _write_ledger(ledger, used + size * fits)
        if not fits:
            raise CacheUnavailableError

    def _evict(self, target: int, threshold: int = 0) -> int:
        """Returns the folder's size, after reducing it to `target` if it exceeds `threshold`."""
        usage = {}  # Maps each path to its last access time and its size.
        with os.scandir(self._folder) as entries:
            names = {entry.name.removesuffix(_PARTIAL) for entry in entries} - {_LEDGER}
        for name in names:
            # The temporary name comes first, so that a chunk being renamed is not missed.
            for path in (f"{self._folder}/{name}{_PARTIAL}", f"{self._folder}/{name}"):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(path)
                    usage[path] = status.st_atime_ns, _disk_usage(status.st_size)
        used = sum(size for _, size in usage.values())
        for path in sorted(usage, key=usage.__getitem__) if used > threshold else ():
            if used <= target:
                break
            if _remove(path):
                used -= usage[path][1]
        return used


def _try_lock(path: str, create_flag: int = os.O_CREAT) -> int | None:
    """Opens and locks a temporary file. Returns None if another writer has it."""
    descriptor = os.open(path, os.O_WRONLY | create_flag, 0o666)
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Another writer may have finished and renamed the file before the lock was taken.
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            return descriptor
    os.close(descriptor)
    return None


def _remove(path: str) -> bool:
    """Removes a chunk, or a temporary file whose writer has died. Returns whether it did."""
    with contextlib.suppress(FileNotFoundError):
        if not path.endswith(_PARTIAL):
            os.unlink(path)
            return True
        if (descriptor := _try_lock(path, create_flag=0)) is not None:
            ChunkWriter(path.removesuffix(_PARTIAL), descriptor).abort()
            return True
    return False


def _mark_used(file: str | int) -> None:
    now = time.time_ns()
    os.utime(file, ns=(now, now))


def _file_size(size: int) -> int:
    """Returns the size of a chunk's file, which holds its data and its checksums."""
    return size + _CHECKSUM_BYTES * -(-size // _PAGE_BYTES)


def _disk_usage(size: int) -> int:
    """Rounds a size up to a multiple of the page size."""
    return size + -size % _PAGE_BYTES


def _read_ledger(ledger: int) -> int:
    return int.from_bytes(os.pread(ledger, 8, 0), "little")


def _write_ledger(ledger: int, used: int) -> None:
    os.pwrite(ledger, used.to_bytes(8, "little"), 0)
