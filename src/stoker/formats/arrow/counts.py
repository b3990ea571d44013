"""Checks the row and value counts in a Parquet footer, which pyarrow trusts without checking.

A column's pages must hold as many values as the footer claims, and those values must add up to the
claimed number of rows.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

# The size of a read, which can cover several small pages. A header with statistics may need more.
_READ_BYTES = 4 << 10
_MAX_HEADER_BYTES = 16 << 20
# Maps the type of a data page (version 1 or 2) to the id of the header field that describes it.
_DATA_HEADERS = {0: 5, 3: 8}
_PAGE_TYPES = range(4)  # Data, index, dictionary, and data of version 2.
_MAX_DEPTH = 8
# Type codes of Thrift's compact protocol.
_TRUE, _FALSE, _BYTE, _I64, _BINARY, _STRUCT = 1, 2, 3, 6, 8, 12


def check_footer(stream: Any, size: int, footer: Any) -> None:
    """Raises `ValueError` if the counts disagree. Pages are read only if a count is suspicious."""
    groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
    total = sum(group.num_rows for group in groups)
    # Some writers leave the file's own count at 0.
    if footer.num_rows not in (0, total) or any(group.num_rows < 0 for group in groups):
        raise ValueError(f"its footer claims {footer.num_rows:,} rows, its row groups {total:,}")
    flat_columns = [
        not footer.schema.column(i).max_repetition_level for i in range(footer.num_columns)
    ]
    for group in groups:
        rows, chunks = group.num_rows, [*map(group.column, range(len(flat_columns)))]
        counts = [chunk.num_values for chunk in chunks]
        for count, is_flat in zip(counts, flat_columns, strict=True):
            if count < rows or (count > rows and (is_flat or not rows)):
                raise ValueError(f"its footer claims {rows:,} rows of a column of {count:,} values")
        # Memory is allocated from the row count, so the pages are checked now if a group claims
        # no rows, or more rows than it has bytes.
        stored_bytes = min(sum(chunk.total_compressed_size for chunk in chunks), size)
        if not 0 < rows <= stored_bytes:
            check_pages(stream, size, chunks)


def check_pages(stream: Any, size: int, chunks: list[Any]) -> None:
    """Checks the value count of the smallest of a row group's column chunks against its pages."""
    if not chunks:
        return
    chunk = min(chunks, key=lambda chunk: chunk.total_compressed_size)
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    claimed, stop, actual = chunk.num_values, start + chunk.total_compressed_size, 0
    for count, page_end in _pages(stream, size, start) if start < stop else ():
        actual += count
        # Old writers left a dictionary's header out of the chunk's size.
        if page_end >= stop and actual >= claimed:
            break
    if actual != claimed:
        raise ValueError(
            f"its footer claims {claimed:,} values of {chunk.path_in_schema}, and its pages hold "
            f"{'more' if actual > claimed else 'fewer'}"
        )


def _pages(stream: Any, size: int, offset: int) -> Iterator[tuple[int, int]]:
    """Yields the value count and end offset of each page, until the data is no longer a page."""
    window, window_start = b"", offset
    while 0 < offset < size:
        try:
            header, header_end = _read_struct(window, offset - window_start)
            # Fields 1 and 3 of a page header are the page's type and stored size.
            # Field 1 of the nested data page header is the number of values.
            page_type, length = header[1], header[3]
            count = header[_DATA_HEADERS[page_type]][1] if page_type in _DATA_HEADERS else 0
            if page_type not in _PAGE_TYPES or min(length, count) < 0:
                return
        except IndexError:
            available = max(window_start + len(window) - offset, 0)
            if available >= _MAX_HEADER_BYTES:
                return
            stream.seek(offset)
            window, window_start = stream.read(max(_READ_BYTES, 4 * available)), offset
            if len(window) <= available:
                return
        except (ValueError, KeyError, TypeError):
            return
        else:
            offset = window_start + header_end + length
            yield count, offset


def _read_struct(data: bytes, offset: int, depth: int = 0) -> tuple[dict[int, Any], int]:
    """Parses a Thrift struct. Returns its integers and nested structs by field id, and its end."""
    fields: dict[int, Any] = {}
    field_id = 0
    while field_header := data[offset]:
        # The low four bits are the type. The high four are the increase in the field's id, or 0 if
        # the id follows as a number of its own.
        type_code, field_id, offset = field_header & 15, field_id + (field_header >> 4), offset + 1
        if field_header < 16:
            field_id, offset = _read_varint(data, offset)
            field_id >>= 1
        if type_code == _STRUCT and depth < _MAX_DEPTH:
            fields[field_id], offset = _read_struct(data, offset, depth + 1)
        elif _BYTE < type_code <= _I64:
            value, offset = _read_varint(data, offset)
            fields[field_id] = (value >> 1) ^ -(value & 1)  # Undo the zigzag encoding.
        elif type_code == _BINARY:
            offset = sum(_read_varint(data, offset))  # Skip the length and that many bytes.
        elif type_code not in (_TRUE, _FALSE):
            raise ValueError("no page header has such a field")
    return fields, offset + 1


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Returns an unsigned integer stored in groups of seven bits, and the offset after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte, offset = data[offset], offset + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, offset
    raise ValueError("a number is too long")


def checked_batches(batches: Iterable[Any], group: Any, leaves: Mapping[int, str]) -> Iterator[Any]:
    """Yields a row group's batches, and raises `ValueError` if they do not add up to its rows.

    `leaves` maps the index of each Parquet column that was read to the name of its field.
    """
    if not leaves:
        yield from batches
        return
    rows, values, (leaf, name) = 0, 0.0, next(iter(leaves.items()))
    for batch in batches:
        rows, values = rows + len(batch), values + _stored_values(batch[name])
        yield batch
    # pyarrow stops at the claimed number of rows, even if lists remain.
    if rows < group.num_rows or values < group.column(leaf).num_values:
        comparison = "fewer" if rows < group.num_rows else "more"
        raise ValueError(
            f"its footer claims {group.num_rows:,} rows, and its pages hold {comparison}"
        )


def _stored_values(array: Any, has_nulls: bool = False) -> float:
    """Counts the values that Parquet stores for an array's first leaf column.

    A null or an empty list counts as one value. Returns NaN for fixed-size lists with nulls at or
    above them, for which the count is hard to derive.
    """
    array = getattr(array, "storage", array)
    if not (array.type.num_fields and len(array)):
        return len(array)
    has_nulls = has_nulls or array.null_count > 0
    if pa.types.is_struct(array.type):
        return _stored_values(array.field(0), has_nulls)
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        items = array.values.slice(array.offset * size, len(array) * size)
        return math.nan if has_nulls or not size else _stored_values(items)
    offsets = _integers(array.offsets)
    lengths = _integers(array.sizes) if hasattr(array, "sizes") else np.diff(offsets)
    items = array.values.slice(int(offsets[0]), int(lengths.sum()))
    return len(array) - int(np.count_nonzero(lengths)) + _stored_values(items)


def _integers(array: Any) -> Any:
    """Returns an integer array's values. `to_numpy` is avoided because it imports pandas."""
    width = array.type.byte_width
    return np.frombuffer(array.buffers()[1], f"i{width}", len(array), array.offset * width)
