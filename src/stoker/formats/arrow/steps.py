"""Limits the rows that are decoded in one step, for columns that expand to many times their size.

A dictionary, a run or a shared prefix lets a few stored bytes stand for any number of long values.
The footer's sizes therefore say little, and the limit comes from the largest that a row can be.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from stoker import _native
from stoker.formats.arrow.chunks import is_bytes, is_list, is_text, numpy_dtype
from stoker.formats.arrow.pages import Page, first_page_offset, read_pages
from stoker.storage.blocks import memory_limit

types = pa.types

# A row group that takes at most a quarter of the memory needs no limit. In a larger one, a step
# takes at most a sixteenth.
_GROUP_DIVISOR, _STEP_DIVISOR = 4, 16
# The length of a list is unknown until it is decoded. This many rows of average length are decoded
# together, as a batch would be.
_MIN_LIST_ROWS = 32
_MERGED_BYTES = 1 << 20
_OFFSET_BYTES = 8
# Finding the longest value means decompressing the dictionary. If its values average this size, the
# pages are first checked for whether any value repeats.
_LARGE_VALUE_BYTES = 256
_DICTIONARY_ENCODINGS, _DELTA_BYTE_ARRAY = (2, 8), 7
_CODECS = {"LZ4": "lz4_raw"}


class _ColumnChunk:
    """Works out limits on the decoded size of a Parquet column chunk from its pages."""

    def __init__(self, stream: Any, file_size: int, chunk: Any, column: Any, type: Any) -> None:
        self._stream, self._file_size, self._chunk = stream, file_size, chunk
        self.values: int = chunk.num_values
        self.is_list = column.max_repetition_level > 0
        # The size of every value, or 0 if it varies. An Arrow dictionary is not expanded.
        self._width: int = getattr(numpy_dtype(type), "itemsize", 0)
        if not self._width and (column.physical_type != "BYTE_ARRAY" or types.is_dictionary(type)):
            self._width = max(column.length, 0) + _OFFSET_BYTES
        self.has_prefixes = not self._width and "DELTA_BYTE_ARRAY" in chunk.encodings

    def total_bytes(self, share: int) -> int:
        """Returns a limit on the size of all the values. Any limit under `share` will do."""
        if self._width:
            return self.values * self._width
        stored = self._chunk.total_uncompressed_size
        total = stored + self.values * _OFFSET_BYTES
        if self.has_prefixes or self.values * stored <= share:
            return total + self.values * stored
        if not (dictionary := self._dictionary):
            return total
        if dictionary.size >= _LARGE_VALUE_BYTES * dictionary.values:
            coded = (page.values for page in self.pages if page.encoding in _DICTIONARY_ENCODINGS)
            if 0 <= (repeated := (sum(coded) - dictionary.values) * dictionary.size) <= share:
                return total + repeated
        return total + self.values * self._longest_in_dictionary

    def value_bytes(self) -> int:
        """Returns a limit on the average size of consecutive values."""
        if self._width:
            return self._width
        sizes = [
            page.size if page.encoding == _DELTA_BYTE_ARRAY else page.size // max(page.values, 1)
            for page in self.pages
        ]
        return max([*sizes, self._longest_in_dictionary]) + _OFFSET_BYTES

    def _all_pages(self) -> Iterator[Page]:
        start = first_page_offset(self._chunk)
        stop = start + self._chunk.total_compressed_size
        pages = read_pages(self._stream, self._file_size, start)
        return takewhile(lambda page: page.start < stop, pages)

    @cached_property
    def pages(self) -> list[Page]:
        return [page for page in self._all_pages() if not page.is_dictionary]

    @cached_property
    def _dictionary(self) -> Page | None:
        page = next(self._all_pages(), None)
        return page if page and page.is_dictionary else None

    @cached_property
    def _longest_in_dictionary(self) -> int:
        if not (page := self._dictionary):
            return 0
        if page.stop <= self._file_size:
            self._stream.seek(page.start)
            data, codec = self._stream.read(page.stop - page.start), self._chunk.compression
            # This fails for Hadoop's framing of LZ4, and for damage that decoding will report.
            with suppress(pa.ArrowException, OSError, ValueError):
                if codec != "UNCOMPRESSED":
                    data = pa.decompress(data, page.size, _CODECS.get(codec, codec))
                return _native.longest_plain_value(np.frombuffer(data, np.uint8))
        return page.size


def safe_step_rows(
    stream: Any, file_size: int, footer: Any, group: int, leaves: Mapping[int, Any], row_bytes: int
) -> int:
    """Returns how many rows of a Parquet row group can be decoded at once within the memory limit.

    `leaves` maps the number of each column that is read to its Arrow type. It may leave out columns
    of single numbers, which take `row_bytes` together.
    """
    metadata, schema = footer.row_group(group), footer.schema
    columns = [
        _ColumnChunk(stream, file_size, metadata.column(leaf), schema.column(leaf), type)
        for leaf, type in leaves.items()
    ]
    rows, group_limit = metadata.num_rows, memory_limit() // _GROUP_DIVISOR
    share = group_limit // (2 * len(columns) + 1)
    totals = [column.total_bytes(share) for column in columns]
    if sum(totals) + rows * row_bytes <= group_limit:
        return rows
    budget, row_bytes, limits = memory_limit() // _STEP_DIVISOR, row_bytes + 1, [rows]
    for column, total in zip(columns, totals, strict=True):
        if total <= share:
            continue
        value_bytes = column.value_bytes()
        # The limits for lists and prefixes are far above the usual size, so they are not added up.
        if column.has_prefixes:
            limits.append(budget // (value_bytes * column.values // rows + 1))
        else:
            row_bytes += value_bytes * column.values // rows
        if column.is_list:
            longest = max((page.values for page in column.pages), default=0)
            limits.append(max(budget // (value_bytes * longest + 1), _MIN_LIST_ROWS))
    return max(min(budget // row_bytes, *limits), 1)


def merge_batches(batches: Iterable[Any]) -> Iterator[Any]:
    """Joins consecutive small record batches, because each part of a block costs time to use."""
    pending: list[Any] = []
    nbytes, limit = 0, min(_MERGED_BYTES, memory_limit() // _STEP_DIVISOR)
    for batch in batches:
        if (size := batch.get_total_buffer_size()) + nbytes > limit:
            yield from _merged(pending)
            pending, nbytes = [], 0
        pending.append(batch)
        nbytes += size
        if nbytes > limit:
            yield pending.pop()
            nbytes = 0
    yield from _merged(pending)


def _merged(batches: list[Any]) -> list[Any]:
    if len(batches) < 2:
        return batches
    return pa.Table.from_batches(batches).combine_chunks().to_batches()


def split_batch(batch: Any) -> list[Any]:
    """Slices a record batch whose views or runs expand to more than a step may take."""
    row_bytes = sum(map(_expanded_row_bytes, batch.columns))
    if not np.any(row_bytes):
        return [batch]
    budget = max(memory_limit() // _STEP_DIVISOR, 1)
    if np.ndim(row_bytes):
        cuts = np.flatnonzero(np.diff(np.cumsum(row_bytes) // budget, prepend=0)).tolist()
    else:
        cuts = [*range(0, len(batch), max(budget // row_bytes, 1))]
    bounds = sorted({0, *cuts, len(batch)})
    return [batch.slice(start, stop - start) for start, stop in pairwise(bounds)]


def _expanded_row_bytes(array: Any) -> Any:
    """Returns the bytes that each row, or any row at most, takes once views and runs are copied."""
    type = array.type
    if not len(array):
        return 0
    if types.is_struct(type):
        return sum(_expanded_row_bytes(array.field(i)) for i in range(type.num_fields))
    if types.is_string_view(type) or types.is_binary_view(type):
        # A view has 16 bytes, and starts with the length of its value.
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return views[::4].clip(0).astype(np.int64)
    if types.is_list_view(type) or types.is_large_list_view(type):
        width = 8 if types.is_large_list_view(type) else 4
        sizes = np.frombuffer(array.buffers()[2], f"i{width}", len(array), width * array.offset)
        return sizes.clip(0).astype(np.int64) * _largest_value(array.values)
    return _largest_value(array.values) if types.is_run_end_encoded(type) else 0


def _largest_value(array: Any) -> int:
    """Returns a limit on the bytes of any one value of an array."""
    import pyarrow.compute as pc

    type = array.type
    if (dtype := numpy_dtype(type)) is not None:
        return dtype.itemsize
    array.validate(full=True)
    if types.is_struct(type):
        return sum(_largest_value(array.field(i)) for i in range(type.num_fields))
    if is_list(type) and not (types.is_run_end_encoded(type) or types.is_map(type)):
        longest = pc.max(pc.list_value_length(array)).as_py() or 0
        return longest * _largest_value(array.values) + _OFFSET_BYTES
    if (expanded := np.max(_expanded_row_bytes(array))) or "view" in str(type):
        return int(expanded) + _OFFSET_BYTES
    if is_text(type) or is_bytes(type):
        return (pc.max(pc.binary_length(array)).as_py() or 0) + _OFFSET_BYTES
    return array.get_total_buffer_size() // max(len(array), 1) + _OFFSET_BYTES
