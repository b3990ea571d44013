"""Notices a local file that has changed while its size and modification time have not.

A file's signature is a hash of its size, times and inode number. Every write changes it, and so
does `chmod` or a new hard link. So a signature that differs is only a reason to look at the
content. A file's sample is a hash of its bytes, or of some of them if the files are large.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Ints, take
from stoker.storage.files import Files

# The bytes that are sampled from a list of files, and from each file at least.
_SAMPLED = 16 << 20
_SAMPLED_A_FILE = 8 << 10
# Of a longer list, only this many evenly spaced files are sampled.
_SAMPLED_FILES = 1 << 14
_WHOLE = 2**63


def signature_of(path: str | os.PathLike[str]) -> int:
    """The file's signature, or 0 if it is missing."""
    return _native.file_signature(os.fsencode(path))


def hash_of(path: str | os.PathLike[str], most: int = _WHOLE) -> int:
    """A hash of all of the file's bytes, or of `most` of them. It is 0 if they cannot be read."""
    return int(_native.file_hashes(b"", Blobs.of([os.fsencode(path)]), most)[0])


def content_stamp(path: str) -> bytes:
    """Changes with any write to a local file, but not with its inode number. A URL's is fixed."""
    _, times = _native.file_signatures(b"", Blobs.of([os.fsencode(path)]))
    return b"%d %d" % (times[0], hash_of(path, _SAMPLED_A_FILE))


class Watch:
    """What the files of one list are compared with whenever they are read.

    A file whose signature here is 0 is compared by its size and modification time alone.
    """

    def __init__(self, files: Files) -> None:
        self.signatures = np.zeros(len(files), np.int64)
        self.samples: Ints | None = None
        # The files that are copies in the cache. `restore(number)` makes one sound again and
        # returns its signature, or 0 if its original has changed.
        self.copies = np.zeros(len(files), bool)
        self.restore: Callable[[int], int] = lambda _: 0
        self._most: int | None = None

    def originals(self) -> Ints:
        return np.flatnonzero(~self.copies)

    def _sampling(self, files: Files) -> tuple[int, int]:
        """Every how many files one is sampled, and the most bytes that are read of it."""
        if self._most is None:
            sizes = files.sizes[~self.copies]
            few = sizes.sum() <= _SAMPLED
            self._most = _SAMPLED if few else max(_SAMPLED // len(sizes), _SAMPLED_A_FILE)
        return len(files) // _SAMPLED_FILES + 1, self._most

    def samples_all_bytes(self, files: Files) -> bool:
        step, most = self._sampling(files)
        return step == 1 and bool((files.sizes[~self.copies] <= most).all())

    def sample(self, files: Files, numbers: Ints) -> Ints:
        step, most = self._sampling(files)
        samples, chosen = np.zeros_like(numbers), numbers % step == 0
        names = take(files.names, numbers[chosen])
        samples[chosen] = _native.file_hashes(files.prefix, names, most)
        return samples

    def expect(self, signatures: Ints, samples: Ints) -> None:
        """Sets what the originals must be like. The first call counts, as rows depend on it."""
        if self.samples is None:
            known = np.zeros_like(self.signatures)
            known[~self.copies] = samples
            self.samples = known
            self.signatures[~self.copies] = signatures

    def renew(self, files: Files, number: int) -> bool:
        """Takes a file's new signature, if its content is as it was."""
        if self.copies[number]:
            signature = self.restore(number)
        else:
            signature = signature_of(files.path(number))
            if not (signature and self._is_alike(files, number)):
                return False
        if signature:
            self.signatures[number] = signature
        return bool(signature)

    def _is_alike(self, files: Files, number: int) -> bool:
        now = os.stat(files.path(number))
        return bool(
            self.samples is not None
            and (now.st_size, now.st_mtime_ns) == (files.sizes[number], files.stamps[number])
            and self.sample(files, np.array([number]))[0] == self.samples[number]
        )


# A watch belongs to one process. Whatever set it up does so again when it is unpickled.
WATCHES: weakref.WeakKeyDictionary[Files, Watch] = weakref.WeakKeyDictionary()


def watch_of(files: Files) -> Watch:
    return WATCHES.get(files) or WATCHES.setdefault(files, Watch(files))
