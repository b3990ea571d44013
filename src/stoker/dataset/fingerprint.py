"""A digest of what a dataset's files hold, which stays the same when they move.

Saved states and lists of bad rows hold it, so the bytes that it covers must never change. They
depend only on the number and the sizes of the files.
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

# The files share these bytes and pieces equally, within the limits for one file.
_BYTES, _LEAST_BYTES_A_FILE = 64 << 20, 1 << 10
_PIECES, _MOST_PIECES_A_FILE = 1 << 10, 32
# A source with more files is read in full only where they are local.
_MOST_FILES = 1 << 17
_SAMPLED_FILES = 1 << 12

# These two change the cost only. Fewer local files are read again faster than a cache is kept.
_CACHED_FILES = 1 << 12
_THREADS, _PIECES_A_READ, _BYTES_A_READ = 8, 256, 8 << 20


def fingerprint(node: Node) -> str:
    """One digest, followed by a second if a source has very many files and all are local.

    The first covers a sample of such a source's files, and the second covers all of them.
    """
    leaves = (leaf for leaf in tree(node) if isinstance(leaf, Leaf))
    sources = [leaf.source.files for leaf in leaves if leaf.source.files]
    first = _digest_of([_affordable(files) for files in sources])
    large = [files for files in sources if len(files) > _MOST_FILES]
    if not large or any(files.store.remote for files in large):
        return first
    return first + _digest_of(large)


def same_content(one: str, other: str) -> bool:
    """Whether two fingerprints agree in the digests that both have."""
    return one[:32] == other[:32] and (one.startswith(other) or other.startswith(one))


def _affordable(files: Files) -> Files:
    if len(files) <= _MOST_FILES:
        return files
    return files.take(np.arange(_SAMPLED_FILES) * (len(files) - 1) // (_SAMPLED_FILES - 1))


def _digest_of(sources: Sequence[Files]) -> str:
    count = max(sum(map(len, sources)), 1)
    whole = sum(int(files.sizes.sum()) for files in sources) <= _BYTES
    share = _BYTES if whole else max(_BYTES // count, _LEAST_BYTES_A_FILE)
    pieces = min(max(_PIECES // count, 1), _MOST_PIECES_A_FILE)
    return digest(*(_cached_hash(files, share, pieces).encode() for files in sources))


def _cached_hash(files: Files, share: int, pieces: int) -> str:
    if files.store.remote or len(files) > _CACHED_FILES:
        options = {"share": share, "pieces": pieces}
        try:
            return str(open_index("fingerprint", 1, files, _build, options).meta["digest"])
        except StorageError as error:
            # A cache that cannot be written must not cost a run its checkpoint.
            if not isinstance(error.__cause__, OSError):
                raise
    return _hash(files, share, pieces)


def _build(files: Files, writer: IndexWriter, share: int, pieces: int) -> dict[str, Any]:
    return {"digest": _hash(files, share, pieces)}


def _extents(sizes: Ints, share: int, pieces: int) -> Extents:
    """A file within its share whole; of a larger one, the middle or evenly spaced pieces."""
    counts = np.where(sizes > share, pieces, 1)
    numbers = np.repeat(np.arange(len(sizes)), counts)
    lengths = (np.minimum(sizes, share) // counts)[numbers]
    room = sizes[numbers] - lengths
    steps = np.arange(len(numbers)) - offsets_of(counts)[numbers]
    return Extents(numbers, room // 2 if pieces == 1 else room * steps // (pieces - 1), lengths)


def _hash(files: Files, share: int, pieces: int) -> str:
    extents = _extents(files.sizes, share, pieces)
    count = len(extents.numbers)
    step = min(max(_BYTES_A_READ * count // (int(extents.lengths.sum()) + 1), 1), _PIECES_A_READ)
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
