"""Parquet files. A block is a row group, of which only the requested columns are decoded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stoker.columns import Bytes, Ints, offsets_of, runs
from stoker.errors import check_choice
from stoker.formats.arrow import int96
from stoker.formats.arrow.chunks import numpy_dtype
from stoker.formats.arrow.counts import check_footer, check_pages, checked_batches
from stoker.formats.arrow.files import FileSource, Scan, build_index
from stoker.formats.arrow.steps import merge_batches, safe_step_rows
from stoker.formats.base import locate_rows
from stoker.order.lanes import Blocks
from stoker.order.recent import Recent
from stoker.storage.archives.store import is_on_disk
from stoker.storage.blocks import BLOCK_CACHE, memory_limit
from stoker.storage.files import Extents, Files
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.reader import open_ranged
from stoker.storage.references import PathResolver

_INDEX_VERSION = 6
# Release 0.1.0 split a row group into pieces if `_decoded_size` put it above this size. Its states
# go on in the order of those pieces, so these three values and that function must not change.
_MAX_GROUP_BYTES = 256 << 20
_PIECES_PER_MAX_GROUP = 8
_MAX_PIECES = 1 << 14
_STREAM_BUFFER = 1 << 20
# Decoding about this many bytes of a column in one step is fastest, and keeps peak memory low. It
# is just under a power of two, above which pyarrow would double its buffers and copy them.
_STEP_BYTES = 7 << 19
# If a step would have more rows than this, the row group is decoded in one step, because locating
# the step of each row would cost more than the steps save.
_MAX_STEP_ROWS = 1 << 16
_FOOTER_READ_BYTES = 64 << 10  # The size of pyarrow's first read at the end of a file.
_FOOTER_EXPANSION = 8  # A parsed footer takes about this many times its stored size.


def open_parquet(files: Files, *, resolver: PathResolver, int96: str = "us") -> ParquetSource:
    check_choice("int96", int96, ["us", "ns"])
    return ParquetSource(files, int96, resolver)


class ParquetSource(FileSource):
    """The rows of Parquet files.

    The index also has each block's `group` in its file, and its `piece_rows` in release 0.1.0.
    """

    def __init__(self, files: Files, int96: str, resolver: PathResolver) -> None:
        index = open_index(
            "parquet", _INDEX_VERSION, files, _build, {"int96": int96}, by_shard=True
        )
        super().__init__(files, index, resolver)
        self.int96 = int96
        self._columns: Recent[tuple[Any, ...], _Columns] = Recent(8)

    def blocks(self, fields: Sequence[str]) -> Blocks | None:
        blocks = super().blocks(fields)
        return blocks and replace(blocks, released_starts=self._released_starts)

    @cached_property
    def _released_starts(self) -> Ints | None:
        piece_rows = self.index["piece_rows"]
        counts = -(-self.index["rows"] // piece_rows)
        if (counts == 1).all():
            return None
        offsets = runs(counts * 0, counts) * np.repeat(piece_rows, counts)
        return np.append(np.repeat(self.starts[:-1], counts) + offsets, len(self))

    def byte_ranges(self, numbers: Ints, fields: Sequence[str]) -> tuple[Ints, Ints]:
        starts = self.files.sizes[locate_rows(self.first_blocks, numbers)[0]]
        sizes, stops = starts, np.zeros_like(numbers)
        for name in set(fields).difference(self.partitions):
            # A column that the file lacks starts at 0.
            offsets = self.index[f"start:{name}"][numbers]
            starts = np.where(offsets > 0, np.minimum(starts, offsets), starts)
            stops = np.maximum(stops, self.index[f"stop:{name}"][numbers])
        return starts, np.clip(stops, starts, sizes)

    def byte_offsets(self, rows: Ints) -> Ints:
        return self.byte_ranges(locate_rows(self.starts, rows)[0], self.schema.names)[0]

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        numbers, files = self.blocks_to_download(rows, fields)
        stored_fields = [name for name in fields if name not in self.partitions]
        footer_starts = self.files.sizes[files] - _FOOTER_READ_BYTES
        starts = np.concatenate(
            [footer_starts, *(self.index[f"start:{n}"][numbers] for n in stored_fields)]
        )
        stops = np.concatenate(
            [
                footer_starts + _FOOTER_READ_BYTES,
                *(self.index[f"stop:{n}"][numbers] for n in stored_fields),
            ]
        )
        files = np.tile(files, 1 + len(stored_fields))
        starts, stops = (
            np.clip(offsets, 0, self.files.sizes[files]) for offsets in (starts, stops)
        )
        return Extents(files, starts, stops - starts)

    def decode(
        self, number: int, file: int, fields: Sequence[str]
    ) -> Iterator[tuple[Any, Bytes | None]]:
        group, row_count = int(self.index["group"][number]), int(self.index["rows"][number])
        block_bytes = int(self.block_sizes(np.array([number]), fields)[0])
        # Choose the rows in a step so that an average column takes about `_STEP_BYTES`.
        rows = min(row_count * len(fields) * _STEP_BYTES // max(block_bytes, 1) + 1, row_count)
        rows = row_count if rows > _MAX_STEP_ROWS else rows
        # Without a buffer, pyarrow reads whole column chunks, which is faster.
        buffer_size = _STREAM_BUFFER * (block_bytes > memory_limit() // 16)
        with _open(self.files, file) as stream:

            def read_footer() -> tuple[Any, int]:
                footer = pq.read_metadata(stream)
                return footer, footer.serialized_size * _FOOTER_EXPANSION

            footer = BLOCK_CACHE.get((self.token, "footer", file), read_footer)
            reader = _reader(stream, self.int96, footer, buffer_size)
            schema = reader.schema_arrow
            key = schema.serialize().to_pybytes(), *fields
            chosen = self._columns.get(key, lambda _: _Columns.of(schema, fields))
            leaves = chosen.names
            group_metadata = footer.row_group(group)
            chunks = [*map(group_metadata.column, leaves or range(group_metadata.num_columns))]
            size = int(self.files.sizes[file])
            check_pages(stream, size, chunks)
            safe_rows = safe_step_rows(stream, size, footer, group, chosen.others, chosen.row_bytes)
            step_rows = min(rows, safe_rows)
            int96_leaves = [
                leaf for leaf in chosen.times if footer.schema.column(leaf).physical_type == "INT96"
            ]
            for leaf in int96_leaves:
                readers = [_reader(stream, unit, footer, buffer_size) for unit in ("us", "ns")]
                steps = (one.iter_batches(step_rows, [group], [leaf], False) for one in readers)
                for micro, nano in zip(*steps, strict=True):
                    int96.check(micro[0], nano[0], self.int96)
            batches = reader.iter_batches(step_rows, [group], [*leaves], use_threads=False)
            batches = checked_batches(batches, group_metadata, leaves)
            for batch in merge_batches(batches) if step_rows < rows else batches:
                for name in map(leaves.__getitem__, int96_leaves):
                    position = batch.schema.get_field_index(name)
                    batch = batch.set_column(position, name, int96.fix_overflow(batch[name]))
                yield batch, None


def _open(files: Files, number: int) -> Any:
    # pyarrow's native file reads without holding the GIL.
    return pa.OSFile(files.local_path(number)) if is_on_disk(files) else open_ranged(files, number)


def _reader(stream: Any, unit: str, footer: Any = None, buffer: int = 0) -> Any:
    """Returns pyarrow's low-level reader, which selects columns by number.

    The public API selects them by name, and mistakes a name with a dot for a nested path.
    """
    return pq.ParquetFile(
        stream,
        metadata=footer,
        buffer_size=buffer,
        pre_buffer=False,
        coerce_int96_timestamp_unit=unit,
        page_checksum_verification=True,
    ).reader


def _leaves(type: Any) -> list[Any]:
    """Returns the types of the leaf columns that Parquet stores for a type."""
    type = getattr(type, "storage_type", type)
    parts = [leaf for i in range(type.num_fields) for leaf in _leaves(type.field(i).type)]
    return parts or [type]


class _Columns(NamedTuple):
    """The leaf columns of some fields, by number. It is the same for all files of one schema."""

    names: dict[int, str]  # The field of each.
    times: list[int]  # Those of timestamps.
    row_bytes: int  # The size of those that hold one number for each row.
    others: dict[int, Any]  # The types of the others.

    @classmethod
    def of(cls, schema: Any, fields: Sequence[str]) -> _Columns:
        numbers = count()
        by_field = {
            field.name: [*zip(_leaves(field.type), numbers, strict=False)] for field in schema
        }
        names, times, row_bytes, others = {}, [], 0, {}
        for name in filter(by_field.__contains__, fields):
            dtype = numpy_dtype(schema.field(name).type)
            row_bytes += 0 if dtype is None else dtype.itemsize
            for type, leaf in by_field[name]:
                names[leaf] = name
                times += [leaf] * pa.types.is_timestamp(getattr(type, "value_type", type))
                if dtype is None:
                    others[leaf] = type
        return cls(names, times, row_bytes, others)


def _decoded_size(chunk: Any, width: int | None) -> int:
    """Estimates a column chunk's decoded size. A dictionary makes its stored size far smaller."""
    if width is not None:
        return chunk.num_values * width
    # A value of variable length takes an offset of up to 8 bytes, plus its content. The content's
    # length is estimated from the smallest and largest values.
    width, statistics = 8, chunk.statistics if chunk.has_dictionary_page else None
    if statistics is not None and statistics.has_min_max and isinstance(statistics.min_raw, bytes):
        width += (len(statistics.min_raw) + len(statistics.max_raw)) // 2
    return max(chunk.total_uncompressed_size, chunk.num_values * width)


def _released_piece_rows(rows: Ints, group_bytes: Ints) -> Ints:
    """Returns the rows in a full piece of each row group, as release 0.1.0 split them."""
    counts = np.clip(group_bytes // (_MAX_GROUP_BYTES // _PIECES_PER_MAX_GROUP), 1, _MAX_PIECES)
    return np.where(group_bytes > _MAX_GROUP_BYTES, -(-rows // counts), rows)


def _scan(files: Files, number: int, int96: str) -> Scan:
    with _open(files, number) as stream:
        reader = _reader(stream, int96)
        schema, footer = reader.schema_arrow, reader.metadata
        check_footer(stream, int(files.sizes[number]), footer)
    groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
    by_field = [*map(_leaves, schema.types)]
    widths = [getattr(numpy_dtype(type), "itemsize", None) for type in chain(*by_field)]
    # For each column chunk: its decoded size, its offset and its stored size.
    cells = np.zeros((len(groups), len(widths), 3), np.int64)
    for row, group in zip(cells, groups, strict=True) if widths else ():
        row[:] = [
            (
                _decoded_size(chunk, width),
                chunk.dictionary_page_offset or chunk.data_page_offset,
                chunk.total_compressed_size,
            )
            for chunk, width in zip(map(group.column, range(len(widths))), widths, strict=True)
        ]
    sizes, starts, lengths = cells.transpose(2, 0, 1)
    firsts = offsets_of([*map(len, by_field)])[:-1]
    sizes = np.add.reduceat(sizes, firsts, axis=1)
    stops = np.maximum.reduceat(starts + lengths, firsts, axis=1).clip(0)
    starts = np.minimum.reduceat(starts, firsts, axis=1).clip(max=files.sizes[number])
    rows = np.array([group.num_rows for group in groups], np.int64)
    kept = np.flatnonzero(rows)  # An empty row group is not a block.
    piece_rows = _released_piece_rows(rows, sizes.sum(axis=1))
    extras = {"group": kept.tolist(), "piece_rows": piece_rows[kept].tolist()}
    ranges = {"start": starts[kept], "stop": stops[kept]}
    return Scan(schema, rows[kept].tolist(), sizes[kept], extras, ranges)


def _build(files: Files, writer: IndexWriter, int96: str) -> dict[str, Any]:
    return build_index(files, writer, _scan, int96, only_metadata=True)
