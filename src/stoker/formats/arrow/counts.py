"""Checks of the counts in a Parquet footer, which pyarrow takes on trust.

A column's pages must hold the values that the footer claims, and those must make its rows.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

_WINDOW = 4 << 10  # Small pages share a read. A header may be longer, by its statistics.
_LARGEST_HEADER = 16 << 20
_DATA_HEADERS = {0: 5, 3: 8}  # By a page's type, the field that describes its values.
_PAGE_TYPES = range(4)
_DEEPEST = 8
_TRUE, _FALSE, _BYTE, _I64, _BINARY, _STRUCT = 1, 2, 3, 6, 8, 12  # Types in Thrift's compact form.


def check_footer(stream: Any, size: int, footer: Any) -> None:
    """Refuses counts that disagree. Pages are looked at only where a count is suspect."""
    groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
    total = sum(group.num_rows for group in groups)
    # Some writers leave the file's own count at 0.
    if footer.num_rows not in (0, total) or any(group.num_rows < 0 for group in groups):
        raise ValueError(f"its footer claims {footer.num_rows:,} rows, its row groups {total:,}")
    flat = [not footer.schema.column(i).max_repetition_level for i in range(footer.num_columns)]
    for group in groups:
        rows, chunks = group.num_rows, [*map(group.column, range(len(flat)))]
        counts = [chunk.num_values for chunk in chunks]
        for count, exact in zip(counts, flat, strict=True):
            if count < rows or (count > rows and (exact or not rows)):
                raise ValueError(f"its footer claims {rows:,} rows of a column of {count:,} values")
        # Memory goes by the count, so one that is out of proportion to the file is checked now.
        stored = min(sum(chunk.total_compressed_size for chunk in chunks), size)
        if not 0 < rows <= stored:
            check_pages(stream, size, chunks)


def check_pages(stream: Any, size: int, chunks: list[Any]) -> None:
    """Counts the values in the pages of the smallest of a row group's column chunks."""
    if not chunks:
        return
    chunk = min(chunks, key=lambda chunk: chunk.total_compressed_size)
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    claimed, stop, held = chunk.num_values, start + chunk.total_compressed_size, 0
    for count, end in _pages(stream, size, start) if start < stop else ():
        held += count
        # Old writers left a dictionary's header out of the chunk's size.
        if end >= stop and held >= claimed:
            break
    if held != claimed:
        raise ValueError(
            f"its footer claims {claimed:,} values of {chunk.path_in_schema}, and its pages hold "
            f"{'more' if held > claimed else 'fewer'}"
        )


def _pages(stream: Any, size: int, at: int) -> Iterator[tuple[int, int]]:
    """The values in each page from an offset on, and where it ends, for as long as pages last."""
    window, base = b"", at
    while 0 < at < size:
        try:
            header, end = _struct(window, at - base)
            kind, length = header[1], header[3]
            count = header[_DATA_HEADERS[kind]][1] if kind in _DATA_HEADERS else 0
            if kind not in _PAGE_TYPES or min(length, count) < 0:
                return
        except IndexError:
            seen = max(base + len(window) - at, 0)
            if seen >= _LARGEST_HEADER:
                return
            stream.seek(at)
            window, base = stream.read(max(_WINDOW, 4 * seen)), at
            if len(window) <= seen:
                return
        except (ValueError, KeyError, TypeError):
            return
        else:
            at = base + end + length
            yield count, at


def _struct(data: bytes, at: int, depth: int = 0) -> tuple[dict[int, Any], int]:
    """A struct's whole numbers and structs by field, and where it ends."""
    fields: dict[int, Any] = {}
    field = 0
    while head := data[at]:
        kind, field, at = head & 15, field + (head >> 4), at + 1
        if head < 16:
            field, at = _varint(data, at)
            field >>= 1
        if kind == _STRUCT and depth < _DEEPEST:
            fields[field], at = _struct(data, at, depth + 1)
        elif _BYTE < kind <= _I64:
            value, at = _varint(data, at)
            fields[field] = (value >> 1) ^ -(value & 1)
        elif kind == _BINARY:
            at = sum(_varint(data, at))
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("no page header has such a field")
    return fields, at + 1


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise ValueError("a number is too long")


def counted(batches: Iterable[Any], group: Any, leaves: Mapping[int, str]) -> Iterator[Any]:
    """A row group's batches, which must come to its rows. `leaves` names the columns read."""
    if not leaves:
        yield from batches
        return
    rows, values, (leaf, name) = 0, 0.0, next(iter(leaves.items()))
    for batch in batches:
        rows, values = rows + len(batch), values + _stored_values(batch[name])
        yield batch
    # pyarrow stops at the claimed number of rows, even if lists remain.
    if rows < group.num_rows or values < group.column(leaf).num_values:
        odd = "fewer" if rows < group.num_rows else "more"
        raise ValueError(f"its footer claims {group.num_rows:,} rows, and its pages hold {odd}")


def _stored_values(array: Any, nulls: bool = False) -> float:
    """How many values Parquet stores in an array's first leaf: a null or an empty list is one.

    NaN where nulls above lists of a fixed size make that hard to say.
    """
    array = getattr(array, "storage", array)
    if not (array.type.num_fields and len(array)):
        return len(array)
    nulls = nulls or array.null_count > 0
    if pa.types.is_struct(array.type):
        return _stored_values(array.field(0), nulls)
    if pa.types.is_fixed_size_list(array.type):
        size = array.type.list_size
        items = array.values.slice(array.offset * size, len(array) * size)
        return math.nan if nulls or not size else _stored_values(items)
    offsets = _integers(array.offsets)
    lengths = _integers(array.sizes) if hasattr(array, "sizes") else np.diff(offsets)
    items = array.values.slice(int(offsets[0]), int(lengths.sum()))
    return len(array) - int(np.count_nonzero(lengths)) + _stored_values(items)


def _integers(array: Any) -> Any:
    """As `to_numpy`, which would import pandas."""
    width = array.type.byte_width
    return np.frombuffer(array.buffers()[1], f"i{width}", len(array), array.offset * width)
