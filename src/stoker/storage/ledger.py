"""Keeps downloads and derived copies within one budget, which a machine's processes share.

A file named `ledger` counts the bytes in use. Bytes are added to it before they are written, so a
killed writer can only leave the count too high. When the count reaches the limit, the folders are
scanned and the entries that were used longest ago are evicted.

A process holds a lock on each file that it is writing, and on each copy that it has open or mapped.
Such a file is counted and never evicted, because removing it would free no space.
"""

from __future__ import annotations

import fcntl
import io
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NamedTuple

from stoker.runtime import check_stopped
from stoker.storage.cache import cache_limit, cache_root, configured_cache_limit, disk_share
from stoker.storage.remote.protocol import CHUNK_FOLDER, CacheConfig

log = logging.getLogger("stoker")

COPIES_FOLDER = "expanded"
DECODED_FOLDER = "decoded"
PARTIAL = ".partial"
PAGE_BYTES = 4096
_LEDGER = "ledger"
# Scanning the folders is slow, so each eviction frees this fraction of the limit.
_EVICTED_FRACTION = 0.1
# A new copy must fit in this fraction of the limit. The rest is for copies that outgrow their
# estimate, and for those that are evicted in the middle of a read, which takes no lock.
_COPIES_FRACTION = 0.9
# A writer waits for others to release their files for a time that grows with the size of its own.
_MIN_WAIT_SECONDS, _WAIT_BYTES_PER_SECOND, _POLL_SECONDS = 2.0, 20e6, 0.01

# Functions that close or unmap the copies which this process keeps only to save time.
RELEASERS: set[Callable[[], object]] = set()


def cache_config() -> CacheConfig:
    root = cache_root()
    min_free = disk_share(root) // 10 if configured_cache_limit() is None else 0
    return CacheConfig(str(root / CHUNK_FOLDER), cache_limit(), min_free)


def disk_usage(size: int) -> int:
    """Rounds a size up to a multiple of the page size."""
    return size + -size % PAGE_BYTES


def mark_used(file: str | int) -> None:
    """Sets a file's times to the present. A copy's use is recorded on its `record_path`."""
    now = time.time_ns()
    with suppress(OSError):  # It belongs to another user, or was just removed.
        os.utime(file, ns=(now, now))


def record_path(copy: str) -> str:
    """Returns the path of the record that belongs to the copy `KEY-VERSION`."""
    folder, _, name = copy.rpartition("/")
    return f"{folder}/{name.partition('-')[0]}.json"


def pin(file: BinaryIO) -> None:
    """Protects an entry from eviction until the file and all its memory maps are closed."""
    with suppress(OSError):  # Some file systems have no locks.
        fcntl.flock(file, fcntl.LOCK_SH)


class _Entry(NamedTuple):
    last_use: int
    size: int
    is_copy: bool


class Ledger:
    """The count of the bytes in use. `locked_ledger` creates it."""

    def __init__(self, chunk_folder: str, descriptor: int) -> None:
        self._chunk_folder, self._descriptor = chunk_folder, descriptor
        self.used = int.from_bytes(os.pread(descriptor, 8, 0), "little")

    def capacity(self) -> int:
        """Returns the bytes that the cache would hold if it filled its disk."""
        disk = os.fstatvfs(self._descriptor)
        return self.used + disk.f_bavail * disk.f_frsize

    def make_room(self, size: int, limit: int) -> bool:
        """Evicts entries if `size` more bytes would exceed `limit`. Returns whether they fit."""
        if not self.used or self.used + size > limit:
            self._evict(min(limit - size, int(limit * (1 - _EVICTED_FRACTION))), limit - size)
        return self.used + size <= limit

    def add(self, size: int) -> None:
        self.used += size
        os.pwrite(self._descriptor, self.used.to_bytes(8, "little"), 0)

    def shrink(self) -> None:
        """Evicts some entries, because the disk is full."""
        self._evict(int(self.used * (1 - _EVICTED_FRACTION)), 0)

    def _evict(self, target: int, threshold: int) -> None:
        """Counts the bytes in use, and reduces them to `target` if they exceed `threshold`."""
        root, entries = os.path.dirname(self._chunk_folder), _scan(self._chunk_folder, False)
        for name in (COPIES_FOLDER, DECODED_FOLDER):
            entries |= _scan(f"{root}/{name}", True)
        used = sum(entry.size for entry in entries.values())
        for path in sorted(entries, key=entries.__getitem__) if used > threshold else ():
            if used <= target:
                break
            if _remove(path, entries[path].is_copy):
                used -= entries[path].size
        self.add(used - self.used)


@contextmanager
def locked_ledger(chunk_folder: str) -> Iterator[Ledger]:
    os.makedirs(chunk_folder, exist_ok=True)
    descriptor = os.open(f"{chunk_folder}/{_LEDGER}", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield Ledger(chunk_folder, descriptor)
    finally:
        # Closing would not release the lock if another thread has forked in the meantime.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def is_half_full(config: CacheConfig) -> bool:
    """Whether eviction may come soon. This takes no lock."""
    with suppress(OSError), open(f"{config.folder}/{_LEDGER}", "rb", buffering=0) as file:
        disk = os.fstatvfs(file.fileno())
        used = int.from_bytes(file.read(8), "little")
        return used > min(config.limit - used, disk.f_bavail * disk.f_frsize - config.min_free)
    return True


def _scan(folder: str, holds_copies: bool) -> dict[str, _Entry]:
    """Returns the entries of a folder by path, including those that are being written."""
    try:
        names = {name.removesuffix(PARTIAL) for name in os.listdir(folder)} - {_LEDGER}
    except FileNotFoundError:
        return {}
    entries: dict[str, _Entry] = {}
    for name in names:
        if holds_copies and name.endswith((".json", ".lock")):
            continue
        # The temporary name comes first, so that a file that is being renamed is not missed.
        for path in (f"{folder}/{name}{PARTIAL}", f"{folder}/{name}"):
            with suppress(FileNotFoundError):
                status = os.stat(path)
                last_use, size = status.st_atime_ns, disk_usage(status.st_size)
                if holds_copies:
                    # A new copy is backdated and has no record yet, so only its ctime is recent.
                    last_use, size = status.st_ctime_ns, size + PAGE_BYTES  # This adds the record.
                    with suppress(FileNotFoundError):
                        last_use = max(last_use, os.stat(record_path(path)).st_mtime_ns)
                # An empty temporary file is about to be locked by its writer.
                if status.st_size or not path.endswith(PARTIAL):
                    entries.pop(path + PARTIAL, None)
                    entries[path] = _Entry(last_use, size, holds_copies)
    return entries


def try_lock(path: str, flags: int) -> int | None:
    """Opens a file and locks it exclusively. Returns None if it is in use."""
    descriptor = os.open(path, flags, 0o666)
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A writer may have finished and renamed the file before the lock was taken.
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            return descriptor
    os.close(descriptor)
    return None


def _remove(path: str, is_copy: bool) -> bool:
    """Removes an entry unless it is in use, and returns whether it did."""
    with suppress(FileNotFoundError, PermissionError):
        if not (is_copy or path.endswith(PARTIAL)):
            os.unlink(path)
            return True
        # NFS gives an exclusive lock only on a file that is open for writing.
        flags = os.O_WRONLY if os.access(path, os.W_OK) else os.O_RDONLY
        if (descriptor := try_lock(path, flags)) is not None:
            try:
                if is_copy and not path.endswith(PARTIAL):
                    with suppress(FileNotFoundError):
                        os.unlink(record_path(path))
                os.unlink(path)
            finally:
                os.close(descriptor)
            return True
    return False


class BudgetedFile(io.BufferedIOBase):
    """Writes a new copy from start to end, and reserves space for it before each write.

    The caller has locked the file. `size` is an estimate. If files that are in use leave no room
    for it and `wait` is true, the writer calls the `RELEASERS`, and waits a while for other threads
    and processes. In the end it exceeds the budget, so it always makes progress.
    """

    # Whether this process's last reservation exceeded the budget. Waiting is then pointless.
    _is_over_budget = False

    def __init__(self, file: BinaryIO, size: int, wait: bool = True) -> None:
        self._file, self._config = file, cache_config()
        self._reserved = self._position = 0
        size = min(size, self._config.limit)
        if wait and not self._reserve(size, force=False):
            for release in [*RELEASERS]:
                release()
            seconds = _MIN_WAIT_SECONDS + size / _WAIT_BYTES_PER_SECOND
            deadline = time.monotonic() + seconds * (not BudgetedFile._is_over_budget)
            while not self._reserve(size, force=time.monotonic() >= deadline):
                check_stopped()
                time.sleep(_POLL_SECONDS)

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        stop = self._position + (count := memoryview(data).nbytes)
        if stop > self._reserved:
            step = min(stop // 8, max(self._config.limit // 64, PAGE_BYTES))
            self._reserve(stop + step, force=True)
        self._file.write(data)
        self._position = stop
        return count

    def finish(self) -> None:
        """Cuts the file to the size that was written."""
        self._file.flush()
        os.ftruncate(self._file.fileno(), self._position)

    def _reserve(self, size: int, force: bool) -> bool:
        """Extends the file to `size` bytes if there is room, or if `force` is true."""
        folder, limit, min_free = self._config
        size = disk_usage(size)
        extra = size - self._reserved + PAGE_BYTES * (not self._reserved)
        with suppress(FileNotFoundError, FileExistsError), locked_ledger(folder) as ledger:
            # Unlike a chunk, a copy cannot bypass the cache, so it may use half of a full disk.
            capacity = ledger.capacity()
            limit = min(limit, max(capacity - min_free, capacity // 2))
            fits = ledger.make_room(extra, int(limit * _COPIES_FRACTION))
            if not (fits or force or ledger.used <= limit - limit * _COPIES_FRACTION):
                return False
            ledger.add(extra)
            os.ftruncate(self._file.fileno(), size)  # A scan must count the reserved size.
            BudgetedFile._is_over_budget = ledger.used > limit
            if ledger.used > limit:
                _warn_over_budget(folder, limit)
        self._reserved = size
        return True


_warned: set[tuple[str, int]] = set()


def _warn_over_budget(folder: str, limit: int) -> None:
    if (folder, cache_limit()) not in _warned:
        _warned.add((folder, cache_limit()))
        log.warning(
            "The expanded shards and decoded blocks that are in use at one time do not fit in the "
            "cache's %s bytes. The cache exceeds that size, and reading may be slow. Raise "
            "STOKER_CACHE_SIZE, or use smaller shards or fewer lanes.",
            f"{limit:,}",
        )
