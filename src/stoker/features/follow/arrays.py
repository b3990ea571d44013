"""Converts between columns of nested lists, in any representation, and an array for each row."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Column, Ints, Ragged
from stoker.errors import DataError
from stoker.features.base import Context


def row_values(column: Column) -> list[Any]:
    """Splits a column into rows. Nested lists of numbers become one array if they are regular."""
    if not isinstance(column, Ragged):
        return columns.split(column)
    shapes, regular = [column.lengths], np.ones(len(column), bool)
    values, offsets = column.values, column.offsets
    while isinstance(values, Ragged):
        lengths, counts = values.lengths, np.diff(offsets)
        shapes.append(np.where(counts > 0, np.append(lengths, 0)[offsets[:-1]], 0))
        regular[owners(counts)[lengths != np.repeat(shapes[-1], counts)]] = False
        values, offsets = values.values, values.offsets[offsets]
    if not isinstance(values, np.ndarray):
        return columns.split(column)
    rows = zip(pairwise(offsets.tolist()), np.column_stack(shapes).tolist(), strict=True)
    return [
        values[start:stop].reshape(*shape, *values.shape[1:])
        if regular[row]
        else columns.split(columns.take(column, slice(row, row + 1)))[0]
        for row, ((start, stop), shape) in enumerate(rows)
    ]


def as_numbers(value: Any, expected: str) -> NDArray[Any]:
    """Converts one row's value to an array of numbers. `expected` describes it, for the error."""
    try:
        array = columns.to_numpy(value) if columns.is_tensor(value) else np.asarray(value)
    except ValueError:
        raise DataError(f"its lists differ in length, or one is null. {expected}") from None
    if array.dtype.kind in "biuf":
        return array
    if array.dtype == object and any(item is None for item in array.flat):
        raise DataError(f"it holds a null. {expected}")
    raise DataError(f"{value!r:.60} is not made of numbers. {expected}")


def parse_rows(
    column: Column, parse: Callable[[Any], NDArray[Any]], empty: NDArray[Any], context: Context
) -> list[NDArray[Any]]:
    """Applies `parse` to each row. A row on which it raises is rejected, and becomes `empty`."""
    return [empty if row is None else row for row in context.parse_each(row_values(column), parse)]


def owners(counts: Ints) -> Ints:
    """Returns the row of each item, given the number of items in each row."""
    return np.repeat(np.arange(len(counts)), counts)


def reject_items(
    is_bad: NDArray[np.bool_], rows: Ints, describe: Callable[[int], str], context: Context
) -> None:
    """Rejects each row that has a bad item, with the description of its first one."""
    items = np.flatnonzero(is_bad)
    if len(items):
        for item in items[np.unique(rows[items], return_index=True)[1]].tolist():
            context.reject(int(rows[item]), describe(item))
