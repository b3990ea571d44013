"""Checks the row and value counts in a Parquet footer, which pyarrow trusts without checking.

A column's pages must hold as many values as the footer claims, and those values must add up to the
claimed number of rows.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from stoker.formats.arrow.pages import first_page_offset, read_pages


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
    start = first_page_offset(chunk)
    claimed, stop, actual = chunk.num_values, start + chunk.total_compressed_size, 0
    for page in read_pages(stream, size, start) if start < stop else ():
        actual += 0 if page.is_dictionary else page.values
        # Old writers left a dictionary's header out of the chunk's size.
        if page.stop >= stop and actual >= claimed:
            break
    if actual != claimed:
        raise ValueError(
            f"its footer claims {claimed:,} values of {chunk.path_in_schema}, and its pages hold "
            f"{'more' if actual > claimed else 'fewer'}"
        )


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
