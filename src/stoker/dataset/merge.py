"""Merges tables that each hold some of the rows of one request."""

from collections.abc import Sequence

import numpy as np

from stoker import columns
from stoker.columns import Column, Ints, Nullable
from stoker.dataset.request import Table
from stoker.runtime import INLINE, Runtime


def merge(parts: Sequence[tuple[Table, Ints]], runtime: Runtime = INLINE) -> Table:
    """Merges tables in which the same fields are decoded.

    Each part is a table and, for each row that was requested from it, that row's slot in the
    result. A field that a part lacks is null in its rows. If parts have different features for a
    field, the first one is used.
    """
    errors = {
        int(targets[slot]): error
        for table, targets in parts
        for slot, error in table.errors.items()
    }
    non_empty = [(table, targets) for table, targets in parts if len(table.slots)] or parts[:1]
    tables = [table for table, _ in non_empty]
    # The first pass fixes the order of the fields. The second gives the first table precedence.
    features = {name: feature for table in tables for name, feature in table.features.items()}
    for table in reversed(tables):
        features |= table.features
    slots = np.concatenate([targets[table.slots] for table, targets in non_empty])
    order = np.argsort(slots, kind="stable")
    joined = {
        name: _concat_in_order([_column_or_nulls(table, name) for table in tables], order, runtime)
        for name in features
    }
    slots = slots[order]
    encoded = {name for table in tables for name in table.encoded}
    seek = tuple(dict.fromkeys(lookup for table in tables for lookup in table.seek))
    return Table(joined, features, slots, errors, encoded, seek, _merge_origins(parts))


def _concat_in_order(parts: Sequence[Column], order: Ints, runtime: Runtime) -> Column:
    """Concatenates columns and reorders the result, in a single copy if they are plain arrays."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if all(type(part) is dict and part.keys() == first.keys() for part in parts):
        return {
            name: _concat_in_order([part[name] for part in parts], order, runtime) for name in first
        }
    if not all(
        type(part) is np.ndarray and (part.dtype, part.shape[1:]) == (first.dtype, first.shape[1:])
        for part in parts
    ):
        return columns.take(columns.concat(parts), order)
    # Page-locked memory, which a runtime may provide, cannot hold Python objects.
    allocate = np.empty if first.dtype.hasobject else runtime.empty
    out = allocate((len(order), *first.shape[1:]), first.dtype)
    targets, start = np.argsort(order), 0
    for part in parts:
        out[targets[start : start + len(part)]] = part
        start += len(part)
    return out


def _merge_origins(parts: Sequence[tuple[Table, Ints]]) -> Ints | None:
    """Merges the parts' `origins`. If several parts have the same slot, the last one is used."""
    if parts[0][0].origins is None:
        return None
    origins = np.empty((2, max(targets.max(initial=-1) for _, targets in parts) + 1), np.int64)
    for table, targets in parts:
        origins[:, targets] = table.origins
    return origins


def _column_or_nulls(table: Table, name: str) -> Column:
    if name in table.columns:
        return table.columns[name]
    return Nullable([], np.zeros(len(table.slots), bool))
