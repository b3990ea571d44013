"""Decoded columns as lists of tokens, or as sizes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Ints, Nullable, Ragged, offsets_of
from stoker.dataset.node import Node
from stoker.dataset.ops.exclude import Exclude
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.views import Rename, Select, SelectColumns
from stoker.dataset.request import Request, Table
from stoker.errors import OptionError
from stoker.features import nested
from stoker.formats.base import ListViews, Reading
from stoker.tensors.casts import to_builtin_dtype


def read_token_views(node: Node, request: Request) -> list[ListViews] | None:
    """The requested fields where their source holds them, if decoding would change nothing."""
    while isinstance(node, Select | SelectColumns | Rename | Exclude):
        request = node.forward(request)
        node = node.child
    if not (isinstance(node, Leaf) and request.fields and len(request.rows)):
        return None
    for name in request.fields:
        feature = node.source.features[name]
        if node.chosen[name] != feature or not isinstance(feature, nested.Sequence):
            return None
    reading = Reading(lambda *_, **__: None, request.runtime)
    with request.runtime.timed("read"):
        return node.source.read_views(request.rows, request.fields, reading)


def lists_of(table: Table, names: Sequence[str]) -> tuple[dict[str, Ragged], dict[int, Any]]:
    """Fields as lists of tokens, and the field and the reason for each row that is unfit."""
    unfit: dict[int, tuple[str, str]] = {}

    def reject(name: str, index: int, reason: str) -> None:
        unfit.setdefault(int(index), (name, reason))

    lists = {name: _token_lists(table.columns[name], name, partial(reject, name)) for name in names}
    for name in names[1:]:
        for index in np.flatnonzero(lists[name].lengths != lists[names[0]].lengths).tolist():
            reject(name, index, f"its length is not that of {names[0]!r}. Pack equal lists only")
    return lists, unfit


def _token_lists(column: Column, name: str, reject: Callable[[int, str], None]) -> Ragged:
    """A column as lists cut from one array of numbers. A null is an empty list."""
    if isinstance(column, Nullable):
        present = np.flatnonzero(column.valid)
        lists = _token_lists(column.values, name, lambda index, why: reject(present[index], why))
        return Ragged(lists.values, offsets_of(_spread(lists.lengths, column)))
    if isinstance(column, Ragged) and isinstance(column.values, Nullable):
        gaps = column.values
        for index in np.searchsorted(column.offsets, np.flatnonzero(~gaps.valid), "right") - 1:
            reject(index, "the list holds a null. Fill it or take it out with map")
        column = Ragged(gaps.values, offsets_of(gaps.valid)[column.offsets])
    if isinstance(column, Ragged) and isinstance(column.values, np.ndarray):
        return _checked(column, name)
    if getattr(column, "ndim", 0) > 1:
        return _checked(Ragged.of(to_builtin_dtype(column)), name)
    try:
        rows = [to_builtin_dtype(row) for row in columns.split(column)]
        filled = [row for row in rows if len(row)]
        values = np.concatenate(filled) if filled else np.empty(0, bool)
    except (TypeError, ValueError):
        raise _not_tokens(name) from None
    return _checked(Ragged(values, offsets_of([len(row) for row in rows])), name)


def _checked(lists: Ragged, name: str) -> Ragged:
    if (values := to_builtin_dtype(lists.values)).dtype.kind not in "biuf":
        raise _not_tokens(name)
    return Ragged(values, lists.offsets)


def _not_tokens(name: str) -> OptionError:
    return OptionError(
        f"Field {name!r} cannot be packed: it does not hold lists of numbers, or of arrays of one "
        "shape. Turn text into tokens with map first."
    )


def stale(finding: str, verb: str) -> OptionError:
    return OptionError(
        f"{finding}. If a function or a table has changed, give {verb} a new key. A function must "
        "not let a row's length depend on chance or on its batch."
    )


def _spread(lengths: Ints, column: Nullable) -> Ints:
    every = np.zeros(len(column), np.int64)
    every[column.valid] = lengths
    return every


def sizes(column: Column, name: str) -> Ints:
    """Whole numbers that rise with the size of each value. A number is its own size."""
    match column:
        case Nullable():
            return _spread(sizes(column.values, name), column)
        case Blobs():
            return column.lengths
        case Ragged():
            return column.lengths * math.prod(getattr(column.values, "shape", ())[1:])
        case np.ndarray() if column.ndim > 1:
            return np.full(len(column), math.prod(column.shape[1:]))
        case np.ndarray() if column.dtype.kind in "biuf":
            return _from_numbers(column)
    return np.array([_size(value, name) for value in columns.split(column)], np.int64)


def _from_numbers(numbers: Any) -> Ints:
    if numbers.dtype.kind == "f":  # In thousandths, which is fine enough for seconds.
        numbers = np.clip(np.nan_to_num(numbers.astype(np.float64)), -1e15, 1e15) * 1000
    return numbers.astype(np.int64)


def _size(value: Any, name: str) -> int:
    if isinstance(value, int | float) or getattr(value, "shape", None) == ():
        return int(_from_numbers(to_builtin_dtype(value)))
    if hasattr(value, "shape"):
        return math.prod(value.shape)
    if isinstance(value, str | bytes | list | tuple):
        return len(value)
    raise OptionError(
        f"Field {name!r} holds a {type(value).__name__}, which has no length to bucket by. "
        "Choose a field of lists, arrays, text or numbers, or add one with map."
    )
