"""Reshapes each value of a column to the `shape` of a `Value`."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Column, Nullable, Ragged
from stoker.errors import DataError, OptionError
from stoker.features.base import Context

Shape: TypeAlias = tuple[int | None, ...]
Filler: TypeAlias = Callable[[np.dtype[Any]], NDArray[Any]]

_REMEDY = "Change shape, or decode it with stoker.Sequence()"


def reshape_column(
    column: Column, shape: Shape, context: Context, fill: Filler | None = None
) -> Column:
    """Reshapes each value, and rejects those that do not fit.

    This is NumPy's `reshape`, except that nested lists with as many levels as `shape` has axes must
    already have those sizes. `fill(dtype)` returns the number that replaces nulls in lists.
    """
    if isinstance(column, Ragged):
        return _reshape_nested(column, shape, context, fill)
    if isinstance(column, list):
        return columns.collate(
            context.parse_each(column, lambda value: _reshape_value(value, shape))
        )
    if not hasattr(column, "shape"):
        raise _not_numeric_error(shape)
    if _matches(column.shape[1:], shape):
        return column
    if not len(column):
        return column.reshape(0, *(size or 0 for size in shape))
    try:
        # The dtype "V0" takes no memory, so the dummy row only serves to compute the new shape.
        return column.reshape(
            len(column), *_reshape_value(np.empty(column.shape[1:], "V0"), shape).shape
        )
    except DataError as error:
        raise OptionError(f"In every row of a field, {error}.") from None


def _matches(sizes: tuple[int, ...], shape: Shape) -> bool:
    return len(sizes) == len(shape) and all(
        expected in (size, None) for size, expected in zip(sizes, shape, strict=True)
    )


def _reshape_value(value: Any, shape: Shape) -> Any:
    array = value if hasattr(value, "shape") else np.asarray(value)
    if _matches(array.shape, shape):
        return array
    try:
        return array.reshape([-1 if size is None else size for size in shape])
    except (ValueError, RuntimeError):
        raise DataError(_mismatch_message(math.prod(array.shape), shape)) from None


def _mismatch_message(count: int, shape: Shape) -> str:
    return f"{count} numbers do not fill the shape {shape}. {_REMEDY}"


def _not_numeric_error(shape: Shape) -> OptionError:
    return OptionError(f"shape={shape} needs numbers. Give stoker.Value a dtype to parse text.")


def _reshape_nested(lists: Ragged, shape: Shape, context: Context, fill: Filler | None) -> Column:
    # `levels` gets a pair for each level of nesting: the lengths of its lists, and the index of
    # each row's first list.
    levels, values, offsets = [], lists, np.arange(len(lists) + 1)
    while isinstance(values, Ragged | Nullable):
        if isinstance(values, Ragged):
            levels.append((values.lengths, offsets))
            values, offsets = values.values, values.offsets[offsets]
        elif fill is not None and isinstance(values.values, np.ndarray):
            filled = np.full((len(values), *values.values.shape[1:]), fill(values.values.dtype))
            filled[values.valid] = values.values
            values = filled
        else:
            remedy = "Pass fill=, or decode it with stoker.Sequence()"
            for row in _rows_containing(offsets, ~values.valid):
                context.reject(row, f"an array of shape {shape} cannot hold a null. {remedy}")
            values, offsets = values.values, columns.offsets_of(values.valid)[offsets]
    if not isinstance(values, np.ndarray):
        if columns.length(values):
            raise _not_numeric_error(shape)
        values = np.empty(0)
    if len(shape) == len(levels) + values.ndim - 1 > 1:
        for (lengths, starts), size in zip(levels, shape, strict=False):
            for row in _rows_containing(starts, lengths != size) if size is not None else ():
                context.reject(row, f"its lists do not have the shape {shape}. {_REMEDY}")
        if None in shape[1:] and _matches(values.shape[1:], shape[len(levels) :]):
            return lists
    flat = Ragged(values.reshape(-1), offsets * math.prod(values.shape[1:]))
    return _reshape_flat(flat, shape, context)


def _rows_containing(starts: Any, marked: NDArray[np.bool_]) -> list[int]:
    """Returns the rows that contain a marked item, given the index of each row's first item."""
    return np.unique(np.searchsorted(starts, np.flatnonzero(marked), "right") - 1).tolist()


def _reshape_flat(lists: Ragged, shape: Any, context: Context) -> Column:
    if None in shape[1:] or 0 in shape[1:]:
        return reshape_column(columns.split(lists), shape, context)
    values, lengths, slice_size = lists.values, lists.lengths, math.prod(shape[1:])
    fits = lengths % slice_size == 0 if shape[0] is None else lengths == shape[0] * slice_size
    if not fits.all():
        for index in np.flatnonzero(~fits).tolist():
            context.reject(index, _mismatch_message(lengths[index], shape))
        values = values[np.repeat(fits, lengths)]
    if shape[0] is None:
        return Ragged(
            values.reshape(-1, *shape[1:]), columns.offsets_of(lengths * fits // slice_size)
        )
    if fits.all():
        return values.reshape(len(lists), *shape)
    shaped = np.zeros((len(lists), *shape), values.dtype)
    shaped[fits] = values.reshape(fits.sum(), *shape)
    return shaped
