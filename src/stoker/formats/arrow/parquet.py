"""Parquet files. A block is a row group, of which only the requested columns are decoded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stoker.columns import Bytes, Ints, runs
from stoker.errors import check_choice
from stoker.formats.arrow import int96
from stoker.formats.arrow.chunks import numpy_dtype
from stoker.formats.arrow.counts import check_footer, check_pages, checked_batches
from stoker.formats.arrow.files import FileSource, Scan, build_index
from stoker.formats.arrow.pieces import read_piece
from stoker.storage.blocks import BLOCK_CACHE
from stoker.storage.files import Extents, Files
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.reader import open_ranged
from stoker.storage.references import MediaRoot, PathResolver

_INDEX_VERSION = 5
# A row group that is larger than this once decoded is split into pieces, which are separate blocks.
# Changing these three values changes the sample order.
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
# The index arrays for each block: its row group, its number among that group's pieces, and the
# number of rows in a full piece (0 if the group is not split).
_EXTRAS = ("group", "piece", "piece_rows")
_FOOTER_READ_BYTES = 64 << 10  # The size of pyarrow's first read at the end of a file.
_FOOTER_EXPANSION = 8  # A parsed footer takes about this many times its stored size.


def open_parquet(files: Files, *, int96: str = "us", media_root: MediaRoot = None) -> ParquetSource:
    check_choice("int96", int96, ["us", "ns"])
    return ParquetSource(files, int96, PathResolver.of(files, media_root))


class ParquetSource(FileSource):
    """The rows of Parquet files."""

    def __init__(self, files: Files, int96: str, resolver: PathResolver) -> None:
        index = open_index("parquet", _INDEX_VERSION, files, _build, {"int96": int96})
        super().__init__(files, index, resolver)
        self.int96 = int96

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        numbers, files = self.blocks_of(rows)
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

    def decode(self, number: int, file: int, fields: Sequence[str]) -> tuple[Any, Bytes | None]:
        group, piece, piece_rows = (int(self.index[name][number]) for name in _EXTRAS)
        if piece_rows:  # The row group is split into pieces.
            part_key = repr((group, self.int96, *fields))
            batches = partial(self._batches, file, group, fields, piece_rows, _STREAM_BUFFER)
            return read_piece(self.files.take([file]), part_key, piece, piece_rows, batches)
        row_count, block_bytes = (
            int(self.index["rows"][number]),
            self.block_sizes(np.array([number]), fields)[0],
        )
        # Choose the rows in a step so that an average column takes about `_STEP_BYTES`.
        step_rows = min(
            row_count * len(fields) * _STEP_BYTES // max(int(block_bytes), 1) + 1, row_count
        )
        step_rows = row_count if step_rows > _MAX_STEP_ROWS else step_rows
        parts = list(self._batches(file, group, fields, step_rows, 0))
        return pa.Table.from_batches(parts), None

    def _batches(
        self, file: int, group: int, fields: Sequence[str], rows: int, buffer_size: int
    ) -> Iterator[Any]:
        """Yields a row group in batches of `rows`. A `buffer_size` of 0 reads whole columns."""
        with _open(self.files, file) as stream:

            def read_footer() -> tuple[Any, int]:
                footer = pq.read_metadata(stream)
                return footer, footer.serialized_size * _FOOTER_EXPANSION

            footer = BLOCK_CACHE.get((self.token, "footer", file), read_footer)
            reader = _reader(stream, self.int96, footer, buffer_size)
            leaf_ranges = _leaf_ranges(reader.schema_arrow)
            leaves = {leaf: name for name in fields for leaf in leaf_ranges.get(name, ())}
            group_metadata = footer.row_group(group)
            chunks = [*map(group_metadata.column, leaves or range(group_metadata.num_columns))]
            check_pages(stream, int(self.files.sizes[file]), chunks)
            int96_leaves = [
                leaf for leaf in leaves if footer.schema.column(leaf).physical_type == "INT96"
            ]
            for leaf in int96_leaves:
                micro, nano = (
                    _reader(stream, unit, footer).read_row_group(group, [leaf], False)[0]
                    for unit in ("us", "ns")
                )
                int96.check(micro, nano, self.int96)
            batches = reader.iter_batches(rows, [group], [*leaves], use_threads=False)
            for batch in checked_batches(batches, group_metadata, leaves):
                for name in map(leaves.__getitem__, int96_leaves):
                    position = batch.schema.get_field_index(name)
                    batch = batch.set_column(position, name, int96.fix_overflow(batch[name]))
                yield batch


def _open(files: Files, number: int) -> Any:
    # pyarrow's native file reads without holding the GIL.
    return open_ranged(files, number) if files.store.remote else pa.OSFile(files.local_path(number))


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


def _leaf_ranges(schema: Any) -> dict[str, range]:
    """Returns the range of leaf columns that each field has."""
    bounds = accumulate((len(_leaves(type)) for type in schema.types), initial=0)
    return {name: range(*pair) for name, pair in zip(schema.names, pairwise(bounds), strict=True)}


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


def _split_into_blocks(schema: Any, rows: Ints, sizes: Ints, starts: Ints, stops: Ints) -> Scan:
    """Makes a block of each row group, or of each piece of a group that is too large."""
    group_bytes = sizes.sum(axis=1)
    is_split = (group_bytes > _MAX_GROUP_BYTES) & (rows > 1)
    piece_counts = np.clip(
        group_bytes // (_MAX_GROUP_BYTES // _PIECES_PER_MAX_GROUP), 1, _MAX_PIECES
    )
    piece_rows = np.maximum(np.where(is_split, -(-rows // piece_counts), rows), 1)
    block_counts = -(-rows // piece_rows)
    group, piece = (
        np.repeat(np.arange(len(rows)), block_counts),
        runs(block_counts * 0, block_counts),
    )
    extras = dict(zip(_EXTRAS, (group, piece, (piece_rows * is_split)[group]), strict=True))
    # A split group is downloaded once, when its pieces are cached, so its byte range is left empty
    # to prevent prefetching it for each piece.
    ranges = {"start": starts[group], "stop": np.where(is_split[:, None], starts, stops)[group]}
    block_rows = np.minimum(piece_rows[group], rows[group] - piece * piece_rows[group])
    extra_lists = {name: values.tolist() for name, values in extras.items()}
    return Scan(
        schema, block_rows.tolist(), sizes[group] // block_counts[group, None], extra_lists, ranges
    )


def _build(files: Files, writer: IndexWriter, int96: str) -> dict[str, Any]:
    def scan(files: Files, number: int) -> Scan:
        with _open(files, number) as stream:
            reader = _reader(stream, int96)
            schema, footer = reader.schema_arrow, reader.metadata
            check_footer(stream, int(files.sizes[number]), footer)
        groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
        sizes = np.zeros((len(groups), len(schema)), np.int64)
        starts, stops = sizes + files.sizes[number], sizes.copy()
        leaves = [(i, leaf) for i, type in enumerate(schema.types) for leaf in _leaves(type)]
        for leaf, (column, type) in enumerate(leaves):
            width = getattr(numpy_dtype(type), "itemsize", None)
            for group_number, group in enumerate(groups):
                chunk, cell = group.column(leaf), (group_number, column)
                sizes[cell] += _decoded_size(chunk, width)
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                starts[cell] = min(starts[cell], start)
                stops[cell] = max(stops[cell], start + chunk.total_compressed_size)
        rows = np.array([group.num_rows for group in groups], np.int64)
        return _split_into_blocks(schema, rows, sizes, starts, stops)

    return build_index(files, writer, scan)
