"""Reads objects through the machine's cache of chunks."""

from __future__ import annotations

import io
import logging
import os
import shutil
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from stoker import _native
from stoker.columns import Bytes, Ints, offsets_of, runs
from stoker.runtime import Runtime
from stoker.storage.cache import cache_limit, cache_root
from stoker.storage.copies import cached_copy_path
from stoker.storage.files import Extents, Files, digest
from stoker.storage.ledger import cache_config
from stoker.storage.mixed import is_local, remote_store_of
from stoker.storage.reader import RangeReader
from stoker.storage.remote import connection
from stoker.storage.remote.protocol import (
    CHUNK,
    CHUNKS_PER_REQUEST,
    RemoteObject,
    chunk_name,
)
from stoker.storage.remote.stream import open_stream

log = logging.getLogger("stoker")

# Downloading a gap of up to this many bytes or chunks is cheaper than making another request.
_GAP_BYTES = 64 << 10
_GAP_CHUNKS = 3
# `Prefetch` remembers this many chunks, so that it does not request them again.
_MAX_RECENT_CHUNKS = 4096
# An open file prefetches this multiple of the bytes that it has read sequentially, up to a limit.
_READ_AHEAD_FACTOR = 16
_MAX_READ_AHEAD_BYTES = 64 << 20


def _split_into_chunks(extents: Extents) -> tuple[Ints, Ints, Ints, Ints]:
    """Splits ranges at chunk boundaries. Returns each piece's file, chunk, offset and length."""
    numbers, starts, lengths = extents
    first_chunks = starts // CHUNK
    counts = np.where(lengths > 0, (starts + lengths - 1) // CHUNK - first_chunks + 1, 0)
    chunks, range_of_piece = runs(first_chunks, counts), np.repeat(np.arange(len(counts)), counts)
    offsets = np.maximum(starts[range_of_piece] - chunks * CHUNK, 0)
    stops = np.minimum((starts + lengths)[range_of_piece] - chunks * CHUNK, CHUNK)
    return numbers[range_of_piece], chunks, offsets, stops - offsets


def public_url(url: str) -> str:
    """Removes the query, which may be a signature, from a web address that a table holds."""
    return url.partition("?")[0] if url.startswith("http") else url


@dataclass(frozen=True, eq=False)
class RemoteStore:
    """The `Store` for URLs. The fetcher downloads chunks, and this reads them from the cache."""

    options: bytes = field(repr=False)  # The pickled `storage_options`.
    # Maps a URL to the address to request, where that has credentials or a pinned commit.
    addresses: dict[str, str] = field(repr=False, default_factory=dict)
    # Maps the start of a URL to the start of its address, so that a file which was not listed is
    # read with the same login or commit. The value is None if each file has its own signed URL.
    roots: dict[str, str | None] = field(repr=False, default_factory=dict)

    remote = True

    def target(self, files: Files, number: int) -> RemoteObject:
        url = files.path(number)
        size, stamp = int(files.sizes[number]), int(files.stamps[number])
        return RemoteObject(public_url(url), size, stamp, self.address(url))

    def address(self, url: str) -> str:
        """Returns the URL to request, which may hold credentials or a pinned commit."""
        return self._address(url) or url

    def _address(self, url: str) -> str | None:
        if url in self.addresses:
            return self.addresses[url]
        for root, address_root in self.roots.items():
            if url.startswith(root):
                return address_root and address_root + url.removeprefix(root)
        return url

    def find(self, url: str) -> tuple[str, int, int] | None:
        """Returns the URL, size and stamp of one object, or None if it does not exist."""
        address = self._address(url)
        target = connection.call("find", self.options, url, address) if address else None
        return target and target[:3]

    def read(
        self, files: Files, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime
    ) -> Bytes:
        extents = Extents(numbers, starts, lengths)
        if (data := _read_cached(files, extents)) is not None:
            return data
        chunk_files, chunks, _, _ = _split_into_chunks(extents)
        spans = self.spans(files, *_distinct(chunk_files, chunks)[:2])
        write_error = connection.call("cache_chunks", self.options, cache_config(), spans)
        if write_error:
            log.warning("Reading past the cache in %s: %s.", cache_root(), write_error)
        return self.peek(files, *extents)

    def peek(self, files: Files, numbers: Ints, starts: Ints, lengths: Ints) -> Bytes:
        """Reads from the cache if it has all the ranges, and otherwise bypasses it."""
        if (data := _read_cached(files, Extents(numbers, starts, lengths))) is not None:
            return data
        offsets = offsets_of(lengths)
        out = np.empty(offsets[-1], np.uint8)
        spans: list[list[int]] = []  # Each request's file number, start and stop.
        locations = []  # Each range's index, span, offset in that span, and length.
        for index in np.lexsort((starts, numbers)).tolist():
            number, start, length = int(numbers[index]), int(starts[index]), int(lengths[index])
            if length:
                if not spans or spans[-1][0] != number or start > spans[-1][2] + _GAP_BYTES:
                    spans.append([number, start, start])
                spans[-1][2] = max(spans[-1][2], start + length)
                locations.append((index, len(spans) - 1, start - spans[-1][1], length))
        requests = [(self.target(files, number), start, stop) for number, start, stop in spans]
        downloaded = connection.call("read_uncached", self.options, requests)
        for index, span, offset, length in locations:
            data = np.frombuffer(downloaded[span], np.uint8, length, offset)
            out[offsets[index] :][:length] = data
        return out

    def spans(
        self, files: Files, numbers: Ints, chunks: Ints, gap: int = 0
    ) -> list[tuple[RemoteObject, int, int]]:
        """Groups sorted chunks into runs, each of which is downloaded in one request."""
        chunk_runs: list[list[int]] = []
        for number, chunk in zip(numbers.tolist(), chunks.tolist(), strict=True):
            last_number, first, stop = chunk_runs[-1] if chunk_runs else (-1, 0, 0)
            if last_number == number and chunk <= stop + gap and chunk < first + CHUNKS_PER_REQUEST:
                chunk_runs[-1][2] = chunk + 1
            else:
                chunk_runs.append([number, chunk, chunk + 1])
        return [(self.target(files, number), first, stop) for number, first, stop in chunk_runs]

    def open(self, files: Files, number: int) -> BinaryIO:
        return io.BufferedReader(_ReadAheadReader(files, number), 64 << 10)

    def local_path(self, files: Files, number: int) -> str:
        def write(copy: BinaryIO) -> None:
            with open_stream(self.options, target) as source:
                shutil.copyfileobj(source, copy, CHUNK)

        target = self.target(files, number)
        version = digest(chunk_name(target, 0).encode())
        key = digest(b"remote", os.fsencode(target.url))
        return str(cached_copy_path(key, version, write, target.size))


class Prefetch:
    """Starts downloads of bytes that will be read soon. It never waits, and ignores failures."""

    def __init__(self) -> None:
        self._connection: connection.Connection | None = None
        self._recent = np.empty(0, np.int64)

    def request(self, files: Files, extents: Extents) -> tuple[int, int]:
        """Requests the chunks that were not requested recently. Returns their bytes and count."""
        if not isinstance(store := remote_store_of(files.store), RemoteStore):
            return 0, 0
        extents = Extents(*(np.asarray(part, np.int64) for part in extents))
        numbers, chunks, _, _ = _split_into_chunks(extents)
        numbers, chunks, _ = _distinct(numbers, chunks)
        keys = files.stamps[numbers] + chunks  # Stamps are hashes, so these rarely collide.
        is_new = ~(is_local(files, numbers) | np.isin(keys, self._recent))
        self._recent = np.append(self._recent, keys[is_new])[-_MAX_RECENT_CHUNKS:]
        numbers, chunks = numbers[is_new], chunks[is_new]
        if len(chunks):
            self._send(store.options, store.spans(files, numbers, chunks, _GAP_CHUNKS))
        return int(_chunk_sizes(files, numbers, chunks).sum()), len(chunks)

    def _send(self, options: bytes, spans: list[tuple[RemoteObject, int, int]]) -> None:
        self._connection = self._connection or connection.Connection()
        try:
            self._connection.send("prefetch_chunks", options, cache_config(), spans)
        except BaseException as error:
            self.close()  # Part of a message may have been sent.
            if not isinstance(error, ConnectionError):
                raise

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


class _ReadAheadReader(RangeReader):
    """A stream that prefetches further ahead the longer it is read sequentially."""

    def __init__(self, files: Files, number: int) -> None:
        super().__init__(files, number)
        self._prefetch = Prefetch()
        self._max_distance = min(_MAX_READ_AHEAD_BYTES, cache_limit() // 64)
        self._run_start = self._run_stop = self._requested_until = 0

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, self._position + len(buffer)
        if not self._run_start <= start <= self._run_stop + CHUNK:
            self._run_start = self._requested_until = start
        self._run_stop = stop
        distance = min(_READ_AHEAD_FACTOR * (start - self._run_start), self._max_distance)
        ahead_start, ahead_stop = max(self._requested_until, stop), min(stop + distance, self._size)
        # The next request is made once half of the prefetched distance has been read.
        if ahead_start < ahead_stop and ahead_start - stop <= distance // 2:
            self._requested_until = ahead_stop + -ahead_stop % CHUNK
            ahead = Extents(
                self._number, np.array([ahead_start]), np.array([ahead_stop - ahead_start])
            )
            self._prefetch.request(self._files, ahead)
        return super().readinto(buffer)

    def close(self) -> None:
        self._prefetch.close()
        super().close()


def _distinct(numbers: Ints, chunks: Ints) -> tuple[Ints, Ints, Ints]:
    """Returns the distinct chunks in order, and each given chunk's position among them."""
    keys, positions = np.unique(numbers << 32 | chunks, return_inverse=True)
    return keys >> 32, keys & 0xFFFFFFFF, positions


def _read_cached(files: Files, extents: Extents) -> Bytes | None:
    """Returns the ranges if all are cached and intact. A damaged chunk is removed."""
    numbers, chunks, offsets, lengths = _split_into_chunks(extents)
    numbers, chunks, positions = _distinct(numbers, chunks)
    out = np.empty(lengths.sum(), np.uint8)
    # This is `chunk_name` for many chunks at once.
    keys = np.stack([files.stamps[numbers], files.sizes[numbers], chunks], axis=1).astype(">i8")
    stored = cache_config().folder, keys.tobytes().hex(), _chunk_sizes(files, numbers, chunks)
    return out if _native.read_chunks(stored, positions, offsets, lengths, out) else None


def _chunk_sizes(files: Files, numbers: Ints, chunks: Ints) -> Ints:
    return np.minimum(files.sizes[numbers] - chunks * CHUNK, CHUNK)
