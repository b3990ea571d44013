"""Files on this machine's file systems."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from stoker import _native, memory
from stoker.columns import Bytes, Ints, offsets_of
from stoker.errors import StorageError
from stoker.runtime import INLINE, Runtime
from stoker.storage.files import Extents, Files
from stoker.storage.signatures import WATCHES, signature_of

_PIECE_BYTES = 2 << 20
# Network file systems give these errors for a moment and then recover.
_PASSING = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE}
_RETRY_DELAYS = (0.02, 0.1, 0.5)
_MOST_RENEWALS = 16


def changed(files: Files, number: int) -> StorageError:
    return StorageError(
        f"{files.label(number)} has changed since it was indexed. Open the dataset again."
    )


def _unreadable(files: Files, number: int, code: int) -> StorageError:
    return StorageError(
        f"{files.label(number)} cannot be read: {os.strerror(code)}. "
        "Restore the file or its permissions, or open the dataset again."
    )


@contextmanager
def reading(files: Files, number: int) -> Iterator[None]:
    """Names the file in an error of the system."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise _unreadable(files, number, error.errno) from error


@dataclass(frozen=True)
class LocalStore:
    """Reads with `pread`. A memory map would end the process if a file were cut during a run."""

    remote = False

    def read(
        self, files: Files, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime
    ) -> Bytes:
        offsets = offsets_of(lengths)
        out = memory.empty((offsets[-1],), np.uint8)

        def read_piece(start: int, stop: int) -> None:
            extents = Extents(numbers[start:stop], starts[start:stop], lengths[start:stop])
            _read_into(files, extents, out[offsets[start] : offsets[stop]])

        runtime.spread(len(numbers), read_piece, len(numbers) * _PIECE_BYTES // (len(out) + 1) + 1)
        return out

    def peek(self, files: Files, numbers: Ints, starts: Ints, lengths: Ints) -> Bytes:
        return self.read(files, numbers, starts, lengths, INLINE)

    def open(self, files: Files, number: int) -> BinaryIO:
        with reading(files, number):
            with suppress(FileNotFoundError):  # The cache may be cleared between the two calls.
                return open(self.local_path(files, number), "rb")
            return open(self.local_path(files, number), "rb")

    def local_path(self, files: Files, number: int) -> str:
        path, watch = files.path(number), WATCHES.get(files)
        watched = watch is not None and watch.signatures[number] != 0
        if watch and watched and signature_of(path) == watch.signatures[number]:
            return path
        if watched and _renew(files, number, 1):
            return path
        with reading(files, number):
            now = os.stat(path)
        if watched or (now.st_size, now.st_mtime_ns) != (files.sizes[number], files.stamps[number]):
            raise changed(files, number)
        return path


def _read_into(files: Files, extents: Extents, out: Bytes) -> None:
    """Reads ranges back to back into `out`, and retries after transient errors."""
    signatures = watch.signatures if (watch := WATCHES.get(files)) else None
    delays, renewals = iter(_RETRY_DELAYS), 0
    while failure := _native.read_ranges(files, *extents, out, signatures):
        number, code = failure
        if code in (0, errno.ENOENT) and _renew(files, number, renewals := renewals + 1):
            if len(extents.numbers) == 1:
                continue
            # Other files may need revalidation too. Halving the read stops each of them from
            # restarting all of it.
            middle = len(extents.numbers) // 2
            split = extents.lengths[:middle].sum()
            _read_into(files, Extents(*(array[:middle] for array in extents)), out[:split])
            _read_into(files, Extents(*(array[middle:] for array in extents)), out[split:])
            return
        if code not in _PASSING or (delay := next(delays, None)) is None:
            raise _unreadable(files, number, code) if code else changed(files, number)
        time.sleep(delay)


def _renew(files: Files, number: int, attempt: int) -> bool:
    """Whether a file that is missing or has another signature can be read after all."""
    if (watch := WATCHES.get(files)) is None or not watch.signatures[number]:
        return False
    with reading(files, number):
        renewed = attempt <= _MOST_RENEWALS and watch.renew(files, number)
    if watch.copies[number]:
        if not renewed:
            raise changed(files, number)
    elif renewed and attempt == _MOST_RENEWALS:
        watch.signatures[number] = 0  # This file system gives no steady signature.
    return renewed


LOCAL = LocalStore()


def walk(
    folder: str, above: frozenset[tuple[int, int]] = frozenset()
) -> Iterator[tuple[str, int, int]]:
    """Path, size and time of each file in a folder, then of those in its sub-folders, by name.

    Links are followed, except one that leads back to a folder above it.
    """
    status = os.stat(folder)
    identity = status.st_dev, status.st_ino
    if identity in above:
        return
    with os.scandir(folder) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    folders = []
    for entry in entries:
        if entry.is_dir():
            folders.append(entry.path)
        elif entry.is_file() or not (entry.name.startswith(".") or os.path.exists(entry.path)):
            status = entry.stat()  # Raises for a broken link, which may well be lost data.
            yield entry.path, status.st_size, status.st_mtime_ns
    for path in folders:
        if os.path.basename(path) not in (".git", "lost+found"):
            yield from walk(path, above | {identity})
