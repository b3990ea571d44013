"""Compressed or recoded files that are read as if they were plain, through copies in the cache.

A file is expanded only when it is read. The pass that builds an index measures each file, and the
index stores the results: the plain sizes, the checksums, and the hashes that saved states need.
Opening the files with that index therefore expands nothing.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Bytes, Ints, offsets_of
from stoker.runtime import INLINE, Runtime, stopping_pool
from stoker.storage.cache import cache_limit, usable_cores
from stoker.storage.files import Extents, Files, digest, digested_extents, digested_files
from stoker.storage.mixed import is_local
from stoker.storage.samples import (
    SOURCE_BYTES,
    TOTAL_BYTES,
    hash_samples,
    sampled_extents,
    sampling_of,
)
from stoker.storage.shard_copies import UNKNOWN, ShardCopies

# The name of the index array that `ExpandedFiles.measurements` fills.
MEASUREMENTS = "measurements of the expanded files"
_MEASUREMENTS_VERSION = 1
# Threads mostly wait on remote files, and mostly compute on local ones.
_REMOTE_THREADS, _MAX_THREADS = 16, 32
# Files that are expanded ahead of a scan take at most this fraction of the cache.
_AHEAD_FRACTION = 0.25
# The samples of a file are stored for later indexes if they take at most this fraction of it, or
# this many bytes. Other files are quick to expand again, because the samples' total is limited.
_MAX_SAMPLED_FRACTION, _SMALL_SAMPLE_BYTES = 1 / 16, 4 << 10

_Read: TypeAlias = Callable[[Extents], Bytes]


def scan_threads(remote: bool) -> int:
    """Returns the number of files to work on at once in a pass over all of them."""
    return min(max(usable_cores(), _REMOTE_THREADS * remote), _MAX_THREADS)


class _Samples:
    """Keeps the bytes that `content_digest` and fingerprints need, since a copy may be evicted."""

    def __init__(self, file_count: int) -> None:
        self._count, self._digested = file_count, set(digested_files(file_count).tolist())
        self._lock, self._total = threading.Lock(), 0
        self._ranges: dict[int, dict[tuple[int, int], bytes]] = {}
        self._whole: dict[int, bytes] = {}

    def add(self, number: int, file: BinaryIO) -> None:
        sizes = np.array([size := os.fstat(file.fileno()).st_size])
        with self._lock:
            if number in self._whole or number in self._ranges:
                return
            self._total += size
            # Small data is hashed in full, and whether it is small is known only at the end.
            if self._total <= TOTAL_BYTES:
                self._whole[number] = os.pread(file.fileno(), size, 0)
                return
            parts = [
                sampled_extents(sizes, *sampling_of(self._count, self._total, total_bytes))
                for total_bytes in (TOTAL_BYTES, SOURCE_BYTES)
            ]
            if number in self._digested:
                parts.append(digested_extents(np.array([number]), sizes))
            self._ranges[number] = {
                (start, length): os.pread(file.fileno(), length, start)
                for part in parts
                for start, length in zip(part.starts.tolist(), part.lengths.tolist(), strict=True)
            }

    def keep(self, number: int, ranges: dict[tuple[int, int], bytes]) -> None:
        """Takes the samples of a file that this process has not expanded."""
        with self._lock:
            self._ranges.setdefault(number, ranges)

    def read(self, extents: Extents) -> Bytes | None:
        """Returns the bytes of the ranges, or None if any of them was not kept."""
        pieces = []
        for number, start, length in zip(*(array.tolist() for array in extents), strict=True):
            if number in self._whole:
                pieces.append(self._whole[number][start : start + length])
                continue
            # Samples shrink as a dataset gains files, so a range may lie inside one that was kept.
            for (kept_start, kept_length), kept in self._ranges.get(number, {}).items():
                if kept_start <= start and start + length <= kept_start + kept_length:
                    pieces.append(kept[start - kept_start : start - kept_start + length])
                    break
            else:
                return None
        return np.frombuffer(b"".join(pieces), np.uint8)

    def clear(self) -> None:
        self._whole, self._ranges = {}, {}


class _ExpandedStore:
    """Reads each file of one list from its copy, or from the original if it is already plain."""

    def __init__(self, copies: ShardCopies) -> None:
        self.copies, self.samples = copies, _Samples(len(copies.sizes))
        copies.on_measured = self.samples.add
        plain = np.flatnonzero(~copies.is_copy)
        self._has_plain = bool(len(plain))
        # A copy is a local file, wherever its original is.
        self.remote = not is_local(copies.originals, plain).all()

    def read(
        self, files: Files, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime
    ) -> Bytes:
        copies, originals = self.copies, self.copies.originals
        return self._route(
            Extents(numbers, starts, lengths),
            lambda extents: copies.read(extents, runtime),
            lambda extents: (
                originals.read(extents.numbers, extents.starts, extents.lengths, runtime).data
            ),
        )

    def peek(self, files: Files, numbers: Ints, starts: Ints, lengths: Ints) -> Bytes:
        def peek_copies(extents: Extents) -> Bytes:
            kept = self.samples.read(extents)
            return self.copies.read(extents, INLINE) if kept is None else kept

        originals = self.copies.originals
        return self._route(
            Extents(numbers, starts, lengths),
            peek_copies,
            lambda extents: originals.store.peek(originals, *extents),
        )

    def _route(self, extents: Extents, read_copies: _Read, read_plain: _Read) -> Bytes:
        if not self._has_plain or (is_copy := self.copies.is_copy[extents.numbers]).all():
            return read_copies(extents)
        out = np.empty(extents.lengths.sum(), np.uint8)
        for read, chosen in ((read_copies, is_copy), (read_plain, ~is_copy)):
            data = read(Extents(*(array[chosen] for array in extents)))
            out[np.repeat(chosen, extents.lengths)] = data
        return out

    def open(self, files: Files, number: int) -> BinaryIO:
        return (self.copies if self.copies.is_copy[number] else self.copies.originals).open(number)

    def local_path(self, files: Files, number: int) -> str:
        copies = self.copies
        return (
            copies.path(number) if copies.is_copy[number] else copies.originals.local_path(number)
        )


@dataclass(frozen=True, eq=False)
class ExpandedFiles(Files):
    """Files with the names and stamps of their originals, and the sizes of their plain bytes."""

    store: _ExpandedStore
    # Whether the format states the sizes, so that no pass is made to measure the files.
    is_declared: bool = field(default=False, kw_only=True)
    # The result of `content_digest`, and then that of `hash_samples` for each of `_samplings`.
    _hashes: list[str] = field(default_factory=list, kw_only=True)

    @classmethod
    def of(
        cls,
        originals: Files,
        codecs: Sequence[str | None],
        charset: str | None,
        declared_sizes: Ints | None = None,
    ) -> ExpandedFiles:
        copies = ShardCopies(originals, codecs, charset, sizes := originals.sizes.copy())
        sizes[copies.is_copy] = (
            UNKNOWN if declared_sizes is None else declared_sizes[copies.is_copy]
        )
        return cls(
            _ExpandedStore(copies),
            *(originals.prefix, originals.names, sizes, originals.stamps),
            index_store=originals.index_store,
            is_declared=declared_sizes is not None,
        )

    @property
    def copies(self) -> ShardCopies:
        return self.store.copies

    @property
    def originals(self) -> Files:
        return self.copies.originals

    @property
    def expanded(self) -> NDArray[np.bool_]:
        return self.copies.is_copy

    def size(self, number: int) -> int:
        if self.sizes[number] == UNKNOWN:
            self.open(number).close()
        return int(self.sizes[number])

    def read_head(self, number: int, size: int = 1 << 16) -> bytes:
        return (self.copies if self.expanded[number] else self.originals).read_head(number, size)

    def take(self, numbers: Iterable[int]) -> Files:
        copies, chosen = self.copies, np.fromiter(numbers, np.int64)
        codecs = [copies.codecs[number] for number in chosen.tolist()]
        parts = self.is_declared, self.sizes[chosen], copies.checksums[chosen]
        return _restore(self.originals.take(chosen), codecs, copies.charset, *parts, [])

    def __reduce__(self) -> tuple[Any, ...]:
        copies = self.copies
        parts = self.is_declared, self.sizes, copies.checksums, self._hashes
        return _restore, (self.originals, copies.codecs, copies.charset, *parts)

    def path_digest(self) -> str:
        conversion = repr((_MEASUREMENTS_VERSION, self.copies.charset, [*self.copies.codecs]))
        return digest(self.originals.path_digest().encode(), conversion.encode())

    def version_digest(self) -> str:
        return self.originals.version_digest()

    def content_digest(self) -> str:
        if self.is_declared:
            return self.originals.content_digest()
        return self._hashes[0] if self._hashes else super().content_digest()

    def _samplings(self) -> list[tuple[int, int]]:
        size = int(self.sizes.sum())
        return [sampling_of(len(self), size, total) for total in (TOTAL_BYTES, SOURCE_BYTES)]

    def known_hash(self, share: int, pieces: int) -> str | None:
        """Returns the result of `hash_samples`, if it was computed when the files were indexed."""
        return dict(zip(self._samplings(), self._hashes[1:], strict=False)).get((share, pieces))

    def expand_in_turn(self) -> Iterator[int]:
        """Yields the files' numbers for a sequential scan, and expands the next ones on threads."""
        copies, threads = self.copies, scan_threads(self.originals.remote)
        window, next_number = cache_limit() * _AHEAD_FRACTION, 0
        with stopping_pool(threads, "stoker-expand") as pool:
            for number in range(len(self)):
                self.size(number)  # The first file's size is the basis of the estimates.
                next_number, stop = max(next_number, number + 1), number + 1 + 2 * threads
                ahead = sum(map(copies.estimate, range(number + 1, next_number)))
                while next_number < min(stop, len(self)):
                    if (ahead := ahead + copies.estimate(next_number)) > window:
                        break
                    if self.expanded[next_number]:
                        pool.submit(copies.prepare, next_number)
                    next_number += 1
                yield number

    def measure(self, number: int, copy: BinaryIO, file_count: int) -> dict[str, Any]:
        """Returns what `adopt` needs to know of one open file, in a list of `file_count` files."""
        sizes = self.sizes[number : number + 1]
        sampled = sampled_extents(sizes, *sampling_of(file_count, TOTAL_BYTES + 1, TOTAL_BYTES))
        _, starts, lengths = np.concatenate([sampled, digested_extents(sizes * 0, sizes)], axis=1)
        if lengths.sum() > max(sizes[0] * _MAX_SAMPLED_FRACTION, _SMALL_SAMPLE_BYTES):
            starts, lengths = starts[:0], lengths[:0]
        ranges = [*zip(starts.tolist(), lengths.tolist(), strict=True)]
        samples = b"".join(os.pread(copy.fileno(), length, start) for start, length in ranges)
        return {
            "size": int(sizes[0]),
            "checksum": int(self.copies.checksums[number]),
            "ranges": ranges,
            "samples": np.frombuffer(samples, np.uint8),
        }

    def adopt(
        self, number: int, size: int, checksum: int, ranges: list[list[int]], samples: Bytes
    ) -> None:
        """Takes a result of `measure`, so that the file need not be expanded here."""
        if self.sizes[number] == UNKNOWN:
            self.copies.checksums[number], self.sizes[number] = checksum, size
            offsets = offsets_of([length for _, length in ranges])[:-1].tolist()
            kept = {
                (start, length): samples[offset : offset + length].tobytes()
                for (start, length), offset in zip(ranges, offsets, strict=True)
            }
            self.store.samples.keep(number, kept)

    def measurements(self) -> Bytes:
        """Returns the plain sizes and the checksums as little-endian i64, and then the hashes."""
        if (self.sizes == UNKNOWN).any():
            for number in self.expand_in_turn():
                self.size(number)
        if not (self._hashes or self.is_declared):
            hashes = [hash_samples(self, *sampling) for sampling in self._samplings()]
            self._hashes[:] = self.content_digest(), *hashes
            self.store.samples.clear()
        self.copies.bytes_read = 0  # The reads of indexing say nothing about the user's order.
        checksums = self.copies.checksums * (not self.is_declared)
        numbers = np.concatenate([self.sizes, checksums]).astype("<i8")
        return np.frombuffer(numbers.tobytes() + " ".join(self._hashes).encode(), np.uint8)

    def load_measurements(self, data: Bytes) -> None:
        """Takes the sizes, the checksums and the hashes from a result of `measurements`."""
        if not (self._hashes or self.is_declared):
            split = 16 * len(self)
            self.sizes[:], self.copies.checksums[:] = data[:split].view("<i8").reshape(2, -1)
            self._hashes[:] = data[split:].tobytes().decode().split()
            self.store.samples.clear()


def _restore(
    originals: Files,
    codecs: Sequence[str | None],
    charset: str | None,
    is_declared: bool,
    sizes: Ints,
    checksums: Ints,
    hashes: list[str],
) -> ExpandedFiles:
    """Creates files that have been measured, in a process that may have another cache."""
    files = ExpandedFiles.of(originals, codecs, charset, sizes if is_declared else None)
    files.sizes[:], files.copies.checksums[:], files._hashes[:] = sizes, checksums, hashes
    return files
