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
from stoker.storage.copies import expanded
from stoker.storage.files import Extents, Files, digest
from stoker.storage.mixed import is_local, remote_store_of
from stoker.storage.reader import Reader
from stoker.storage.remote import connection
from stoker.storage.remote.protocol import (
    CHUNK,
    CHUNK_FOLDER,
    CHUNKS_A_REQUEST,
    Space,
    Target,
    chunk_name,
)

log = logging.getLogger("stoker")

# Reading through a gap this small is cheaper than another request.
_GAP_BYTES = 64 << 10
_GAP_CHUNKS = 3
_REMEMBERED = 4096
_EAGERNESS = 16
_FARTHEST = 64 << 20


def space() -> Space:
    limit = cache_limit()
    spare = 0 if os.environ.get("STOKER_CACHE_SIZE") else limit // 10
    return Space(str(cache_root() / CHUNK_FOLDER), limit, spare)


def cut(extents: Extents) -> tuple[Ints, Ints, Ints, Ints]:
    """The ranges cut at the chunks' edges: each piece's file, chunk, offset in it, and length."""
    numbers, starts, lengths = extents
    first = starts // CHUNK
    counts = np.where(lengths > 0, (starts + lengths - 1) // CHUNK - first + 1, 0)
    chunks, owners = runs(first, counts), np.repeat(np.arange(len(counts)), counts)
    begin = np.maximum(starts[owners] - chunks * CHUNK, 0)
    end = np.minimum((starts + lengths)[owners] - chunks * CHUNK, CHUNK)
    return numbers[owners], chunks, begin, end - begin


@dataclass(frozen=True, eq=False)
class RemoteStore:
    options: bytes = field(repr=False)  # The pickled `storage_options`.
    # Where objects are fetched from, if not from their URL.
    addresses: dict[str, str] = field(repr=False, default_factory=dict)
    # The same for the start of a URL, so that a file which was not listed is read with the login,
    # or at the commit, of those that were. It is None where each file has its own signature.
    roots: dict[str, str | None] = field(repr=False, default_factory=dict)

    remote = True

    def target(self, files: Files, number: int) -> Target:
        url = files.path(number)
        size, stamp = int(files.sizes[number]), int(files.stamps[number])
        return Target(url, size, stamp, self._address(url) or url)

    def _address(self, url: str) -> str | None:
        if url in self.addresses:
            return self.addresses[url]
        for root, start in self.roots.items():
            if url.startswith(root):
                return start and start + url.removeprefix(root)
        return url

    def find(self, url: str) -> tuple[str, int, int] | None:
        """URL, size and stamp of one object."""
        address = self._address(url)
        target = connection.call("find", self.options, url, address) if address else None
        return target and target[:3]

    def read(
        self, files: Files, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime
    ) -> Bytes:
        extents = Extents(numbers, starts, lengths)
        if (data := _cached(files, extents)) is not None:
            return data
        spans = self.spans(files, *_distinct(*cut(extents)[:2])[:2])
        if trouble := connection.call("keep", self.options, space(), spans):
            log.warning("Reading past the cache in %s: %s.", cache_root(), trouble)
        return self.peek(files, *extents)

    def peek(self, files: Files, numbers: Ints, starts: Ints, lengths: Ints) -> Bytes:
        """From the cache if all is there, and else past it."""
        if (data := _cached(files, Extents(numbers, starts, lengths))) is not None:
            return data
        offsets = offsets_of(lengths)
        out = np.empty(offsets[-1], np.uint8)
        spans: list[list[int]] = []
        places = []
        for index in np.lexsort((starts, numbers)).tolist():
            number, start, length = int(numbers[index]), int(starts[index]), int(lengths[index])
            if length:
                if not spans or spans[-1][0] != number or start > spans[-1][2] + _GAP_BYTES:
                    spans.append([number, start, start])
                spans[-1][2] = max(spans[-1][2], start + length)
                places.append((index, len(spans) - 1, start - spans[-1][1], length))
        wanted = [(self.target(files, number), start, stop) for number, start, stop in spans]
        got = connection.call("get", self.options, wanted)
        for index, span, offset, length in places:
            out[offsets[index] :][:length] = np.frombuffer(got[span], np.uint8, length, offset)
        return out

    def spans(
        self, files: Files, numbers: Ints, chunks: Ints, gap: int = 0
    ) -> list[tuple[Target, int, int]]:
        """Sorted chunks as runs that each make one request."""
        found: list[list[int]] = []
        for number, chunk in zip(numbers.tolist(), chunks.tolist(), strict=True):
            owner, first, stop = found[-1] if found else (-1, 0, 0)
            if owner == number and chunk <= stop + gap and chunk < first + CHUNKS_A_REQUEST:
                found[-1][2] = chunk + 1
            else:
                found.append([number, chunk, chunk + 1])
        return [(self.target(files, number), first, stop) for number, first, stop in found]

    def open(self, files: Files, number: int) -> BinaryIO:
        return io.BufferedReader(_EagerReader(files, number), 64 << 10)

    def local_path(self, files: Files, number: int) -> str:
        def write(copy: BinaryIO) -> None:
            with self.open(files, number) as source:
                shutil.copyfileobj(source, copy, CHUNK)

        target = self.target(files, number)
        version = digest(chunk_name(target, 0).encode())
        return str(expanded(digest(b"remote", os.fsencode(target.url)), version, write))


class Prefetch:
    """Asks for bytes that will be read soon. It never waits for them, and never fails."""

    def __init__(self) -> None:
        self._line: connection.Line | None = None
        self._asked = np.empty(0, np.int64)

    def ask(self, files: Files, extents: Extents) -> tuple[int, int]:
        """Returns the bytes and the number of chunks that were not asked for lately."""
        if not isinstance(store := remote_store_of(files.store), RemoteStore):
            return 0, 0
        numbers, chunks, _, _ = cut(Extents(*(np.asarray(part, np.int64) for part in extents)))
        numbers, chunks, _ = _distinct(numbers, chunks)
        names = files.stamps[numbers] + chunks
        new = ~(is_local(files, numbers) | np.isin(names, self._asked))
        self._asked = np.append(self._asked, names[new])[-_REMEMBERED:]
        numbers, chunks = numbers[new], chunks[new]
        if len(chunks):
            self._send(store.options, store.spans(files, numbers, chunks, _GAP_CHUNKS))
        return int(_chunk_sizes(files, numbers, chunks).sum()), len(chunks)

    def _send(self, options: bytes, spans: list[tuple[Target, int, int]]) -> None:
        self._line = self._line or connection.Line()
        try:
            self._line.send("keep_ahead", options, space(), spans)
        except BaseException as error:
            self.close()  # Half a message may have been sent.
            if not isinstance(error, ConnectionError):
                raise

    def close(self) -> None:
        if self._line is not None:
            self._line.close()
            self._line = None


class _EagerReader(Reader):
    """The longer reading has moved steadily forward, the further ahead it downloads."""

    def __init__(self, files: Files, number: int) -> None:
        super().__init__(files, number)
        self._prefetch = Prefetch()
        self._farthest = min(_FARTHEST, cache_limit() // 64)
        self._run_start = self._run_stop = self._asked = 0

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, self._position + len(buffer)
        if not self._run_start <= start <= self._run_stop + CHUNK:
            self._run_start = self._asked = start
        self._run_stop = stop
        distance = min(_EAGERNESS * (start - self._run_start), self._farthest)
        first, last = max(self._asked, stop), min(stop + distance, self._size)
        if first < last and first - stop <= distance // 2:
            self._asked = last + -last % CHUNK
            ahead = Extents(self._number, np.array([first]), np.array([last - first]))
            self._prefetch.ask(self._files, ahead)
        return super().readinto(buffer)

    def close(self) -> None:
        self._prefetch.close()
        super().close()


def _distinct(numbers: Ints, chunks: Ints) -> tuple[Ints, Ints, Ints]:
    """The distinct chunks in order, and the place of each given one among them."""
    keys, which = np.unique(numbers << 32 | chunks, return_inverse=True)
    return keys >> 32, keys & 0xFFFFFFFF, which


def _cached(files: Files, extents: Extents) -> Bytes | None:
    """The ranges, if all are in the cache and sound. A damaged chunk is removed."""
    numbers, chunks, begins, sizes = cut(extents)
    numbers, chunks, which = _distinct(numbers, chunks)
    out = np.empty(sizes.sum(), np.uint8)
    # This is `chunk_name` for many chunks at once.
    keys = np.stack([files.stamps[numbers], files.sizes[numbers], chunks], axis=1).astype(">i8")
    stored = space().folder, keys.tobytes().hex(), _chunk_sizes(files, numbers, chunks)
    return out if _native.read_chunks(stored, which, begins, sizes, out) else None


def _chunk_sizes(files: Files, numbers: Ints, chunks: Ints) -> Ints:
    return np.minimum(files.sizes[numbers] - chunks * CHUNK, CHUNK)
