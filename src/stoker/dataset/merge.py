"""Several tables as one."""

from collections.abc import Sequence

import numpy as np

from stoker import columns
from stoker.columns import Column, Ints, Nullable
from stoker.dataset.request import Table


def merge(parts: Sequence[tuple[Table, Ints]]) -> Table:
    """One table from tables in the same stage of decoding, each with the places of its request's
    rows in the whole. A field that a part lacks is null there; the first part's feature counts."""
    errors = {int(places[s]): fault for table, places in parts for s, fault in table.errors.items()}
    filled = [(table, places) for table, places in parts if len(table.slots)] or parts[:1]
    tables = [table for table, _ in filled]
    features = {name: feature for table in tables for name, feature in table.features.items()}
    for table in reversed(tables):
        features |= table.features
    slots = np.concatenate([places[table.slots] for table, places in filled])
    order = np.argsort(slots, kind="stable")
    joined = {name: _joined([_column(table, name) for table in tables], order) for name in features}
    slots = slots[order]
    encoded = {name for table in tables for name in table.encoded}
    seek = tuple(dict.fromkeys(seek for table in tables for seek in table.seek))
    return Table(joined, features, slots, errors, encoded, seek, _origins(parts))


def _joined(parts: Sequence[Column], order: Ints) -> Column:
    """The parts end to end, then in that order. Arrays that agree are copied only once."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if not all(
        type(part) is np.ndarray and (part.dtype, part.shape[1:]) == (first.dtype, first.shape[1:])
        for part in parts
    ):
        return columns.take(columns.concat(parts), order)
    out = np.empty((len(order), *first.shape[1:]), first.dtype)
    places, start = np.argsort(order), 0
    for part in parts:
        out[places[start : start + len(part)]] = part
        start += len(part)
    return out


def _origins(parts: Sequence[tuple[Table, Ints]]) -> Ints | None:
    """Where parts share a place, the last one counts."""
    if parts[0][0].origins is None:
        return None
    origins = np.empty((2, max(places.max(initial=-1) for _, places in parts) + 1), np.int64)
    for table, places in parts:
        origins[:, places] = table.origins
    return origins


def _column(table: Table, name: str) -> Column:
    if name in table.columns:
        return table.columns[name]
    return Nullable([], np.zeros(len(table.slots), bool))
