"""Reads objects through the machine's cache of chunks."""

from __future__ import annotations

import binascii
import contextlib
import io
import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import BinaryIO

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Bytes, Ints, offsets_of, runs
from stoker.runtime import Runtime
from stoker.storage.cache import cache_limit, cache_root, locked, replacing
from stoker.storage.files import Extents, Files
from stoker.storage.local import LOCAL
from stoker.storage.mixed import far_store, is_local
from stoker.storage.remote import link
from stoker.storage.remote.reader import Reader
from stoker.storage.remote.terms import (
    CHUNK,
    CHUNKS_A_REQUEST,
    WHOLE_NS,
    Space,
    Target,
    chunk_name,
)

log = logging.getLogger("stoker")

# Reading through a gap this small is cheaper than another request.
_GAP_BYTES = 64 << 10
_GAP_CHUNKS = 3


def space() -> Space:
    return Space(str(cache_root() / "chunks-v1"), cache_limit())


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
    addresses: Mapping[str, str] = field(repr=False, default_factory=dict)

    remote = True

    def target(self, files: Files, number: int) -> Target:
        url = files.path(number)
        size, stamp = int(files.sizes[number]), int(files.stamps[number])
        return Target(url, size, stamp, self.addresses.get(url, url))

    def read(
        self, files: Files, numbers: Ints, starts: Ints, lengths: Ints, runtime: Runtime
    ) -> Bytes:
        owners, chunks, begins, sizes = cut(Extents(numbers, starts, lengths))
        keys, which = np.unique(owners << 32 | chunks, return_inverse=True)
        owners, chunks = keys >> 32, keys & 0xFFFFFFFF
        cached = _chunk_files(files, owners, chunks)
        out = np.empty(sizes.sum(), np.uint8)
        if _native.read_ranges(cached, which, begins, sizes, out) is None:
            return out
        if trouble := link.call("keep", self.options, space(), self.spans(files, owners, chunks)):
            log.warning("Reading past the cache in %s: %s.", cache_root(), trouble)
        if _native.read_ranges(cached, which, begins, sizes, out) is None:
            return out
        return self.peek(files, numbers, starts, lengths)

    def peek(self, files: Files, numbers: Ints, starts: Ints, lengths: Ints) -> Bytes:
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
        got = link.call("get", self.options, wanted)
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
        return io.BufferedReader(Reader(files, number, Prefetch()), 64 << 10)

    def local_path(self, files: Files, number: int) -> str:
        name = chunk_name(self.target(files, number), 0) + os.path.splitext(files.name(number))[1]
        path = cache_root() / "expanded" / name
        with locked(path):
            if not path.exists():
                with self.open(files, number) as source, replacing(path) as copy:
                    shutil.copyfileobj(source, copy, CHUNK)
        return str(path)


class Prefetch:
    """Asks for bytes that will be read soon. It never waits for them, and never fails."""

    def __init__(self) -> None:
        self._line: link.Line | None = None
        self._asked: list[Ints] = []

    def ask(self, files: Files, extents: Extents) -> tuple[int, int]:
        """Returns the bytes and the number of chunks that were not asked for lately."""
        if not isinstance(store := far_store(files.store), RemoteStore):
            return 0, 0
        numbers, chunks, _, _ = cut(Extents(*(np.asarray(part, np.int64) for part in extents)))
        keys = np.unique((numbers << 32 | chunks)[~is_local(files, numbers)])
        names = files.stamps[keys >> 32] + (keys & 0xFFFFFFFF)
        keys = keys[~np.isin(names, np.concatenate([names[:0], *self._asked]))]
        self._asked = [*self._asked[-3:], names]
        numbers, chunks = keys >> 32, keys & 0xFFFFFFFF
        if len(keys):
            self._send(store.options, store.spans(files, numbers, chunks, _GAP_CHUNKS))
        return int(_chunk_sizes(files, numbers, chunks).sum()), len(keys)

    def _send(self, options: bytes, spans: list[tuple[Target, int, int]]) -> None:
        self._line = self._line or link.Line()
        with contextlib.suppress(OSError):
            return self._line.send("keep_ahead", options, space(), spans)
        self.close()

    def close(self) -> None:
        if self._line is not None:
            self._line.close()
            self._line = None


def _chunk_sizes(files: Files, numbers: Ints, chunks: Ints) -> Ints:
    return np.minimum(files.sizes[numbers] - chunks * CHUNK, CHUNK)


def _chunk_files(files: Files, numbers: Ints, chunks: Ints) -> Files:
    """The files that hold these chunks if they are cached; `chunk_name` for many at once."""
    keys = np.stack([files.stamps[numbers], files.sizes[numbers], chunks], axis=1).astype(">i8")
    text = np.frombuffer(binascii.hexlify(keys.tobytes()), np.uint8)
    names = Blobs.packed(text, np.arange(len(keys) + 1) * 48)
    folder = os.fsencode(space().folder + "/")
    sizes = _chunk_sizes(files, numbers, chunks)
    return Files(LOCAL, folder, names, sizes, np.full(len(keys), WHOLE_NS))
