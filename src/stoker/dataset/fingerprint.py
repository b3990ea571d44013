"""A hash of the contents of a dataset's files, which stays the same when they move.

Saved states and lists of bad rows hold it, so the choice of bytes that it covers must never
change. That choice depends only on the number and the sizes of the files.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.columns import Ints, offsets_of
from stoker.dataset.node import Node, tree
from stoker.dataset.ops.leaf import Leaf
from stoker.errors import StorageError
from stoker.runtime import stopping_pool, wait_interruptibly
from stoker.storage.cache import progress
from stoker.storage.files import Extents, Files, digest
from stoker.storage.index import IndexWriter, open_index

# These totals are divided equally among the files, subject to the limits for each file.
TOTAL_BYTES, _MIN_BYTES_PER_FILE = 64 << 20, 1 << 10
_TOTAL_PIECES, _MAX_PIECES_PER_FILE = 1 << 10, 32
# If a source has more files than this, a sample of them is hashed. Local sources also get a second
# hash that covers every file.
_MAX_FILES = 1 << 17
_SAMPLED_FILES = 1 << 12

# The constants below affect only the speed.

# The hash of local files is cached past either of these. Smaller data is quick to hash again.
_CACHED_FILES, _CACHED_BYTES = 1 << 12, 64 << 20
_THREADS, _PIECES_PER_READ, _BYTES_PER_READ = 8, 256, 8 << 20


def fingerprint(node: Node, total_bytes: int = TOTAL_BYTES) -> str:
    """Returns a hash of the contents of the node's files.

    If a source has more than `_MAX_FILES` files, the hash covers only a sample of them. If all such
    sources are local, a second hash that covers all their files is appended.
    """
    leaves = (leaf for leaf in tree(node) if isinstance(leaf, Leaf))
    sources = [leaf.source.files for leaf in leaves if leaf.source.files]
    sample_digest = _digest_of([_sample_files(files) for files in sources], total_bytes)
    large_sources = [files for files in sources if len(files) > _MAX_FILES]
    if not large_sources or any(files.store.remote for files in large_sources):
        return sample_digest
    return sample_digest + _digest_of(large_sources, total_bytes)


def same_content(first: str, second: str) -> bool:
    """Whether two fingerprints agree in the 32-character digests that both have."""
    return first[:32] == second[:32] and (first.startswith(second) or second.startswith(first))


def _sample_files(files: Files) -> Files:
    """Returns the files, or an evenly spaced sample if there are too many to read."""
    if len(files) <= _MAX_FILES:
        return files
    return files.take(np.arange(_SAMPLED_FILES) * (len(files) - 1) // (_SAMPLED_FILES - 1))


def _digest_of(sources: Sequence[Files], total_bytes: int) -> str:
    """Hashes the sources, reading up to `share` bytes of each file in `pieces` byte ranges."""
    file_count = max(sum(map(len, sources)), 1)
    hash_everything = sum(int(files.sizes.sum()) for files in sources) <= total_bytes
    share = total_bytes if hash_everything else max(total_bytes // file_count, _MIN_BYTES_PER_FILE)
    pieces = min(max(_TOTAL_PIECES // file_count, 1), _MAX_PIECES_PER_FILE)
    return digest(*(_cached_hash(files, share, pieces).encode() for files in sources))


def _cached_hash(files: Files, share: int, pieces: int) -> str:
    if files.store.remote or len(files) > _CACHED_FILES or files.sizes.sum() > _CACHED_BYTES:
        options = {"share": share, "pieces": pieces}
        try:
            return str(open_index("fingerprint", 1, files, _build, options).meta["digest"])
        except StorageError as error:
            # Saving a checkpoint must not fail because the cache cannot be written.
            if not isinstance(error.__cause__, OSError):
                raise
    return _hash(files, share, pieces)


def _build(files: Files, writer: IndexWriter, share: int, pieces: int) -> dict[str, Any]:
    return {"digest": _hash(files, share, pieces)}


def _extents(sizes: Ints, share: int, pieces: int) -> Extents:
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


def _hash(files: Files, share: int, pieces: int) -> str:
    extents = _extents(files.sizes, share, pieces)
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
