"""Parquet files. A block is a row group, decoded only in the columns asked for."""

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
from stoker.formats.arrow.counts import check_footer, check_pages, counted
from stoker.formats.arrow.files import FileSource, Scan, build_index
from stoker.formats.arrow.pieces import read_piece
from stoker.storage.blocks import BLOCK_CACHE
from stoker.storage.files import Extents, Files
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.reader import open_ranged
from stoker.storage.references import Home, MediaRoot

_INDEX_VERSION = 5
# A row group that takes more than this once decoded is cut into pieces. The order depends on it.
_LARGEST_GROUP = 256 << 20
_PIECES_OF_LARGEST = 8
_MOST_PIECES = 1 << 14
_STREAM_BUFFER = 1 << 20
# Decoding about this much of a column at a time is quickest, and keeps the peak memory low.
# It is under a power of two, past which pyarrow would double its buffers and copy them.
_STEP_BYTES = 7 << 19
# Where a step would have more rows than this, finding each row's part costs more than steps save.
_MOST_STEP_ROWS = 1 << 16
# For each block: its row group, its number among that group's pieces, and the rows of a full
# piece, which are 0 if the group is whole.
_EXTRAS = ("group", "piece", "piece_rows")
_FOOTER_READ = 64 << 10  # What pyarrow reads first.
_PARSED_FOOTER = 8  # A parsed footer takes about this many times its stored size.


def open_parquet(files: Files, *, int96: str = "us", media_root: MediaRoot = None) -> ParquetSource:
    check_choice("int96", int96, ["us", "ns"])
    return ParquetSource(files, int96, Home.of(files, media_root))


class ParquetSource(FileSource):
    def __init__(self, files: Files, int96: str, home: Home) -> None:
        index = open_index("parquet", _INDEX_VERSION, files, _build, {"int96": int96})
        super().__init__(files, index, home)
        self.int96 = int96

    def extents(self, rows: Ints, fields: Sequence[str]) -> Extents:
        numbers, files = self.blocks_of(rows)
        stored = [name for name in fields if name not in self.partitions]
        footers = self.files.sizes[files] - _FOOTER_READ
        starts = np.concatenate([footers, *(self.index[f"start:{n}"][numbers] for n in stored)])
        stops = np.concatenate(
            [footers + _FOOTER_READ, *(self.index[f"stop:{n}"][numbers] for n in stored)]
        )
        files = np.tile(files, 1 + len(stored))
        starts, stops = (np.clip(ends, 0, self.files.sizes[files]) for ends in (starts, stops))
        return Extents(files, starts, stops - starts)

    def decode(self, number: int, file: int, fields: Sequence[str]) -> tuple[Any, Bytes | None]:
        group, piece, rows = (int(self.index[name][number]) for name in _EXTRAS)
        if rows:
            what = repr((group, self.int96, *fields))
            batches = partial(self._batches, file, group, fields, rows, _STREAM_BUFFER)
            return read_piece(self.files.take([file]), what, piece, rows, batches)
        count, size = int(self.index["rows"][number]), self.costs(np.array([number]), fields)[0]
        step = min(count * len(fields) * _STEP_BYTES // max(int(size), 1) + 1, count)
        step = count if step > _MOST_STEP_ROWS else step
        parts = list(self._batches(file, group, fields, step, 0))
        return pa.Table.from_batches(parts), None

    def _batches(
        self, file: int, group: int, fields: Sequence[str], rows: int, buffer: int
    ) -> Iterator[Any]:
        """A row group, `rows` at a time. With no `buffer`, each column is read in one go."""
        with _open(self.files, file) as stream:

            def read_footer() -> tuple[Any, int]:
                footer = pq.read_metadata(stream)
                return footer, footer.serialized_size * _PARSED_FOOTER

            footer = BLOCK_CACHE.get((self.token, "footer", file), read_footer)
            reader = _reader(stream, self.int96, footer, buffer)
            places = _leaf_places(reader.schema_arrow)
            leaves = {leaf: name for name in fields for leaf in places.get(name, ())}
            claims = footer.row_group(group)
            chunks = [*map(claims.column, leaves or range(claims.num_columns))]
            check_pages(stream, int(self.files.sizes[file]), chunks)
            old = [leaf for leaf in leaves if footer.schema.column(leaf).physical_type == "INT96"]
            for leaf in old:
                micro, nano = (
                    _reader(stream, unit, footer).read_row_group(group, [leaf], False)[0]
                    for unit in ("us", "ns")
                )
                int96.check(micro, nano, self.int96)
            batches = reader.iter_batches(rows, [group], [*leaves], use_threads=False)
            for batch in counted(batches, claims, leaves):
                for name in map(leaves.__getitem__, old):
                    place = batch.schema.get_field_index(name)
                    batch = batch.set_column(place, name, int96.mended(batch[name]))
                yield batch


def _open(files: Files, number: int) -> Any:
    # Arrow's own file reads without the GIL.
    return open_ranged(files, number) if files.store.remote else pa.OSFile(files.local_path(number))


def _reader(stream: Any, unit: str, footer: Any = None, buffer: int = 0) -> Any:
    """pyarrow's reader by column number, since a name with a dot would be taken for a path."""
    return pq.ParquetFile(
        stream,
        metadata=footer,
        buffer_size=buffer,
        pre_buffer=False,
        coerce_int96_timestamp_unit=unit,
        page_checksum_verification=True,
    ).reader


def _leaves(type: Any) -> list[Any]:
    """The types of the flat columns that Parquet stores for a type."""
    type = getattr(type, "storage_type", type)
    parts = [leaf for i in range(type.num_fields) for leaf in _leaves(type.field(i).type)]
    return parts or [type]


def _leaf_places(schema: Any) -> dict[str, range]:
    bounds = accumulate((len(_leaves(type)) for type in schema.types), initial=0)
    return {name: range(*pair) for name, pair in zip(schema.names, pairwise(bounds), strict=True)}


def _decoded_size(chunk: Any, width: int | None) -> int:
    """An estimate. Footers give encoded sizes, which a dictionary makes far smaller."""
    if width is not None:
        return chunk.num_values * width
    width, seen = 8, chunk.statistics if chunk.has_dictionary_page else None
    if seen is not None and seen.has_min_max and isinstance(seen.min_raw, bytes):
        width += (len(seen.min_raw) + len(seen.max_raw)) // 2
    return max(chunk.total_uncompressed_size, chunk.num_values * width)


def _in_blocks(schema: Any, rows: Ints, sizes: Ints, starts: Ints, stops: Ints) -> Scan:
    """A block for each row group, or for each piece of one that is too large."""
    totals = sizes.sum(axis=1)
    huge = (totals > _LARGEST_GROUP) & (rows > 1)
    wanted = np.clip(totals // (_LARGEST_GROUP // _PIECES_OF_LARGEST), 1, _MOST_PIECES)
    full = np.maximum(np.where(huge, -(-rows // wanted), rows), 1)
    counts = -(-rows // full)
    group, piece = np.repeat(np.arange(len(rows)), counts), runs(counts * 0, counts)
    extras = dict(zip(_EXTRAS, (group, piece, (full * huge)[group]), strict=True))
    # A huge group is downloaded once, as it is expanded, and not again ahead of each piece.
    ranges = {"start": starts[group], "stop": np.where(huge[:, None], starts, stops)[group]}
    lengths = np.minimum(full[group], rows[group] - piece * full[group])
    listed = {name: values.tolist() for name, values in extras.items()}
    return Scan(schema, lengths.tolist(), sizes[group] // counts[group, None], listed, ranges)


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
            for row, group in enumerate(groups):
                chunk, cell = group.column(leaf), (row, column)
                sizes[cell] += _decoded_size(chunk, width)
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                starts[cell] = min(starts[cell], start)
                stops[cell] = max(stops[cell], start + chunk.total_compressed_size)
        rows = np.array([group.num_rows for group in groups], np.int64)
        return _in_blocks(schema, rows, sizes, starts, stops)

    return build_index(files, writer, scan)
