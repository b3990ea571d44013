"""Arrow IPC files and streams. A block is a record batch, and local files are memory-mapped."""

from __future__ import annotations

import io
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from stoker.columns import Bytes, Ints
from stoker.formats.arrow.files import FileSource, Scan, build_index
from stoker.formats.arrow.steps import split_batch
from stoker.formats.base import locate_rows, with_whole_shards
from stoker.order.lanes import Blocks
from stoker.storage.archives.store import is_on_disk
from stoker.storage.compression import expand
from stoker.storage.files import Extents, Files
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.local import LocalStore
from stoker.storage.mapped import map_open
from stoker.storage.reader import open_ranged
from stoker.storage.references import PathResolver
from stoker.storage.signatures import signature_of

_INDEX_VERSION = 2
_FILE_MAGIC = b"ARROW1"
# The index arrays, which have an entry for each record batch:
# - `start` and `stop` are its byte range, including the dictionaries just before it.
# - `dictionaries` is the number of those dictionaries.
# - `base` is the number, within the file, of the latest batch with a complete set of dictionaries.
# Unlike a stream, the IPC file format has its own table of contents. For that format, `start` is -1
# and `stop` is known only for remote files.
_EXTRAS = ("start", "stop", "dictionaries", "base")

# Each file has one memory map, which lives as long as a block refers to it. A map holds no file
# descriptor.
_maps: weakref.WeakValueDictionary[Any, Bytes] = weakref.WeakValueDictionary()


def open_arrow(
    files: Files, *, resolver: PathResolver, compression: str | None = "infer"
) -> IpcSource:
    return IpcSource(expand(files, compression), resolver)


class IpcSource(FileSource):
    """The rows of Arrow IPC files or streams."""

    def __init__(
        self, files: Files, resolver: PathResolver, declared: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(
            files,
            open_index("arrow", _INDEX_VERSION, files, _build, by_shard=True),
            resolver,
            declared,
        )

    def mapped_paths(self, file: int) -> list[bytes]:
        if not is_on_disk(self.files):
            return []
        # Reading a mapped page past the end of a truncated file would crash the process.
        # `local_path` raises an error if the file has changed.
        path = self.files.local_path(file)
        return [os.fsencode(path) if isinstance(self.files.store, LocalStore) else b""]

    def blocks(self, fields: Sequence[str]) -> Blocks | None:
        blocks = super().blocks(fields)
        if blocks is None or self.files.expanded is None:
            return blocks
        # A lane reads a compressed file forwards, so it has only about two batches open.
        blocks = with_whole_shards(blocks, self.files, self.shard_starts())
        return replace(blocks, window_rows=int(self.index["rows"].max()))

    def byte_ranges(self, numbers: Ints, fields: Sequence[str]) -> tuple[Ints, Ints]:
        stops = self.index["stop"]
        return np.where(np.isin(numbers, self.first_blocks), 0, stops[numbers - 1]), stops[numbers]

    def byte_offsets(self, rows: Ints) -> Ints:
        return self.byte_ranges(locate_rows(self.starts, rows)[0], ())[0]

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        numbers, files = self.blocks_to_download(rows, fields)
        starts, stops = self.byte_ranges(numbers, fields)
        return Extents(files, starts, stops - starts)

    def decode(
        self, number: int, file: int, fields: Sequence[str]
    ) -> Iterator[tuple[Any, Bytes | None]]:
        batch, mapped = self._read_batch(number, file, fields)
        batch.validate()
        return ((part, mapped) for part in split_batch(batch))

    def _read_batch(
        self, number: int, file: int, fields: Sequence[str]
    ) -> tuple[Any, Bytes | None]:
        first_block = int(self.first_blocks[file])
        if self.index["start"][number] < 0:
            with _open(self.files, file, open_ranged) as (stream, mapped):
                options = _read_options(pa.ipc.open_file(stream).schema, fields)
                return pa.ipc.open_file(stream, options=options).get_batch(
                    number - first_block
                ), mapped
        # A stream is rebuilt from its schema, the earlier batches that carry dictionaries which
        # still apply, and the requested batch, which comes last.
        base = first_block + int(self.index["base"][number])
        needed_blocks = [*base + np.flatnonzero(self.index["dictionaries"][base:number]), number]
        starts = np.append(0, self.index["start"][needed_blocks])
        stops = np.append(self.index["start"][first_block], self.index["stop"][needed_blocks])
        if not is_on_disk(self.files):
            downloaded = self.files.read(np.full(len(starts), file), starts, stops - starts)
            pieces, mapped = [downloaded.view(i) for i in range(len(downloaded))], None
        else:
            mapped = _memory_map(self.files, file)
            pieces = [mapped[start:stop] for start, stop in zip(starts, stops, strict=True)]
        options = _read_options(pa.ipc.read_schema(pa.py_buffer(pieces[0])), fields)
        return deque(pa.ipc.open_stream(_MessageStream(pieces), options=options), 1).pop(), mapped


class _MessageStream(io.RawIOBase):
    """Presents separate IPC messages to pyarrow as one stream, without copying them."""

    def __init__(self, pieces: Sequence[Bytes]) -> None:
        self._pieces = deque(pieces)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self.read_buffer(size).tobytes()

    def read_buffer(self, size: int) -> Bytes:
        if not self._pieces:
            return np.empty(0, np.uint8)
        piece = self._pieces.popleft()
        if size < len(piece):
            self._pieces.appendleft(piece[size:])
        return piece[:size]


def _read_options(schema: Any, fields: Sequence[str]) -> Any:
    positions = sorted(
        position for position in map(schema.get_field_index, fields) if position >= 0
    )
    return pa.ipc.IpcReadOptions(included_fields=positions, use_threads=False)


def _memory_map(files: Files, number: int) -> Bytes:
    files.local_path(number)  # Raises if the file has changed.
    # Mapping the open file keeps an expanded copy from being evicted while it is mapped.
    with files.open(number) as file:
        key = file.name, signature_of(file.name)
        if (mapped := _maps.get(key)) is None:
            data = map_open(file) if files.size(number) else b""
            mapped = _maps[key] = np.frombuffer(data, np.uint8)
    return mapped


@contextmanager
def _open(
    files: Files, number: int, open_remote: Callable[[Files, int], BinaryIO] = Files.open
) -> Iterator[tuple[Any, Bytes | None]]:
    if not is_on_disk(files):
        with open_remote(files, number) as stream:
            yield stream, None
    else:
        mapped = _memory_map(files, number)
        yield pa.BufferReader(pa.py_buffer(mapped)), mapped


def _unmapped_bytes(column: Any, mapped: Bytes | None) -> int:
    """Returns the number of a column's bytes that lie outside the memory map."""
    buffers = (np.frombuffer(buffer, np.uint8) for buffer in column.buffers() if buffer)
    return sum(len(buffer) for buffer in buffers if not np.may_share_memory(buffer, mapped))


def _stream_batches(reader: Any, stream: Any) -> Iterator[tuple[Any, tuple[int, ...]]]:
    """Yields each batch of a stream with its values for `_EXTRAS`."""
    # A full dictionary replaces the previous one, while a delta extends it. The first batch has a
    # full dictionary for every dictionary column.
    start, earlier_count, earlier_full_count, base, dictionary_columns = (
        stream.tell(),
        0,
        0,
        0,
        None,
    )
    for number, batch in enumerate(reader):
        stats = reader.stats
        count = stats.num_dictionary_batches - earlier_count
        full_count = stats.num_dictionary_batches - stats.num_dictionary_deltas - earlier_full_count
        dictionary_columns = full_count if dictionary_columns is None else dictionary_columns
        base = number if full_count == dictionary_columns else base
        yield batch, (start, stream.tell(), count, base)
        start, earlier_count, earlier_full_count = (
            stream.tell(),
            earlier_count + count,
            earlier_full_count + full_count,
        )


def _scan(files: Files, number: int) -> Scan:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    rows, sizes, batch_extras = [], [], []
    with _open(files, number) as (stream, mapped):
        is_file_format = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        stream.seek(0)
        if is_file_format:
            reader = pa.ipc.open_file(stream, options=options)
            count = reader.num_record_batches
            batches: Any = ((reader.get_batch(i), (-1, stream.tell(), 0, 0)) for i in range(count))
        else:
            reader = pa.ipc.open_stream(stream, options=options)
            batches = _stream_batches(reader, stream)
        for batch, entry in batches:
            batch.validate()
            rows.append(len(batch))
            sizes.append([_unmapped_bytes(column, mapped) for column in batch.columns])
            batch_extras.append(entry)
    extras = {name: [entry[i] for entry in batch_extras] for i, name in enumerate(_EXTRAS)}
    shape = len(rows), len(reader.schema)
    return Scan(reader.schema, rows, np.array(sizes, np.int64).reshape(shape), extras)


def _build(files: Files, writer: IndexWriter) -> dict[str, Any]:
    return build_index(files, writer, _scan)
