"""Writes chunks into the cache that a machine's processes share, and keeps it within its limit.

A chunk is written under a temporary name, which its writer holds locked, and then renamed. A
ledger counts bytes before they are written, so a killed writer can only make it too high; when it
reaches the limit, the folder is counted anew and the least recently wanted chunks are removed.
A chunk's access time says when it was last wanted.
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
from stoker.storage.remote.protocol import OLD_CHUNK_FOLDERS, Space

_LEDGER = "ledger"
_PARTIAL = ".partial"
_PAGE = 4096
# A chunk's data is followed by a checksum of this size for each page.
_CHECKSUM = 8
# Data is copied to be summed, in pieces that stay in the processor's cache.
_COPY = 32 << 10
# Counting the folder is dear, so each count makes this much room.
_SLACK = 0.1
_REST_SECONDS = 30


class NoRoom(Exception):
    """The cache cannot take a chunk now. Readers go round it."""


@dataclass
class Claim:
    """The sole right to write a chunk. It ends with `finish`, `drop` or the process."""

    path: str
    descriptor: int | None
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        assert self.descriptor is not None
        self._checksums = _native.ChunkChecksums(os.path.basename(self.path))
        self._file = os.fstat(self.descriptor)

    def write(self, data: memoryview) -> None:
        for start in range(0, len(data), _COPY):
            self._checksums.update(bytes(data[start : start + _COPY]))
        self._append(data)

    def _append(self, data: memoryview) -> None:
        assert self.descriptor is not None
        while data:
            data = data[os.write(self.descriptor, data) :]

    def finish(self) -> None:
        assert self.descriptor is not None
        self._append(memoryview(self._checksums.finish()))
        _mark_wanted(self.descriptor)
        with contextlib.suppress(FileNotFoundError):
            if self._has_its_name():
                os.replace(self.path + _PARTIAL, self.path)
        self._end(self.descriptor)

    def _has_its_name(self) -> bool:
        """After the cache is cleared, the temporary name can be another writer's."""
        return os.path.samestat(self._file, os.stat(self.path + _PARTIAL))

    def drop(self) -> None:
        if self.descriptor is not None:
            with contextlib.suppress(OSError):
                if self._has_its_name():
                    os.unlink(self.path + _PARTIAL)
            self._end(self.descriptor)

    def _end(self, descriptor: int) -> None:
        self.descriptor = None
        self.ended.set()
        os.close(descriptor)


class Keeper:
    def __init__(self, space: Space) -> None:
        self._folder, self._limit, self._spare = space
        self._resting_until = 0.0
        self.trouble: str | None = None
        self.claims: WeakValueDictionary[str, Claim] = WeakValueDictionary()  # This process's.
        for name in OLD_CHUNK_FOLDERS:  # Nothing reads or counts them, and they can be large.
            if os.path.isdir(old := os.path.join(os.path.dirname(self._folder), name)):
                threading.Thread(target=shutil.rmtree, args=(old, True), daemon=True).start()

    def touch(self, name: str, size: int) -> bool:
        """Whether the chunk is there, with its full size. If so, it counts as wanted now."""
        path = f"{self._folder}/{name}"
        try:
            status = os.stat(path)
        except OSError:
            return False
        if status.st_size != _file_size(size):
            return False
        with contextlib.suppress(OSError):  # Another user's, or just removed.
            _mark_wanted(path)
        return True

    def claim(self, name: str, size: int) -> Claim | None:
        """Room for a chunk, or None if another writer has it or has just finished it."""
        if (claim := self.claims.get(name)) and not claim.ended.is_set():
            return None
        if _on_disk(_file_size(size)) > self._limit or time.monotonic() < self._resting_until:
            raise NoRoom
        path = f"{self._folder}/{name}"
        with self.writing(), self._ledger() as ledger:
            descriptor = _lock(path + _PARTIAL)
            if descriptor is None:
                return None
            claim = Claim(path, descriptor)
            try:
                if self.touch(name, size):
                    claim.drop()
                    return None
                self._reserve(ledger, _on_disk(_file_size(size)))
                os.ftruncate(descriptor, _file_size(size))  # A count of the folder must see it.
            except BaseException:
                claim.drop()
                raise
            self.claims[name] = claim
            return claim

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """A cache that cannot be written is left alone for a while; a full disk gets room back."""
        try:
            yield
        except FileNotFoundError:  # The cache is being cleared.
            raise NoRoom from None
        except OSError as error:
            self._resting_until = time.monotonic() + _REST_SECONDS
            self.trouble = error.strerror
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                with contextlib.suppress(OSError), self._ledger() as ledger:
                    _write(ledger, self._evict(int(_read(ledger) * (1 - _SLACK))))
            raise NoRoom from None

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        os.makedirs(self._folder, exist_ok=True)
        ledger = os.open(f"{self._folder}/{_LEDGER}", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            yield ledger
        finally:
            os.close(ledger)

    def _reserve(self, ledger: int, size: int) -> None:
        used = _read(ledger)
        disk = os.fstatvfs(ledger)
        limit = min(self._limit, used + disk.f_bavail * disk.f_frsize - self._spare)
        if limit < size:
            self.trouble = "its disk is nearly full"
            self._resting_until = time.monotonic() + _REST_SECONDS
            raise NoRoom
        if not used or used + size > limit:
            used = self._evict(min(limit - size, int(limit * (1 - _SLACK))), above=limit - size)
        fits = used + size <= limit
        _write(ledger, used + size * fits)
        if not fits:
            raise NoRoom

    def _evict(self, goal: int, above: int = 0) -> int:
        """The bytes in the folder, after bringing it down to `goal` if it is past `above`."""
        found = {}
        with os.scandir(self._folder) as entries:
            names = {entry.name.removesuffix(_PARTIAL) for entry in entries} - {_LEDGER}
        for name in names:
            # In this order, so that a chunk which is renamed meanwhile is not missed.
            for path in (f"{self._folder}/{name}{_PARTIAL}", f"{self._folder}/{name}"):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(path)
                    found[path] = status.st_atime_ns, _on_disk(status.st_size)
        used = sum(size for _, size in found.values())
        for path in sorted(found, key=found.__getitem__) if used > above else ():
            if used <= goal:
                break
            if _remove(path):
                used -= found[path][1]
        return used


def _lock(path: str, create: int = os.O_CREAT) -> int | None:
    descriptor = os.open(path, os.O_WRONLY | create, 0o666)
    with contextlib.suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # Else it was just finished.
            return descriptor
    os.close(descriptor)
    return None


def _remove(path: str) -> bool:
    """Removes a chunk, or the remains of one whose writer is gone."""
    with contextlib.suppress(FileNotFoundError):
        if not path.endswith(_PARTIAL):
            os.unlink(path)
            return True
        if (descriptor := _lock(path, create=0)) is not None:
            Claim(path.removesuffix(_PARTIAL), descriptor).drop()
            return True
    return False


def _mark_wanted(file: str | int) -> None:
    now = time.time_ns()
    os.utime(file, ns=(now, now))


def _file_size(size: int) -> int:
    return size + _CHECKSUM * -(-size // _PAGE)


def _on_disk(size: int) -> int:
    return size + -size % _PAGE


def _read(ledger: int) -> int:
    return int.from_bytes(os.pread(ledger, 8, 0), "little")


def _write(ledger: int, used: int) -> None:
    os.pwrite(ledger, used.to_bytes(8, "little"), 0)
