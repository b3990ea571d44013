"""Reads and replaces the values at a path of names inside a column of dicts or lists of dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Column, Ints, Nullable, Ragged
from stoker.errors import FieldError, unknown_message
from stoker.features.base import Context

Path: TypeAlias = tuple[str, ...]


class Edit(NamedTuple):
    """A change to the values at a path. Both columns have a value for every row."""

    path: Path
    values: Column | None  # The new values, or None to keep the old ones.
    keep: Ragged | None  # Whether each object stays, or None if they all do.

    def take(self, rows: Ints) -> Edit:
        values, keep = (part if part is None else columns.take(part, rows) for part in self[1:])
        return Edit(self.path, values, keep)


def get(column: Column, path: Path, context: Context) -> Column:
    """Returns the values at a path. A row is rejected if it has no such entry."""
    if not path:
        return column
    if isinstance(column, Nullable):
        values = get(column.values, path, context.subset(np.flatnonzero(column.valid)))
        return columns.nullable(values, column.valid)
    if isinstance(column, Ragged):
        return Ragged(get(column.values, path, context.items(column.offsets)), column.offsets)
    if isinstance(column, dict):
        if path[0] not in column:
            raise FieldError(unknown_message("field", path[0], column))
        return get(column[path[0]], path[1:], context)
    return context.parse_each(column, lambda value: _get_in_value(value, path))


def _get_in_value(value: Any, path: Path, in_list: bool = False) -> Any:
    if not path or value is None:
        return value
    if is_list(value) and not in_list:
        return [_get_in_value(item, path, True) for item in value]
    if not isinstance(value, Mapping) or path[0] not in value:
        names = value if isinstance(value, Mapping) else ()
        raise ValueError(unknown_message("entry", path[0], names))
    return _get_in_value(value[path[0]], path[1:], in_list)


def without_nulls(column: Column) -> tuple[Column, NDArray[np.bool_]]:
    """Returns the values that are not null, and a mask of their rows."""
    if isinstance(column, Nullable):
        values, valid = without_nulls(column.values)
        return values, columns.nullable(Nullable(values, valid), column.valid).valid
    if not isinstance(column, list):
        return column, np.ones(columns.length(column), bool)
    valid = np.array([value is not None for value in column], bool)
    return list(compress(column, valid)), valid


def counts(column: Column) -> Ints:
    """Returns the length of each row's list. It is 0 for a null, and -1 for any other value."""
    values, valid = without_nulls(column)
    lengths = np.zeros(len(valid), np.int64)
    if isinstance(values, Ragged):
        lengths[valid] = values.lengths
    elif isinstance(values, list):
        lengths[valid] = [len(value) if is_list(value) else -1 for value in values]
    else:
        lengths[valid] = values.shape[1] if getattr(values, "ndim", 0) > 1 else -1
    return lengths


def put(column: Column, edits: list[Edit]) -> Column:
    """Returns a column with the edits made. In a list of dicts, whole dicts are removed."""
    if isinstance(column, Nullable):
        rows = np.flatnonzero(column.valid)
        edited = put(column.values, [edit.take(rows) for edit in edits])
        return columns.nullable(edited, column.valid)
    if not edits[0].path:
        _, values, keep = edits[0]
        values = column if values is None else values
        return values if keep is None else _select(values, keep)
    if isinstance(column, dict):
        return _put_in_dict(column, edits, put)
    if isinstance(column, Ragged):
        in_items = [Edit(path, _items(new), None) for path, new, _ in edits if new is not None]
        if in_items:
            column = Ragged(put(column.values, in_items), column.offsets)
        flags = _kept_by_all(edit.keep.values for edit in edits if edit.keep is not None)
        return column if flags is None else _select(column, Ragged(flags, column.offsets))
    by_row = [
        [Edit(edit.path, *pair) for pair in zip(*_rows(edit, len(column)), strict=True)]
        for edit in edits
    ]
    return [_put_in_value(value, of_row) for value, *of_row in zip(column, *by_row, strict=True)]


def _rows(edit: Edit, count: int) -> list[list[Any]]:
    return [[None] * count if part is None else columns.split(part) for part in edit[1:]]


def _put_in_dict(parts: Any, edits: list[Edit], put_part: Callable[[Any, list[Edit]], Any]) -> Any:
    by_name: dict[str, list[Edit]] = {}
    for edit in edits:
        by_name.setdefault(edit.path[0], []).append(edit._replace(path=edit.path[1:]))
    return {**parts, **{name: put_part(parts[name], inner) for name, inner in by_name.items()}}


def _put_in_value(value: Any, edits: list[Any]) -> Any:
    """Like `put`, for one row. The edits hold that row's values."""
    if value is None:
        return None
    if not edits[0].path:
        _, new, keep = edits[0]
        value = value if new is None else new
        return value if keep is None else _select_in_value(value, keep)
    if isinstance(value, Mapping):
        return _put_in_dict(value, edits, _put_in_value)
    keep = _kept_by_all(edit.keep for edit in edits if edit.keep is not None)
    changes = [edit for edit in edits if edit.values is not None]
    return [
        _put_in_value(item, [Edit(path, new[index], None) for path, new, _ in changes])
        if changes
        else item
        for index, item in enumerate(value)
        if keep is None or keep[index]
    ]


def _kept_by_all(flags: Iterable[NDArray[np.bool_]]) -> NDArray[np.bool_] | None:
    return np.logical_and.reduce(listed) if (listed := list(flags)) else None


def _items(column: Column) -> Column:
    """Returns the items of all the lists of a column."""
    return Ragged.of(without_nulls(column)[0]).values


def _select(column: Column, keep: Ragged) -> Column:
    """Keeps, in each row's list, the items that `keep` marks."""
    if isinstance(column, Nullable):
        rows = np.flatnonzero(column.valid)
        return Nullable(_select(column.values, columns.take(keep, rows)), column.valid)
    if isinstance(column, np.ndarray) and column.ndim > 1:
        column = Ragged.of(column)
    if isinstance(column, Ragged):
        items = columns.take(column.values, np.flatnonzero(keep.values))
        return Ragged(items, columns.offsets_of(keep.values)[keep.offsets])
    pairs = zip(columns.split(column), columns.split(keep), strict=True)
    return [None if value is None else _select_in_value(value, flags) for value, flags in pairs]


def _select_in_value(value: Any, keep: NDArray[np.bool_]) -> Any:
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        # JSON writes 2.0 as 2, so integers and floats are mixed in a list of floats.
        dtype = np.float64 if kinds == {int, float} else None
        value = np.array(value, dtype) if dtype else columns.collate(list(value))
        value = value if len(value) else np.empty(0, np.int64)
    if keep.all():
        return value
    return list(compress(value, keep)) if isinstance(value, list) else value[keep]


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
