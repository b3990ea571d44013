"""Reads and lists files on this machine's file systems."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

import numpy as np

from stoker import _native, memory
from stoker.columns import Blobs, Bytes, Ints, offsets_of, take
from stoker.errors import StorageError
from stoker.runtime import INLINE, Runtime
from stoker.storage.files import Extents, Files
from stoker.storage.signatures import DETECTORS, signature_of

# A read is divided among threads in pieces of about this size.
_PIECE_BYTES = 2 << 20
# Network file systems give these errors for a moment and then recover.
_TRANSIENT_ERRORS = {
    errno.EIO,
    errno.ESTALE,
    errno.EAGAIN,
    errno.ETIMEDOUT,
    errno.EMFILE,
    errno.ENFILE,
}
_RETRY_DELAYS = (0.02, 0.1, 0.5)
_MAX_REVALIDATIONS = 16
_NOT_FOUND_ERRORS = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP
# Files are looked up on several threads, in pieces of at least this many.
_STATS_PER_PIECE = 64


def changed_error(files: Files, number: int) -> StorageError:
    label = files.label(number)
    message = f"{label} has changed since it was indexed. Open the dataset again."
    return StorageError(message).in_file(label)


def _read_error(files: Files, number: int, code: int) -> StorageError:
    label = files.label(number)
    return StorageError(
        f"{label} cannot be read: {os.strerror(code)}. "
        "Restore the file or its permissions, or open the dataset again."
    ).in_file(label)


@contextmanager
def convert_read_errors(files: Files, number: int) -> Iterator[None]:
    """Turns an operating system error into a `StorageError` that names the file."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise _read_error(files, number, error.errno) from error


@dataclass(frozen=True)
class LocalStore:
    """Reads with `pread`. A memory map would crash the process if a file were truncated."""

    remote = False

    def read(
        self, files: Files, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime
    ) -> Bytes:
        return read_in_pieces(
            Extents(numbers, starts, lengths), runtime, partial(_read_into, files)
        )

    def peek(self, files: Files, numbers: Ints, starts: Ints, lengths: Ints) -> Bytes:
        return self.read(files, numbers, starts, lengths, INLINE)

    def open(self, files: Files, number: int) -> BinaryIO:
        with convert_read_errors(files, number):
            return open(self.local_path(files, number), "rb")

    def local_path(self, files: Files, number: int) -> str:
        path, detector = files.path(number), DETECTORS.get(files)
        has_signature = detector is not None and detector.signatures[number] != 0
        if detector and has_signature and signature_of(path) == detector.signatures[number]:
            return path
        if has_signature and _revalidate(files, number, 1):
            return path
        with convert_read_errors(files, number):
            status = os.stat(path)
        listed = files.sizes[number], files.stamps[number]
        if has_signature or (status.st_size, status.st_mtime_ns) != listed:
            raise changed_error(files, number)
        return path


def read_in_pieces(
    extents: Extents, runtime: Runtime, read_into: Callable[[Extents, Bytes], object]
) -> Bytes:
    """Divides ranges among threads, each of which reads its share back to back into a buffer."""
    numbers, starts, lengths = extents
    offsets = offsets_of(lengths)
    out = memory.empty((offsets[-1],), np.uint8)

    def read_piece(start: int, stop: int) -> None:
        piece = Extents(numbers[start:stop], starts[start:stop], lengths[start:stop])
        read_into(piece, out[offsets[start] : offsets[stop]])

    # The last argument is the number of ranges that hold about `_PIECE_BYTES` on average.
    runtime.spread(len(numbers), read_piece, len(numbers) * _PIECE_BYTES // (len(out) + 1) + 1)
    return out


def _read_into(files: Files, extents: Extents, out: Bytes) -> None:
    """Reads ranges back to back into `out`, and retries after transient errors."""
    signatures = detector.signatures if (detector := DETECTORS.get(files)) else None
    delays, attempts = iter(_RETRY_DELAYS), 0
    while failure := _native.read_ranges(files, *extents, out, signatures):
        number, code = failure  # The code is an errno, or 0 if the file has changed.
        if code in (0, errno.ENOENT) and _revalidate(files, number, attempts := attempts + 1):
            if len(extents.numbers) == 1:
                continue
            # Other files may need revalidation too. The read is split in halves, so that each such
            # file restarts only a part of it.
            middle = len(extents.numbers) // 2
            split = extents.lengths[:middle].sum()
            _read_into(files, Extents(*(array[:middle] for array in extents)), out[:split])
            _read_into(files, Extents(*(array[middle:] for array in extents)), out[split:])
            return
        if code not in _TRANSIENT_ERRORS or (delay := next(delays, None)) is None:
            raise _read_error(files, number, code) if code else changed_error(files, number)
        time.sleep(delay)


def _revalidate(files: Files, number: int, attempt: int) -> bool:
    """Whether a file that has a new signature still has the same content."""
    if (detector := DETECTORS.get(files)) is None or not detector.signatures[number]:
        return False
    with convert_read_errors(files, number):
        valid = attempt <= _MAX_REVALIDATIONS and detector.revalidate(files, number)
    if valid and attempt == _MAX_REVALIDATIONS:
        detector.signatures[number] = 0  # Signatures are not stable on this file system.
    return valid


LOCAL = LocalStore()


def stat_files(paths: Blobs, runtime: Runtime) -> tuple[Ints, Ints]:
    """Returns each file's size and modification time. A missing file has a negative size."""
    sizes, stamps = np.empty((2, len(paths)), np.int64)

    def stat(start: int, stop: int) -> None:
        piece = slice(start, stop)
        for delay in (*_RETRY_DELAYS, None):
            sizes[piece], stamps[piece] = _native.stat_files(take(paths, piece))
            failed = start + np.flatnonzero(sizes[piece] < 0)
            if not len(failed) or not len(
                failed := failed[~np.isin(-sizes[failed], _NOT_FOUND_ERRORS)]
            ):
                return
            if (code := -int(sizes[failed[0]])) not in _TRANSIENT_ERRORS or delay is None:
                raise _read_error(Files(LOCAL, b"", paths, sizes, stamps), failed[0], code)
            time.sleep(delay)

    runtime.spread(len(paths), stat, _STATS_PER_PIECE)
    return sizes, stamps


def walk(
    folder: str, ancestors: frozenset[tuple[int, int]] = frozenset()
) -> Iterator[tuple[str, int, int]]:
    """Yields the path, size and modification time of each file under a folder.

    A folder's own files come first, sorted by name, and then its sub-folders. Links are followed,
    except one that points to an ancestor.
    """
    status = os.stat(folder)
    identity = status.st_dev, status.st_ino
    if identity in ancestors:
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    subfolders = []
    for entry in entries:
        if entry.is_dir():
            subfolders.append(entry.path)
        elif entry.is_file() or not (entry.name.startswith(".") or os.path.exists(entry.path)):
            status = entry.stat()  # This raises for a broken link, which may be lost data.
            yield entry.path, status.st_size, status.st_mtime_ns
    for path in subfolders:
        if os.path.basename(path) not in (".git", "lost+found"):
            yield from walk(path, ancestors | {identity})
