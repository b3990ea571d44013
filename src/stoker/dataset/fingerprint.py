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
_TOTAL_BYTES, _MIN_BYTES_PER_FILE = 64 << 20, 1 << 10
_TOTAL_PIECES, _MAX_PIECES_PER_FILE = 1 << 10, 32
# If a source has more files than this, a sample of them is hashed. Local sources also get a second
# hash that covers every file.
_MAX_FILES = 1 << 17
_SAMPLED_FILES = 1 << 12

# The constants below affect only the speed. Up to `_CACHED_FILES` local files are hashed so quickly
# that caching the result is not worthwhile.
_CACHED_FILES = 1 << 12
_THREADS, _PIECES_PER_READ, _BYTES_PER_READ = 8, 256, 8 << 20


def fingerprint(node: Node) -> str:
    """Returns one hash, followed by a second if a source has very many files, all of them local.

    The first covers a sample of such a source's files, and the second covers all of them.
    """
    leaves = (leaf for leaf in tree(node) if isinstance(leaf, Leaf))
    sources = [leaf.source.files for leaf in leaves if leaf.source.files]
    first = _digest_of([_sample_files(files) for files in sources])
    large = [files for files in sources if len(files) > _MAX_FILES]
    if not large or any(files.store.remote for files in large):
        return first
    return first + _digest_of(large)


def same_content(first: str, second: str) -> bool:
    """Whether two fingerprints agree in the digests that both have."""
    return first[:32] == second[:32] and (first.startswith(second) or second.startswith(first))


def _sample_files(files: Files) -> Files:
    """Returns the files, or an evenly spaced sample if there are too many to read."""
    if len(files) <= _MAX_FILES:
        return files
    return files.take(np.arange(_SAMPLED_FILES) * (len(files) - 1) // (_SAMPLED_FILES - 1))


def _digest_of(sources: Sequence[Files]) -> str:
    count = max(sum(map(len, sources)), 1)
    hash_everything = sum(int(files.sizes.sum()) for files in sources) <= _TOTAL_BYTES
    share = _TOTAL_BYTES if hash_everything else max(_TOTAL_BYTES // count, _MIN_BYTES_PER_FILE)
    pieces = min(max(_TOTAL_PIECES // count, 1), _MAX_PIECES_PER_FILE)
    return digest(*(_cached_hash(files, share, pieces).encode() for files in sources))


def _cached_hash(files: Files, share: int, pieces: int) -> str:
    if files.store.remote or len(files) > _CACHED_FILES:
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
    counts = np.where(sizes > share, pieces, 1)
    numbers = np.repeat(np.arange(len(sizes)), counts)
    lengths = (np.minimum(sizes, share) // counts)[numbers]
    slack = sizes[numbers] - lengths
    steps = np.arange(len(numbers)) - offsets_of(counts)[numbers]
    return Extents(numbers, slack // 2 if pieces == 1 else slack * steps // (pieces - 1), lengths)


def _hash(files: Files, share: int, pieces: int) -> str:
    extents = _extents(files.sizes, share, pieces)
    count = len(extents.numbers)
    step = min(
        max(_BYTES_PER_READ * count // (int(extents.lengths.sum()) + 1), 1), _PIECES_PER_READ
    )
    hasher = hashlib.sha256(files.sizes.astype("<i8").tobytes())

    def read(start: int) -> bytes:
        return files.store.peek(files, *(part[start : start + step] for part in extents)).tobytes()

    with (
        progress("Fingerprinting", count, " pieces") as bar,
        stopping_pool(_THREADS, "stoker-fingerprint") as pool,
    ):
        for first in range(0, count, step * _THREADS):
            starts = range(first, min(first + step * _THREADS, count), step)
            for future in [pool.submit(read, start) for start in starts]:
                hasher.update(wait_interruptibly(future).result())
            bar.update(starts.stop - first)
    return hasher.hexdigest()
