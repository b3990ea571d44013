"""Detects a local file that has changed while its size and modification time have not.

A file's signature is a hash of its size, times and inode number. Every write changes it, but so
does `chmod` or a new hard link. A signature that differs is therefore only a reason to compare the
content hash. That hash covers all of a file's bytes, or a sample of them if the files are large.
"""

from __future__ import annotations

import os
import weakref

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Ints, take
from stoker.storage.files import Files

# The content hashes of a list of files cover this many bytes in total, or more if the minimum for
# each file requires it.
_HASH_BYTES_TOTAL = 16 << 20
_MIN_HASH_BYTES_PER_FILE = 8 << 10
# In a longer list, only this many evenly spaced files are hashed.
_MAX_HASHED_FILES = 1 << 14
_ALL_BYTES = 2**63


def signature_of(path: str | os.PathLike[str]) -> int:
    """Returns the file's signature, or 0 if the file is missing."""
    return _native.file_signature(os.fsencode(path))


def hash_of(path: str | os.PathLike[str], max_bytes: int = _ALL_BYTES) -> int:
    """Returns a hash of up to `max_bytes` of the file, or 0 if the file cannot be read."""
    return int(_native.file_hashes(b"", Blobs.of([os.fsencode(path)]), max_bytes)[0])


def content_stamp(path: str) -> bytes:
    """Returns a value that changes with every write to a local file, and is constant for a URL.

    Unlike the signature, it does not depend on the inode number.
    """
    _, times = _native.file_signatures(b"", Blobs.of([os.fsencode(path)]))
    return b"%d %d" % (times[0], hash_of(path, _MIN_HASH_BYTES_PER_FILE))


class ChangeDetector:
    """The expected signatures and content hashes of one list of files, which every read checks.

    A file whose expected signature is 0 is checked by its size and modification time alone.
    """

    def __init__(self, files: Files) -> None:
        self.signatures = np.zeros(len(files), np.int64)
        self.hashes: Ints | None = None
        self._max_bytes: int | None = None

    def _sampling(self, files: Files) -> tuple[int, int]:
        """Returns the step between hashed files, and the maximum bytes to hash of each."""
        if self._max_bytes is None:
            sizes = files.sizes
            if sizes.sum() <= _HASH_BYTES_TOTAL:
                self._max_bytes = _HASH_BYTES_TOTAL
            else:
                self._max_bytes = max(_HASH_BYTES_TOTAL // len(sizes), _MIN_HASH_BYTES_PER_FILE)
        return len(files) // _MAX_HASHED_FILES + 1, self._max_bytes

    def hashes_all_bytes(self, files: Files) -> bool:
        step, max_bytes = self._sampling(files)
        return step == 1 and bool((files.sizes <= max_bytes).all())

    def compute_hashes(self, files: Files, numbers: Ints) -> Ints:
        """Returns each file's current content hash, or 0 for a file that is not sampled."""
        step, max_bytes = self._sampling(files)
        hashes, chosen = np.zeros_like(numbers), numbers % step == 0
        names = take(files.names, numbers[chosen])
        hashes[chosen] = _native.file_hashes(files.prefix, names, max_bytes)
        return hashes

    def expect(self, signatures: Ints, hashes: Ints) -> None:
        """Sets the expected values.

        Later calls are ignored, because an open dataset's rows depend on the first index.
        """
        if self.hashes is None:
            self.hashes, self.signatures[:] = hashes.copy(), signatures

    def revalidate(self, files: Files, number: int) -> bool:
        """Accepts a file's new signature if its content is unchanged, and returns whether it is."""
        signature = signature_of(files.path(number))
        if not (signature and self._has_same_content(files, number)):
            return False
        self.signatures[number] = signature
        return True

    def _has_same_content(self, files: Files, number: int) -> bool:
        status = os.stat(files.path(number))
        return bool(
            self.hashes is not None
            and (status.st_size, status.st_mtime_ns) == (files.sizes[number], files.stamps[number])
            and self.compute_hashes(files, np.array([number]))[0] == self.hashes[number]
        )


# Detectors are not pickled. An index sets one up again when it is unpickled.
DETECTORS: weakref.WeakKeyDictionary[Files, ChangeDetector] = weakref.WeakKeyDictionary()


def detector_of(files: Files) -> ChangeDetector:
    """Returns the detector of these files, and creates it on first use."""
    return DETECTORS.get(files) or DETECTORS.setdefault(files, ChangeDetector(files))
