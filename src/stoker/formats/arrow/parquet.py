"""Parquet files. A block is a row group, decoded whole but only in the columns asked for."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stoker.columns import Ints
from stoker.errors import check_choice
from stoker.formats.arrow.chunks import numpy_dtype
from stoker.formats.arrow.files import FileSource, Scan, build_index
from stoker.storage.blocks import BLOCKS
from stoker.storage.files import Extents, Files
from stoker.storage.index import IndexWriter, open_index
from stoker.storage.reader import open_ranged

_INDEX_VERSION = 2
_FOOTER_READ = 64 << 10  # What pyarrow reads first.
_PARSED_FOOTER = 8  # A parsed footer takes about this many times its stored size.


def open_parquet(files: Files, *, int96: str = "us") -> ParquetSource:
    check_choice("int96", int96, ["us", "ns"])
    return ParquetSource(files, int96)


class ParquetSource(FileSource):
    def __init__(self, files: Files, int96: str) -> None:
        index = open_index("parquet", _INDEX_VERSION, files, _build, {"int96": int96})
        super().__init__(files, index, None)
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

    def decode(self, number: int, file: int, fields: Sequence[str]) -> tuple[Any, None]:
        group = number - int(self.first_blocks[file])
        with _open(self.files, file) as stream:

            def read_footer() -> tuple[Any, int]:
                footer = pq.read_metadata(stream)
                return footer, footer.serialized_size * _PARSED_FOOTER

            footer = BLOCKS.get((self.token, "footer", file), read_footer)
            reader = _reader(stream, self.int96, footer)
            places = _leaf_places(reader.schema_arrow)
            leaves = [leaf for name in fields for leaf in places.get(name, ())]
            table = reader.read_row_group(group, leaves, use_threads=False)
            if old := [i for i in leaves if footer.schema.column(i).physical_type == "INT96"]:
                _check_int96(stream, footer, group, old, self.int96)
        return table, None


def _open(files: Files, number: int) -> Any:
    # Arrow's own file reads without the GIL.
    return open_ranged(files, number) if files.store.remote else pa.OSFile(files.local_path(number))


def _reader(stream: Any, int96: str, footer: Any = None) -> Any:
    """pyarrow's reader by column number, since a name with a dot would be taken for a path."""
    return pq.ParquetFile(
        stream,
        metadata=footer,
        pre_buffer=False,
        coerce_int96_timestamp_unit=int96,
        page_checksum_verification=True,
    ).reader


def _check_int96(stream: Any, footer: Any, group: int, leaves: list[int], unit: str) -> None:
    """These old timestamps have both more range than nanoseconds and more digits than micro."""
    for leaf in leaves:
        coarse, fine = (
            _innermost(_reader(stream, each, footer).read_row_group(group, [leaf], False)[0])
            for each in ("us", "ns")
        )
        fits = abs(coarse) < 2**63 // 1000
        if unit == "us" and (fine[fits] % 1000).any():
            raise ValueError('its INT96 timestamps have nanoseconds; pass int96="ns"')
        if unit == "ns" and not fits.all():
            raise ValueError('its INT96 timestamps do not fit nanoseconds; pass int96="us"')


def _innermost(column: Any) -> Any:
    array = column.combine_chunks()
    while array.type.num_fields:
        array = array.field(0) if pa.types.is_struct(array.type) else array.values
    return array.drop_null().cast(pa.int64()).to_numpy()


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


def _build(files: Files, writer: IndexWriter, int96: str) -> dict[str, Any]:
    def scan(files: Files, number: int) -> Scan:
        with _open(files, number) as stream:
            reader = _reader(stream, int96)
            schema, footer = reader.schema_arrow, reader.metadata
        groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
        if any(group.num_rows < 0 for group in groups):
            raise ValueError("a row group has a negative number of rows")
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
        rows = [group.num_rows for group in groups]
        return Scan(schema, rows, sizes, by_column={"start": starts, "stop": stops})

    return build_index(files, writer, scan)
