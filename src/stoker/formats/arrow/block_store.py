"""Keeps the decoded blocks of a table in memory or, if they do not fit, in the disk cache.

A shuffle has hundreds of blocks open at once, and takes a row from each in turn. Evicting one of
them to make room for another would decode it again for every row. A block therefore goes into
memory only in place of blocks that are no longer in use, and otherwise to the disk.
"""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from stoker import _native
from stoker.columns import Bytes, Column, Ints, groups
from stoker.errors import DataError, StokerError
from stoker.formats.arrow import row_files
from stoker.formats.arrow.chunks import Chunk, RowRuns, gather, has_objects, interleave
from stoker.formats.arrow.source import ArrowBlocks, distinct, part_of
from stoker.formats.resident import Missing
from stoker.runtime import INLINE, Runtime
from stoker.storage.blocks import BLOCK_CACHE, Evict, memory_limit
from stoker.storage.cache import cache_limit, cache_root
from stoker.storage.entries import remove_entry, write_entry
from stoker.storage.files import Files, digest
from stoker.storage.ledger import DECODED_FOLDER, mark_used

_BUFFER_OVERHEAD = 500  # The bytes of Python and Arrow objects for each buffer of a block.
_MAX_PREFETCH_BLOCKS = 64
# A finished block is removed once this many other rows of the table have been read. After the
# second number of rows, an unfinished block is left to be evicted.
_IDLE_ROWS, _ABANDONED_ROWS = 2048, 1 << 16
# Finished blocks stay in memory for the next epoch unless the table is this many times the limit.
# A sequential pass gains nothing from them once the table exceeds the limit at all.
_MAX_KEPT_MULTIPLE = 4
# In a sequential pass, a block is still open if it was used within this many requests.
_IDLE_REQUESTS = 16
# The files of open blocks are marked as used in the time that writing the whole cache at this rate
# would take, so they are never the next to be evicted.
_MARK_BYTES_PER_SECOND = 50e9
# Only rows of this size refer to the original file, because each reference costs a read.
_MIN_REFERRING_ROW_BYTES = 16 << 10


class DamagedBlockError(DataError):
    """A block cannot be decoded, which makes its rows bad samples."""


class Part(NamedTuple):
    """Consecutive decoded rows of a block."""

    chunks: list[Chunk]  # One for each field.
    rows: int
    nbytes: int  # The memory that they take.
    is_mapped: bool  # Whether most of their bytes are views of a memory map.

    @classmethod
    def of(cls, chunks: list[Chunk], rows: int, mapped: Bytes | None) -> Part:
        buffers = [buffer for chunk in chunks for buffer in chunk.buffers()]
        total = nbytes = sum(map(len, buffers))
        if mapped is not None:
            nbytes -= sum(len(buffer) for buffer in buffers if np.may_share_memory(buffer, mapped))
        return cls(chunks, rows, nbytes + len(buffers) * _BUFFER_OVERHEAD, 2 * nbytes < total)


class BlockDecoder(Protocol):
    """What a `BlockStore` needs of its source. `FileSource` documents the members."""

    files: Files
    token: str
    starts: Ints
    first_blocks: Ints
    schema: Any

    def block_sizes(self, numbers: Ints, fields: Sequence[str]) -> Ints: ...
    def byte_ranges(self, numbers: Ints, fields: Sequence[str]) -> tuple[Ints, Ints]: ...
    def decode_parts(self, number: int, fields: Sequence[str]) -> Generator[Part]: ...
    def mapped_paths(self, file: int) -> list[bytes]: ...


class BlockStore(ArrowBlocks):
    """The blocks of some fields of one source, in one process.

    The records of use only guide where a block is kept, so threads update them without a lock.
    """

    def __init__(self, source: BlockDecoder, fields: Sequence[str]) -> None:
        super().__init__(source.schema, source.starts, fields)
        self._source, self._fields = source, fields
        self.can_write = not any(has_objects(field.type) for field in self.schema_fields)
        self._key = repr((source.token, *fields))
        self._folder = f"{cache_root()}/{DECODED_FOLDER}"
        self._marked = np.zeros(len(source.starts) - 1)  # When each file was last marked as used.
        # The blocks that are removed after use, and whether each is on the disk.
        self._temporary: dict[int, bool] = {}
        # The blocks that stay in memory for the next epoch, unless an open block needs the room.
        self._lasting: dict[int, None] = {}

    def lacks(self, number: int) -> bool:
        return BLOCK_CACHE.lacks((self._key, number))

    def load(self, block: Missing, wait: bool) -> _native.Block | None:
        paths = self._source.mapped_paths(int(self._files_of(block.number)))
        load = partial(self._load, block, paths)
        return BLOCK_CACHE.get((self._key, block.number), load, wait, block.sequential)

    def load_after(self, block: Missing) -> None:
        start = block.number + 1
        sizes = self._sizes[start : start + _MAX_PREFETCH_BLOCKS]
        # These are the next blocks that need decoding, up to a quarter of the memory.
        numbers = start + np.flatnonzero((sizes > 0) & (np.cumsum(sizes) <= memory_limit() // 4))
        if (number := next(filter(self.lacks, numbers.tolist()), None)) is not None:
            with suppress(StokerError, MemoryError):  # The read that needs it reports the error.
                self.load(block._replace(number=number), wait=False)

    def memory_needed(self, blocks: Sequence[Missing]) -> int:
        # Outside a sequential pass, the blocks that do not fit in memory go to the disk.
        if len(blocks) == 1 or (self.can_write and not blocks[0].sequential):
            return 0
        return int(self._sizes[sorted(block.number for block in blocks)[:-1]].sum())

    def memory_groups(self, numbers: Ints) -> Ints:
        sizes = self._sizes[numbers]
        return (np.cumsum(sizes) - sizes) // max(memory_limit() // 2, 1)

    def _load(self, block: Missing, paths: list[bytes]) -> tuple[_native.Block, int]:
        """Returns a block for the cache, and the bytes of memory that it takes."""
        self._remove_finished()
        _, number, sequential, request_rows = block
        (served,), (idle_rows,) = self.table.uses(np.array([number]))
        unfinished = 0 < served < self._row_count(number)
        evict: Evict = "any" if sequential else "idle"
        if unfinished and not (sequential and idle_rows > _IDLE_REQUESTS * request_rows):
            evict = "none"  # The block was evicted while it was open, so memory is short.
        self.table.set_use(number, served if evict == "none" else 0)
        size, max_size = self._size(number), memory_limit() // 2
        on_disk = _native.Block([]), _BUFFER_OVERHEAD
        skips_memory = self.can_write and size > max_size
        if skips_memory or (self.can_write and evict != "any" and self._total_bytes > max_size):
            if os.path.exists(self._path(number)):
                return on_disk
            skips_memory = skips_memory or self._original_range(number) is not None
        try:
            with self._decoding(number) as parts:
                if skips_memory:
                    self._write(number, parts)
                    return on_disk
                if (kept := self._keep(number, parts, evict)) is None:
                    return on_disk
        except DamagedBlockError as error:
            damaged = _native.Block([(0, self.null_chunks, [])], error=str(error))
            return damaged, _BUFFER_OVERHEAD * len(self._fields)
        starts = accumulate((part.rows for part in kept), initial=0)
        in_memory = _native.Block([*map(part_of, starts, (part.chunks for part in kept))], paths)
        return in_memory, sum(part.nbytes for part in kept)

    @contextmanager
    def _decoding(self, number: int) -> Iterator[Iterator[Part]]:
        """Waits for memory to decode a block in, and yields an iterator over its parts."""
        # pyarrow may hold the stored bytes and a page that is as large as the block.
        with (
            BLOCK_CACHE.decoding(2 * self._size(number)),
            closing(self._source.decode_parts(number, self._fields)) as parts,
        ):
            yield parts

    def _keep(self, number: int, parts: Iterator[Part], evict: Evict) -> Sequence[Part] | None:
        """Collects a block in memory while there is room, and otherwise writes it to the disk."""
        kept: deque[Part] = deque()
        size, nbytes = self._size(number), 0
        with BLOCK_CACHE.reserving(evict) as reserve:
            if size and not reserve(size):
                self._evict_finished()
            fits = not size or reserve(size) or not self.can_write
            # The size is an estimate, which can be far too low.
            while fits and (part := next(parts, None)):
                kept.append(part)
                nbytes += part.nbytes
                fits = part.is_mapped or reserve(nbytes) or not self.can_write
            if not fits:
                self._write(number, chain((kept.popleft() for _ in range(len(kept))), parts))
                return None
        multiple = 1 if evict == "any" else _MAX_KEPT_MULTIPLE
        if size and self._total_bytes > multiple * memory_limit():
            self._temporary[number] = False
        elif size:
            self._lasting[number] = None
        return kept

    def _write(self, number: int, parts: Iterator[Part]) -> None:
        """Writes a block's file, unless another process has written it."""
        source, original_range = self._source, self._original_range(number)

        def write(out: BinaryIO) -> None:
            start, length = original_range or (0, 0)
            extent = np.array([[self._files_of(number)], [start], [length]])
            original = source.files.read(*extent).data if length else np.empty(0, np.uint8)
            encoder = _native.RowEncoder(self._name(number), original, start)
            row_files.write_rows(out, encoder, (part[:2] for part in parts))

        write_entry(self._path(number), write, 0 if original_range else self._size(number))
        if not original_range:
            self._temporary[number] = True

    def _original_range(self, number: int) -> tuple[int, int] | None:
        """Returns the block's offset and length in its file, if its rows should refer to those.

        Large values that do not compress, such as images, lie in the file almost as they are. The
        cache then needs only their positions.
        """
        starts, stops = self._source.byte_ranges(np.array([number]), self._fields)
        length, size = int(stops[0] - starts[0]), self._size(number)
        has_large_rows = size >= _MIN_REFERRING_ROW_BYTES * self._row_count(number)
        if has_large_rows and 0.8 * size <= length <= min(2 * size, memory_limit() // 4):
            return int(starts[0]), length
        return None

    def _evict_finished(self) -> None:
        """Gives up the blocks whose rows were all read. The cache would find them idle later."""
        numbers = np.array([*self._lasting], np.int64)
        served, idle_rows = self.table.uses(numbers)
        for number in numbers[(served >= self._row_count(numbers)) & (idle_rows > _IDLE_ROWS)]:
            BLOCK_CACHE.discard((self._key, int(number)))
            self._lasting.pop(int(number), None)

    def _remove_finished(self) -> None:
        """Removes the blocks whose rows were all read. Most files then never reach the disk."""
        if not self._temporary:
            return
        numbers = np.array([*self._temporary], np.int64)
        served, idle_rows = self.table.uses(numbers)
        finished = served >= self._row_count(numbers)
        for number in numbers[finished & (idle_rows > _IDLE_ROWS)].tolist():
            BLOCK_CACHE.discard((self._key, number))
            if self._temporary.pop(number, False):
                remove_entry(self._path(number))
        for number in numbers[idle_rows > _ABANDONED_ROWS].tolist():
            self._temporary.pop(number, None)

    def read_from_disk(self, rows: Ints, runtime: Runtime) -> list[Column]:
        if (columns := self._read_files(rows, runtime)) is not None:
            return columns
        # A file is damaged or was evicted. The blocks are read one at a time, which works even if
        # they do not fit in the disk cache together.
        by_block = [*groups(np.searchsorted(self._source.starts, rows, "right") - 1)]
        pieces: list[list[Column]] = [[] for _ in by_block]

        def read_blocks(start: int, stop: int) -> None:
            for index, (number, positions) in enumerate(by_block[start:stop], start):
                pieces[index] = self._read_block(number, rows[positions])

        runtime.spread(len(by_block), read_blocks)
        positions = [positions for _, positions in by_block]
        return [interleave(parts, positions) for parts in zip(*pieces, strict=True)]

    def _read_block(self, number: int, rows: Ints) -> list[Column]:
        """Reads rows of one block, and writes its file again if that is needed."""
        if (columns := self._read_files(rows, INLINE)) is not None:
            return columns
        remove_entry(self._path(number))
        with self._decoding(number) as parts:
            self._write(number, parts)
        if (columns := self._read_files(rows, INLINE)) is not None:
            return columns
        # The file was evicted at once, so the rows are taken from the block as it is decoded.
        offsets, pieces, positions = rows - self._source.starts[number], [], []
        with self._decoding(number) as parts:
            for part in parts:
                if len(inside := np.flatnonzero((offsets >= 0) & (offsets < part.rows))):
                    row_runs = RowRuns(np.zeros_like(inside), offsets[inside])
                    pieces.append([gather([chunk], row_runs) for chunk in part.chunks])
                    positions.append(inside)
                offsets -= part.rows
        return [interleave(parts, positions) for parts in zip(*pieces, strict=True)]

    def _read_files(self, rows: Ints, runtime: Runtime) -> list[Column] | None:
        """Reads rows from the disk cache. Returns None if a file is missing or damaged."""
        source = self._source
        numbers, which = distinct(np.searchsorted(source.starts, rows, "right") - 1)
        names, counts = map(self._name, numbers.tolist()), self._row_count(numbers).tolist()
        files, offsets = [*zip(names, counts, strict=True)], rows - source.starts[numbers][which]
        records = _native.RowRecords(self._folder, files, which, offsets, self._buffer_count)
        if records.failed:
            return None
        now = time.monotonic()
        unmarked = numbers[self._marked[numbers] < now - self._mark_seconds]
        self._marked[unmarked] = now
        for number in unmarked.tolist():
            mark_used(self._path(number))
        requests, starts, lengths = records.references().reshape(-1, 3).T
        referenced = np.empty(0, np.uint8)
        if len(requests):
            file_numbers = self._files_of(numbers)[which[requests]]
            referenced = source.files.read(file_numbers, starts, lengths, runtime).data
        return row_files.unpack_rows(records, referenced, self.no_rows)

    def _size(self, number: int) -> int:
        return int(self._sizes[number])

    def _row_count(self, numbers: Any) -> Any:
        return self._source.starts[numbers + 1] - self._source.starts[numbers]

    def _files_of(self, numbers: Any) -> Any:
        return np.searchsorted(self._source.first_blocks, numbers, "right") - 1

    def _name(self, number: int) -> str:
        return f"{self._prefix}-{number}"

    def _path(self, number: int) -> str:
        return f"{self._folder}/{self._name(number)}"

    @cached_property
    def _prefix(self) -> str:
        files = self._source.files
        parts = f"{row_files.VERSION} {self._key}", files.path_digest(), files.version_digest()
        return digest(*map(str.encode, parts))

    @cached_property
    def _mark_seconds(self) -> float:
        return cache_limit() / _MARK_BYTES_PER_SECOND

    @cached_property
    def _sizes(self) -> Ints:
        return self._source.block_sizes(np.arange(len(self._marked)), self._fields)

    @cached_property
    def _total_bytes(self) -> int:
        return int(self._sizes.sum())

    @cached_property
    def _buffer_count(self) -> int:
        return row_files.count_buffers(self.no_rows)
