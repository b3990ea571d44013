"""Chooses and hashes the bytes of a list of files that make its fingerprint.

Saved states and lists of bad rows hold the hashes, so the choice must never change. It depends only
on the number and the sizes of the files.
"""

from __future__ import annotations

import hashlib

import numpy as np

from stoker.columns import Ints, offsets_of
from stoker.runtime import stopping_pool, wait_interruptibly
from stoker.storage.cache import progress
from stoker.storage.files import Extents, Files

# The bytes that are hashed for a dataset, and for each source of a blend.
TOTAL_BYTES, SOURCE_BYTES = 64 << 20, 4 << 20
# The totals are divided equally among the files, subject to the limits for each file.
_MIN_BYTES_PER_FILE = 1 << 10
_TOTAL_PIECES, _MAX_PIECES_PER_FILE = 1 << 10, 32
# These affect only the speed.
_THREADS, _PIECES_PER_READ, _BYTES_PER_READ = 8, 256, 8 << 20


def sampling_of(file_count: int, size: int, total_bytes: int) -> tuple[int, int]:
    """Returns the `share` and the `pieces` to hash of each file. `size` is that of all files."""
    file_count = max(file_count, 1)
    share = (
        total_bytes if size <= total_bytes else max(total_bytes // file_count, _MIN_BYTES_PER_FILE)
    )
    return share, min(max(_TOTAL_PIECES // file_count, 1), _MAX_PIECES_PER_FILE)


def sampled_extents(sizes: Ints, share: int, pieces: int) -> Extents:
    """Chooses the byte ranges to hash.

    A file of up to `share` bytes is hashed in full. From a larger file, `share` bytes are taken in
    evenly spaced `pieces`, or from the middle if there is only one piece.
    """
    piece_counts = np.where(sizes > share, pieces, 1)
    file_numbers = np.repeat(np.arange(len(sizes)), piece_counts)
    lengths = (np.minimum(sizes, share) // piece_counts)[file_numbers]
    slack = sizes[file_numbers] - lengths
    piece_numbers = np.arange(len(file_numbers)) - offsets_of(piece_counts)[file_numbers]
    return Extents(
        file_numbers, slack // 2 if pieces == 1 else slack * piece_numbers // (pieces - 1), lengths
    )


def hash_samples(files: Files, share: int, pieces: int) -> str:
    """Returns a hash of the files' sizes and of their `sampled_extents`."""
    extents = sampled_extents(files.sizes, share, pieces)
    count = len(extents.numbers)
    pieces_per_read = min(
        max(_BYTES_PER_READ * count // (int(extents.lengths.sum()) + 1), 1), _PIECES_PER_READ
    )
    hasher = hashlib.sha256(files.sizes.astype("<i8").tobytes())

    def read(start: int) -> bytes:
        return files.store.peek(
            files, *(part[start : start + pieces_per_read] for part in extents)
        ).tobytes()

    with (
        progress("Fingerprinting", count, " pieces") as bar,
        stopping_pool(_THREADS, "stoker-fingerprint") as pool,
    ):
        for first in range(0, count, pieces_per_read * _THREADS):
            starts = range(first, min(first + pieces_per_read * _THREADS, count), pieces_per_read)
            for future in [pool.submit(read, start) for start in starts]:
                hasher.update(wait_interruptibly(future).result())
            bar.update(starts.stop - first)
    return hasher.hexdigest()
