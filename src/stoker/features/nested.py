"""Lists and dicts of other features."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column, Ragged
from stoker.errors import FieldError, OptionError, check_choice, unknown
from stoker.features.base import (
    Context,
    Feature,
    Kind,
    Raw,
    decode,
    pictures,
    to_batch,
    to_rows,
)


@dataclass(frozen=True)
class Sequence(Feature):
    """A list of values of one feature. As an override, it may leave out `feature` to keep it.

    `layout` is the form of a batch: "list" has one array a row, stacked if the lengths agree;
    "padded" is a dict of "values", filled with `pad` to the longest row or to `length`, and
    "lengths"; "offsets" is a dict of all "values" end to end and the rows' "offsets".
    """

    feature: Feature = field(default_factory=Raw)
    length: int | None = None
    layout: Literal["list", "padded", "offsets"] = field(default="list", kw_only=True)
    pad: int | float = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, ["list", "padded", "offsets"])

    @property
    def kind(self) -> Kind:
        return self.feature.kind

    def decode(self, column: Column, context: Context) -> Column:
        lists = Ragged.of(column)
        if self.layout == "padded" and self.length is not None:
            for index in np.flatnonzero(lists.lengths > self.length).tolist():
                context.reject(index, f"longer than length={self.length}. Raise it, or cut the row")
        return Ragged(
            decode(self.feature, lists.values, context.items(lists.offsets)), lists.offsets
        )

    def batch(self, column: Column) -> Any:
        lists = Ragged.of(column)
        values, lengths = lists.values, lists.lengths
        if self.layout == "offsets":
            return {"values": to_batch(self.feature, values), "offsets": lists.offsets}
        if self.layout == "padded":
            return {
                "values": self._padded(to_batch(self.feature, values), lengths),
                "lengths": lengths,
            }
        if len(lengths) and (lengths == lengths[0]).all():
            values = to_batch(self.feature, values)
            if isinstance(values, np.ndarray):
                return values.reshape(len(lengths), lengths[0], *values.shape[1:])
        return super().batch(lists)

    def _padded(self, values: Any, lengths: columns.Ints) -> Any:
        if isinstance(values, dict):
            return {name: self._padded(inner, lengths) for name, inner in values.items()}
        if not isinstance(values, np.ndarray):
            raise OptionError(
                'layout="padded" needs items of one shape with no nulls. Give the items a size '
                'or a fill, or use layout="list".'
            )
        width = self.length or int(lengths.max(initial=0))
        padded = np.full((len(lengths), width, *values.shape[1:]), self.pad, values.dtype)
        padded[np.arange(width) < lengths[:, None]] = values
        return padded

    def rows(self, column: Column) -> list[Any]:
        lists = Ragged.of(column)
        return [
            to_batch(self.feature, columns.take(lists.values, slice(start, stop)))
            for start, stop in pairwise(lists.offsets.tolist())
        ]

    def child(self, name: str) -> Feature:
        if self.layout == "list":
            return self.feature.child(name)
        return self.feature if name == "values" else Raw()

    def override(self, new: Any) -> Feature:
        if not isinstance(new, Sequence):
            return replace(self, feature=self.feature.override(new))
        keep = new.feature == Raw()
        return replace(new, feature=self.feature if keep else self.feature.override(new.feature))

    def pictures(self, column: Column) -> Iterator[Blobs]:
        return pictures(self.feature, Ragged.of(column).values)


@dataclass(frozen=True)
class Struct(Feature):
    """Named parts. A batch is a dict of batches or, with `records=True`, a list of dicts."""

    fields: Mapping[str, Feature]
    records: bool = field(default=False, kw_only=True)

    def __getitem__(self, name: str) -> Feature:
        return self.fields[name]

    def decode(self, column: Column, context: Context) -> Column:
        return {
            name: decode(feature, column[name], context.field(name))
            for name, feature in self.fields.items()
        }

    def batch(self, column: Column) -> Any:
        return self.rows(column) if self.records else super().batch(column)

    def rows(self, column: Column) -> list[Any]:
        if isinstance(column, list):
            return column
        return columns.split({name: to_rows(self[name], inner) for name, inner in column.items()})

    def child(self, name: str) -> Feature:
        return self.fields.get(name, Raw())

    def override(self, new: Any) -> Feature:
        if isinstance(new, Raw):
            new = dict.fromkeys(self.fields, new)
        if isinstance(new, Mapping):
            return replace(self, fields=override_fields(self.fields, new))
        return super().override(new)

    def pictures(self, column: Column) -> Iterator[Blobs]:
        for name, feature in self.fields.items():
            yield from pictures(feature, column[name])


def override_fields(
    features: Mapping[str, Feature], overrides: Mapping[str, Any]
) -> dict[str, Feature]:
    """Features with some of them overridden. An override that names no field is an error."""
    for name in overrides:
        if name not in features:
            raise FieldError(unknown("field", name, features))
    return {
        name: feature.override(overrides[name]) if name in overrides else feature
        for name, feature in features.items()
    }
