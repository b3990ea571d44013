"""Converts columns to lists of tokens for `pack`, and to sizes for `bucket`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Blobs, Column, Ints, Nullable, Ragged, offsets_of
from stoker.dataset.node import Node
from stoker.dataset.ops.pack.layout import Layout
from stoker.dataset.ops.resident import StoredFields, StoredGroup
from stoker.dataset.request import Table
from stoker.errors import OptionError
from stoker.features import nested
from stoker.formats.base import ListViews
from stoker.runtime import Runtime
from stoker.tensors.casts import to_builtin_dtype


def stored_tokens(node: Node, dtypes: Mapping[str, str]) -> StoredFields | None:
    """Returns where fields are stored, or None unless they are stored as lists of these dtypes."""
    if (stored := StoredFields.of(node, list(dtypes))) is None:
        return None
    found = zip(stored.names, stored.resident.item_dtypes, dtypes.values(), strict=True)
    for name, stored_dtype, dtype in found:
        feature = stored.leaf.source.features[name]
        if stored.leaf.field_features[name] != feature or not isinstance(feature, nested.Sequence):
            return None
        if stored_dtype is None or stored_dtype != dtype:
            return None
    return stored


def read_token_views(
    group: StoredGroup, nodes: Ints | None, layout: Layout, runtime: Runtime
) -> list[ListViews] | None:
    """Returns zero-copy views of each piece's row, or None if the rows have to be decoded."""
    with runtime.timed("read"):
        lists = group.together.lists(nodes, group.rows(nodes, layout.rows), runtime)
    measured = layout.lengths.tobytes()
    return lists if all(tokens.lengths.tobytes() == measured for tokens in lists or ()) else None


def token_lists(table: Table, names: Sequence[str]) -> tuple[dict[str, Ragged], dict[int, Any]]:
    """Returns the fields as lists of tokens, and a (field, reason) for each rejected row."""
    rejected: dict[int, tuple[str, str]] = {}

    def reject(name: str, index: int, reason: str) -> None:
        rejected.setdefault(int(index), (name, reason))

    lists = {name: _as_lists(table.columns[name], name, partial(reject, name)) for name in names}
    for name in names[1:]:
        for index in np.flatnonzero(lists[name].lengths != lists[names[0]].lengths).tolist():
            remedy = "Pack lists of one length, or leave the field out with select_columns"
            reject(name, index, f"its length is not that of {names[0]!r}. {remedy}")
    return lists, rejected


def ends_in(lists: Ragged, token: float) -> NDArray[np.bool_]:
    """Returns whether each list ends in this token. A token that is an array never matches."""
    ended, non_empty = np.zeros(len(lists), bool), lists.lengths > 0
    if lists.values.ndim == 1:
        ended[non_empty] = lists.values[lists.offsets[1:][non_empty] - 1] == token
    return ended


def _as_lists(column: Column, name: str, reject: Callable[[int, str], None]) -> Ragged:
    """Returns a column as lists that share one numeric array. A null becomes an empty list."""
    if isinstance(column, Nullable):
        present = np.flatnonzero(column.valid)
        lists = _as_lists(column.values, name, lambda index, reason: reject(present[index], reason))
        return Ragged(lists.values, offsets_of(_zero_for_nulls(lists.lengths, column)))
    if isinstance(column, Ragged) and isinstance(column.values, Nullable):
        items = column.values
        for index in np.searchsorted(column.offsets, np.flatnonzero(~items.valid), "right") - 1:
            reject(index, "the list holds a null. Fill it or take it out with map")
        column = Ragged(items.values, offsets_of(items.valid)[column.offsets])
    if isinstance(column, Ragged) and isinstance(column.values, np.ndarray):
        return _as_numeric(column, name)
    if getattr(column, "ndim", 0) > 1:
        return _as_numeric(Ragged.of(to_builtin_dtype(column)), name)
    try:
        rows = [to_builtin_dtype(row) for row in columns.split(column)]
        non_empty = [row for row in rows if len(row)]
        values = np.concatenate(non_empty) if non_empty else np.empty(0, bool)
    except (TypeError, ValueError):
        raise _not_tokens_error(name) from None
    return _as_numeric(Ragged(values, offsets_of([len(row) for row in rows])), name)


def _as_numeric(lists: Ragged, name: str) -> Ragged:
    """Returns the lists with a built-in NumPy dtype, and raises if it is not numeric."""
    if (values := to_builtin_dtype(lists.values)).dtype.kind not in "biuf":
        raise _not_tokens_error(name)
    return Ragged(values, lists.offsets)


def _not_tokens_error(name: str) -> OptionError:
    return OptionError(
        f"Field {name!r} cannot be packed: it does not hold lists of numbers, or of arrays of one "
        "shape. Turn text into tokens with tokenize first."
    )


def stale_lengths_error(finding: str, operation: str) -> OptionError:
    """Returns the error for data that no longer matches its measured lengths."""
    return OptionError(
        f"{finding}. If a function or a table has changed, give {operation} a new key. A "
        "function must not let a row's length depend on chance or on its batch."
    )


def _zero_for_nulls(lengths: Ints, column: Nullable) -> Ints:
    """Expands the lengths of the non-null values to all rows, with 0 for each null."""
    all_lengths = np.zeros(len(column), np.int64)
    all_lengths[column.valid] = lengths
    return all_lengths


def sizes(column: Column, name: str) -> Ints:
    """Returns an integer size for each value, to sort by. The size of a number is its value."""
    match column:
        case Nullable():
            return _zero_for_nulls(sizes(column.values, name), column)
        case {"values": _, "lengths": lengths}:  # Padded audio.
            return np.asarray(lengths, np.int64)
        case Blobs():
            return column.lengths
        case Ragged():
            return column.lengths * math.prod(getattr(column.values, "shape", ())[1:])
        case np.ndarray() if column.ndim > 1:
            return np.full(len(column), math.prod(column.shape[1:]))
        case np.ndarray() if column.dtype.kind in "biuf":
            return _sizes_of_numbers(column)
    return np.array([_size(value, name) for value in columns.split(column)], np.int64)


def _sizes_of_numbers(numbers: Any) -> Ints:
    if numbers.dtype.kind == "f":  # Thousandths are precise enough for durations in seconds.
        numbers = np.clip(np.nan_to_num(numbers.astype(np.float64)), -1e15, 1e15) * 1000
    return numbers.astype(np.int64)


def _size(value: Any, name: str) -> int:
    if isinstance(value, dict) and {"values", "lengths"} <= value.keys():
        return int(value["lengths"])
    if isinstance(value, int | float) or getattr(value, "shape", None) == ():
        return int(_sizes_of_numbers(to_builtin_dtype(value)))
    if hasattr(value, "shape"):
        return math.prod(value.shape)
    if isinstance(value, str | bytes | list | tuple):
        return len(value)
    raise OptionError(
        f"Field {name!r} holds a {type(value).__name__}, which has no length to bucket by. "
        "Choose a field of lists, arrays, text or numbers, or add one with map."
    )
