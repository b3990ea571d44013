"""Expands compressed files into the cache when they are needed, and reads ranges of the copies."""

from __future__ import annotations

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from stoker import _native, memory
from stoker.columns import Blobs, Bytes, Ints, groups, offsets_of, take
from stoker.errors import DataError, StorageError
from stoker.runtime import Runtime
from stoker.storage.blocks import BLOCK_CACHE
from stoker.storage.cache import cache_limit
from stoker.storage.copies import CachedCopy, CopyRecord, copies_folder
from stoker.storage.decompression import ExpansionLimit, plain_chunks
from stoker.storage.files import Extents, Files, digest
from stoker.storage.ledger import RELEASERS, cache_config, is_half_full, mark_used, record_path
from stoker.storage.local import LOCAL, changed_error, read_in_pieces

log = logging.getLogger("stoker")

UNKNOWN = -1  # The size of a file that has not been expanded yet.
# Files are assumed to expand by less than this until the first has been measured.
_CAUTIOUS_RATIO = 100
# A copy's use is recorded once in the time that it takes to write the whole cache at this rate.
_MARK_BYTES_PER_SECOND, _MAX_MARK_SECONDS = 50e9, 10.0
_MAX_ATTEMPTS = 8
# A warning is due once a file was expanded this often, and all expansions were so many times the
# bytes that were read.
_WASTEFUL_EXPANSIONS, _WASTEFUL_FACTOR = 4, 20


class ShardCopies:
    """The plain copies of a list of files. Any of them can be evicted, and is then written again.

    `sizes` and `checksums` are filled in when a file is first expanded, unless an index has
    supplied them, and `on_measured` then receives the open copy. Every later copy must match them.
    """

    def __init__(
        self, originals: Files, codecs: Sequence[str | None], charset: str | None, sizes: Ints
    ) -> None:
        self.originals, self.codecs, self.charset = originals, codecs, charset
        self.is_copy = np.array([bool(codec or charset) for codec in codecs], bool)
        self.sizes, self.checksums = sizes, np.zeros_like(sizes)
        self.on_measured: Callable[[int, BinaryIO], object] = lambda number, file: None
        self._folder, self._limit = copies_folder(), ExpansionLimit(originals)
        # A copy's name is filled in when it is first opened. It is two digests and a hyphen.
        self._names = np.zeros((len(sizes), 65), np.uint8)
        names = Blobs.packed(self._names.reshape(-1), np.arange(len(sizes) + 1) * 65)
        self._files = Files(LOCAL, os.fsencode(f"{self._folder}/"), names, sizes, self.checksums)
        self._signatures = np.zeros_like(sizes)  # This is 0 for a copy that was never opened.
        self._marked_at, self._config = np.zeros(len(sizes)), cache_config()
        self._mark_seconds = min(cache_limit() / _MARK_BYTES_PER_SECOND, _MAX_MARK_SECONDS)
        self._ratio, self._first_lock = 0.0, threading.Lock()
        self._may_be_mapped = self._has_warned = False
        self._expansions, self.bytes_read = np.zeros_like(sizes), 0

    def _copy(self, number: int) -> CachedCopy:
        files, path = self.originals, self.originals.path(number)
        key = digest(os.fsencode(path), f"{self.codecs[number]} {self.charset}".encode())
        version = digest(files.sizes[number].tobytes(), files.stamps[number].tobytes())
        return CachedCopy(self._folder, key, version, path if path[0] == "/" else None)

    def estimate(self, number: int) -> int:
        """Returns a file's plain size, or an estimate from the files that were measured."""
        if (size := int(self.sizes[number])) != UNKNOWN:
            return size
        return int(self.originals.sizes[number] * self._ratio * 1.05)

    def cautious_estimate(self, number: int) -> int:
        """Like `estimate`, but high while no file has been measured."""
        return self.estimate(number) or int(self.originals.sizes[number]) * _CAUTIOUS_RATIO

    def open(self, number: int) -> BinaryIO:
        """Opens a file's copy, which is written if need be. It is not evicted while it is open."""
        # Where the cache could be too small for them, unknown files wait until one is measured.
        is_blind = not self._ratio and self.sizes[number] == UNKNOWN
        if is_blind and self.originals.sizes.sum() * _CAUTIOUS_RATIO > cache_limit():
            with self._first_lock:
                if not self._ratio:
                    return self._open(number)
        return self._open(number)

    def _open(self, number: int) -> BinaryIO:
        def check(consumed: int, written: int) -> None:
            if not self.checksums[number]:
                self._limit.check(number, consumed, written)

        def write(target: BinaryIO) -> None:
            self._count_expansion(number)
            known_size = int(self.sizes[number])
            chunks = plain_chunks(self.originals, number, self.codecs[number], self.charset, check)
            with closing(chunks):
                for chunk in chunks:
                    target.write(chunk)
                    if UNKNOWN != known_size < target.tell():
                        raise self._mismatch(number)

        file, record = self._copy(number).open(write, self.estimate(number))
        try:
            self._accept(number, file, record)
        except BaseException:
            file.close()
            raise
        return file

    def _count_expansion(self, number: int) -> None:
        self._expansions[number] += 1
        if (
            self._has_warned
            or self._may_be_mapped
            or self._expansions[number] < _WASTEFUL_EXPANSIONS
        ):
            return
        if self._expansions @ self.sizes > _WASTEFUL_FACTOR * self.bytes_read:
            self._has_warned = True
            log.warning(
                "%s and the other compressed files are expanded again and again, because their "
                "%s plain bytes do not stay in the cache. Raise STOKER_CACHE_SIZE, or read them in "
                "order or with the default lanes.",
                *(self.originals.label(number), f"{self.sizes.sum():,}"),
            )

    def _accept(self, number: int, file: BinaryIO, record: CopyRecord) -> None:
        size, stored_size = self.sizes[number], int(self.originals.sizes[number])
        if size not in (UNKNOWN, record.size) or self.checksums[number] not in (0, record.checksum):
            raise self._mismatch(number)
        # A copy that was removed when another file passed the limit is not kept a second time.
        if not self.checksums[number] or self._limit.is_exceeded:
            self._limit.check(number, stored_size, record.size, file.name)
        if not self.checksums[number]:
            if size == UNKNOWN:
                self.on_measured(number, file)
            self.sizes[number], self.checksums[number] = record.size, record.checksum
            # The estimate follows a larger ratio at once, and a smaller one gradually.
            ratio = record.size / max(stored_size, 1)
            self._ratio = max(ratio, (3 * self._ratio + ratio) / 4)
        if self._may_be_mapped and self._signatures[number] not in (0, record.signature):
            BLOCK_CACHE.evict_all()  # Cached blocks may be views of a damaged copy.
        self._names[number] = np.frombuffer(record.name.encode(), np.uint8)
        self._signatures[number], self._marked_at[number] = record.signature, time.monotonic()

    def _mismatch(self, number: int) -> Exception:
        if self.checksums[number]:
            return changed_error(self.originals, number)
        return DataError(
            f"{self.originals.label(number)} does not expand to the {self.sizes[number]:,} bytes "
            "that its dataset lists. Copy the dataset again."
        )

    def path(self, number: int) -> str:
        """Returns the path of a file's copy, which may be evicted unless the caller has it open."""
        self._may_be_mapped = True
        # Cached blocks may be maps of copies, which cannot be evicted until they are dropped.
        RELEASERS.add(BLOCK_CACHE.evict_all)
        if self._are_present(numbers := np.array([number]))[0]:
            self._mark_used(numbers)
        else:
            self.open(number).close()
        return self._files.path(number)

    def prepare(self, number: int) -> None:
        """Expands a file that will be read soon. A failure is left for that read to report."""
        with suppress(Exception):
            self.open(number).close()

    def read_head(self, number: int, size: int) -> bytes:
        """Returns up to `size` bytes from the start of a file, without expanding the rest."""
        if found := self._copy(number).open_existing():
            with found[0] as file:
                return file.read(size)
        head, codec, check = bytearray(), self.codecs[number], partial(self._limit.check, number)
        with closing(
            plain_chunks(self.originals, number, codec, self.charset, check, size)
        ) as chunks:
            while len(head) < size and (chunk := next(chunks, None)) is not None:
                head += chunk
        return bytes(head[:size])

    def read(self, extents: Extents, runtime: Runtime) -> Bytes:
        """Returns the bytes of ranges of the copies, concatenated."""
        self.bytes_read += int(extents.lengths.sum())
        if self._signatures[extents.numbers].all():
            with suppress(_CopyChangedError):
                out = read_in_pieces(extents, runtime, self._read_into)
                self._mark_used(extents.numbers)
                return out
        return self._expand_and_read(extents, runtime)

    def _read_into(self, extents: Extents, out: Bytes) -> None:
        if _native.read_ranges(self._files, *extents, out, self._signatures):
            raise _CopyChangedError

    def _expand_and_read(self, extents: Extents, runtime: Runtime) -> Bytes:
        """Reads each missing copy as soon as it is written, so they need not fit in the cache."""
        numbers, _, lengths = extents
        offsets = offsets_of(lengths)
        out = memory.empty((offsets[-1],), np.uint8)

        def read_ranges(indices: Ints) -> None:
            chosen = Extents(*(array[indices] for array in extents))
            if indices[-1] - indices[0] == len(indices) - 1:
                self._read_into(chosen, out[offsets[indices[0]] : offsets[indices[-1] + 1]])
                return
            self._read_into(chosen, data := np.empty(chosen.lengths.sum(), np.uint8))
            _scatter(data, chosen.lengths, out, offsets[indices])

        distinct, positions = np.unique(numbers, return_inverse=True)
        is_done = self._are_present(distinct)[positions]
        if is_done.any():
            try:
                self._mark_used(numbers[is_done])
                read_ranges(np.flatnonzero(is_done))
            except _CopyChangedError:
                is_done[:] = False
        pending = np.flatnonzero(~is_done)
        missing = list(groups(numbers[pending]))
        # Threads that need the same files start at different ones, rather than wait for each other.
        first = random.SystemRandom().randrange(len(missing) or 1)
        missing = missing[first:] + missing[:first]

        def read_files(start: int, stop: int) -> None:
            for number, indices in missing[start:stop]:
                self._read_pinned(number, partial(read_ranges, pending[indices]))

        runtime.spread(len(missing), read_files)
        return out

    def _read_pinned(self, number: int, read: Callable[[], None]) -> None:
        for _ in range(_MAX_ATTEMPTS):
            # The read still fails if the cache is cleared or damaged at this moment.
            with self.open(number), suppress(_CopyChangedError):
                return read()
        raise StorageError(
            f"The expanded copy of {self.originals.label(number)} in {self._folder} cannot be read "
            "back. Set STOKER_CACHE to another folder."
        )

    def _are_present(self, numbers: Ints) -> NDArray[np.bool_]:
        """Returns a mask of the copies that are unchanged since this process last opened them."""
        names = take(self._files.names, numbers)
        expected = self._signatures[numbers]
        return (_native.file_signatures(self._files.prefix, names)[0] == expected) & (expected != 0)

    def _mark_used(self, numbers: Ints) -> None:
        now = time.monotonic()
        overdue = numbers[self._marked_at[numbers] < now - self._mark_seconds]
        if len(overdue):
            self._marked_at[overdue] = now
            # Marking is not free, and the times matter only once entries are evicted.
            for number in np.unique(overdue).tolist() if is_half_full(self._config) else ():
                mark_used(record_path(self._files.path(number)))


class _CopyChangedError(Exception):
    """A copy was evicted, replaced or damaged since this process last opened it."""


def _scatter(data: Bytes, lengths: Ints, out: Bytes, starts: Ints) -> None:
    """Copies consecutive pieces of `data` to these offsets in `out`."""
    source, target, position = data.data, out.data, 0
    for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
        target[start : start + length] = source[position : (position := position + length)]
