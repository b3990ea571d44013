"""Measures rows for a `Budget`, and makes a bad sample of each row that exceeds it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.columns import Ints, Nullable, split
from stoker.dataset.node import Node, View, bad_sample, tree
from stoker.dataset.ops.lengths import Lengths, fields_to_measure, lengths_of
from stoker.dataset.ops.pack.node import Pack
from stoker.dataset.ops.views import SelectColumns
from stoker.dataset.request import Request, Shuffle, Table, check_fields
from stoker.dataset.scan import probe, probed_features
from stoker.errors import OptionError

# Fractions, such as seconds, are measured in millionths.
_FRACTION_UNITS = 10**6
_MAX_SIZE = 1 << 62


@dataclass(frozen=True, eq=False)
class _Sizes(View):
    """Replaces a field of fractions with their millionths, or one of pictures with their pixels."""

    column: str

    def config(self) -> dict[str, Any]:
        return self.child.config()

    def fetch(self, request: Request) -> Table:
        table = self.child.fetch_decoded(request)
        column = table.columns[self.column]
        values = column.values if isinstance(column, Nullable) else column
        if table.features[self.column].kind == "pixels":
            sizes = np.array([_pixels(image) for image in split(values)], np.int64)
        else:
            units = np.nan_to_num(np.asarray(values, np.float64) * _FRACTION_UNITS)
            sizes = np.ceil(np.clip(units, 0, _MAX_SIZE).round(3)).astype(np.int64)
        is_nullable = isinstance(column, Nullable)
        table.columns[self.column] = Nullable(sizes, column.valid) if is_nullable else sizes
        return table


def _pixels(image: Any) -> int:
    shape = np.shape(image)
    return math.prod(shape if len(shape) < 3 else shape[:-1])


@dataclass(frozen=True, eq=False)
class Limit(View):
    """The child's rows, of which those that are larger than `limit` are bad."""

    column: str
    lengths: Lengths
    limit: int  # In the same units as `lengths`.
    units: int  # How many of those make one of the user's.

    def config(self) -> dict[str, Any]:
        return self.child.config()

    def sizes(self, rows: Ints, shuffle: Shuffle | None) -> Ints:
        """Returns the room that each row takes in a batch. Bad and empty rows take the least."""
        lengths = self.lengths.at(rows, shuffle)
        return np.where(lengths > self.limit, 1, np.maximum(lengths, 1))

    def fetch(self, request: Request) -> Table:
        table = super().fetch(request)
        rows = request.rows[table.slots]
        lengths = self.lengths.at(rows, request.shuffle)
        table.drop(
            {
                index: bad_sample(
                    self.describe(int(rows[index]), request.shuffle),
                    self.column,
                    f"its size of {lengths[index] / self.units:,.10g} exceeds the budget of "
                    f"{self.limit / self.units:,.10g}. Raise the limit, or leave the row out with "
                    'filter or on_error="skip"',
                )
                for index in np.flatnonzero(lengths > self.limit).tolist()
            }
        )
        return table


def with_limit(node: Node, column: str, limit: float, key: str | None) -> Limit:
    """Measures a field of the rows, or finds its sizes in the cache."""
    fields = fields_to_measure(node, [column], key, "Budget")
    check_fields([column], features := probed_features(node))
    if any(isinstance(step, Pack) and len(step) >= _MAX_SIZE for step in tree(node)):
        raise OptionError("Packs all have the same size, so pass a batch size and not a Budget.")
    values = probe(SelectColumns(node, [column])).columns[column]
    is_fraction = _is_fraction(features[column], values)
    if is_fraction or features[column].kind == "pixels":
        fields = replace(fields, node=_Sizes(node, column))
    units = _FRACTION_UNITS if is_fraction else 1
    whole_limit = min(max(math.floor(round(limit * units, 3)), 1), _MAX_SIZE)
    return Limit(node, column, lengths_of(fields, "sizes"), whole_limit, units)


def _is_fraction(feature: Any, values: Any) -> bool:
    """Whether a field holds one floating-point number for each row, given its first value."""
    if isinstance(values, Nullable) and not values.valid.any():
        return str(getattr(feature, "dtype", "")).startswith("float")
    first = next(iter(split(values.values if isinstance(values, Nullable) else values)), None)
    return isinstance(first, float | np.floating)
