"""A hash of the contents of a dataset's files, which stays the same when they move.

Saved states and lists of bad rows hold it, so the choice of bytes that it covers must never change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.dataset.node import Node, tree
from stoker.dataset.ops.leaf import Leaf
from stoker.errors import StorageError
from stoker.storage.archives.store import ZipStore
from stoker.storage.expanded import ExpandedFiles
from stoker.storage.files import Files, digest
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.samples import TOTAL_BYTES as TOTAL_BYTES
from stoker.storage.samples import hash_samples, sampling_of

# If a source has more files than this, a sample of them is hashed. Local sources also get a second
# hash that covers every file.
_MAX_FILES = 1 << 17
_SAMPLED_FILES = 1 << 12
# The hash of local files is cached past either of these. Smaller data is quick to hash again.
_CACHED_FILES, _CACHED_BYTES = 1 << 12, 64 << 20


def fingerprint(node: Node, total_bytes: int = TOTAL_BYTES) -> str:
    """Returns a hash of the contents of the node's files.

    If a source has more than `_MAX_FILES` files, the hash covers only a sample of them. If all such
    sources are local, a second hash that covers all their files is appended.
    """
    leaves = (leaf for leaf in tree(node) if isinstance(leaf, Leaf))
    sources = [_hashed_files(files) for leaf in leaves if (files := leaf.source.hashed_files())]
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


def _hashed_files(files: Files) -> Files:
    """Returns the compressed files if no pass has been made over their plain bytes."""
    return files.originals if isinstance(files, ExpandedFiles) and files.is_declared else files


def _digest_of(sources: Sequence[Files], total_bytes: int) -> str:
    def hash_of(files: Files) -> str:
        # Compressed files were sampled while they were indexed, apart from any other source.
        sharing = [files] if isinstance(files, ExpandedFiles) else sources
        size = sum(int(other.sizes.sum()) for other in sharing)
        return _cached_hash(files, *sampling_of(sum(map(len, sharing)), size, total_bytes))

    return digest(*(hash_of(files).encode() for files in sources))


def _cached_hash(files: Files, share: int, pieces: int) -> str:
    """Hashes the files, reading up to `share` bytes of each in `pieces` byte ranges."""
    if isinstance(files.store, ZipStore):  # Sampling would inflate or download the whole archive.
        checksums = files.store.column("crc", files)
        return digest(files.sizes.astype("<i8").tobytes(), checksums.astype("<i8").tobytes())
    if isinstance(files, ExpandedFiles) and (known := files.known_hash(share, pieces)):
        return known
    if files.store.remote or len(files) > _CACHED_FILES or files.sizes.sum() > _CACHED_BYTES:
        options = {"share": share, "pieces": pieces}
        try:
            return str(open_index("fingerprint", 1, files, _build, options).meta["digest"])
        except StorageError as error:
            # Saving a checkpoint must not fail because the cache cannot be written.
            if not isinstance(error.__cause__, OSError):
                raise
    return hash_samples(files, share, pieces)


def _build(files: Files, writer: IndexWriter, share: int, pieces: int) -> dict[str, Any]:
    return {"digest": hash_samples(files, share, pieces)}
