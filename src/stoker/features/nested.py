"""Lists and dicts of other features."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Blobs, Column, Ints, Nullable, Ragged
from stoker.errors import FieldError, OptionError, check_choice, check_count, unknown_message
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
from stoker.features.custom import Custom, is_decoder
from stoker.features.labels import ClassLabel
from stoker.features.tensor import feature_of_dtype
from stoker.features.values import Exact, Value, exactly


@dataclass(frozen=True, repr=False)
class Sequence(Feature):
    """A list of values of one feature. As an override, it may leave out `feature` to keep it.

    `layout` is the form of a batch: "list" has one array a row, stacked if the lengths agree;
    "padded" is a dict of "values", filled with `pad` to the longest row or to `length`, and
    "lengths"; "offsets" is a dict of all "values" end to end and the rows' "offsets". Those
    two have no place for a null row unless `mask=True`, which adds a "mask" that is false for it.
    """

    feature: Feature = field(default_factory=Raw)
    length: int | None = None
    layout: Literal["list", "padded", "offsets"] = field(default="list", kw_only=True)
    pad: int | float = field(default=0, kw_only=True)
    mask: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, ["list", "padded", "offsets"])
        if isinstance(self.feature, Mapping):
            parts = {name: Sequence(part).feature for name, part in self.feature.items()}
            object.__setattr__(self, "feature", Struct(parts))
        elif _is_dtype(self.feature):
            object.__setattr__(self, "feature", feature_of_dtype(self.feature))
        elif not isinstance(self.feature, Feature):
            object.__setattr__(self, "feature", Raw().override(self.feature))
        if self.length is not None:
            check_count("length", self.length, 0)
        if self.mask and self.layout == "list":
            raise OptionError('mask needs layout="padded" or "offsets"; a list shows None.')

    def __repr__(self) -> str:
        plain = Sequence(self.feature)
        shown = [
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if value != getattr(plain, name)
        ]
        return f"Sequence({', '.join([repr(self.feature), *shown])})"

    @property
    def kind(self) -> Kind:
        return self.feature.kind

    def decode(self, column: Column, context: Context) -> Column:
        if isinstance(column, Blobs | dict) or getattr(column, "ndim", 2) < 2:
            raise OptionError("stoker.Sequence decodes lists, but this field does not hold lists.")
        lists = Ragged.of(column)
        if self.layout == "padded" and self.length is not None:
            for index in np.flatnonzero(lists.lengths > self.length).tolist():
                context.reject(index, f"longer than length={self.length}. Raise it, or cut the row")
        return Ragged(
            decode(self.feature, lists.values, context.items(lists.offsets)), lists.offsets
        )

    def batch(self, column: Column) -> Any:
        lists = Ragged.of(column)
        if self.layout != "list":
            return self._laid_out(lists.values, lists.lengths, np.ones(len(lists), bool))
        lengths = lists.lengths
        if len(lengths) and lengths[0] and (lengths == lengths[0]).all():
            values = to_batch(self.feature, lists.values)
            if isinstance(values, np.ndarray):
                return values.reshape(len(lengths), lengths[0], *values.shape[1:])
        return super().batch(lists)

    def stacked(self, column: Column) -> NDArray[Any] | None:
        if self.layout != "list" or not isinstance(column, Ragged) or not len(column):
            return None
        width = int(column.offsets[1])
        if not width or (column.lengths != width).any():
            return None
        items = self.feature.stacked(column.values)
        return None if items is None else items.reshape(len(column), width, *items.shape[1:])

    def batch_with_nulls(self, column: Nullable) -> Any:
        if self.layout == "list":
            return super().batch_with_nulls(column)
        if not self.mask:
            raise OptionError(
                f"A row is null, which layout={self.layout!r} cannot show. Pass mask=True to "
                "stoker.Sequence, or filter such rows out."
            )
        lists = Ragged.of(column.values)
        lengths = np.zeros(len(column), np.int64)
        lengths[column.valid] = lists.lengths
        return self._laid_out(lists.values, lengths, column.valid.copy())

    def _laid_out(self, items: Column, lengths: Ints, valid: Any) -> dict[str, Any]:
        values = to_batch(_columnar(self.feature), items)
        if self.layout == "offsets":
            batch = {"values": values, "offsets": columns.offsets_of(lengths)}
        else:
            batch = {"values": self._padded(values, lengths), "lengths": lengths}
        return batch | {"mask": valid} if self.mask else batch

    def _padded(self, values: Any, lengths: Ints) -> Any:
        if isinstance(values, dict):
            return {name: self._padded(inner, lengths) for name, inner in values.items()}
        if isinstance(values, list) and not values:
            values = np.empty(0)
        if not isinstance(values, np.ndarray):
            raise OptionError(
                'layout="padded" needs numbers or arrays of one shape, with no nulls. Give the '
                'items a size or a fill, or use layout="list".'
            )
        width = int(lengths.max(initial=0)) if self.length is None else self.length
        pad = (
            np.False_
            if values.dtype == bool and self.pad != 1
            else exactly(self.pad, values.dtype, "pad")
        )
        padded = np.full((len(lengths), width, *values.shape[1:]), pad)
        padded[np.arange(width) < lengths[:, None]] = values
        return padded

    def rows(self, column: Column) -> list[Any]:
        lists = Ragged.of(column)
        values, bounds = lists.values, pairwise(lists.offsets.tolist())
        if isinstance(values, np.ndarray) and self.feature.batch(values) is values:
            return [values[start:stop] for start, stop in bounds]
        return [to_batch(self.feature, columns.take(values, slice(*pair))) for pair in bounds]

    def child(self, name: str) -> Feature:
        if self.layout != "list" and name in ("values", "lengths", "offsets", "mask"):
            return self.feature if name == "values" else Exact()
        return self.feature.child(name)

    def override(self, new: Any) -> Feature:
        item = self.feature
        while isinstance(item, Sequence):
            item = item.feature
        if isinstance(new, Value) and new.shape and not getattr(item, "shape", ()):
            return item.override(new)  # Items that are single numbers leave it the row's shape.
        if not isinstance(new, Sequence):
            return replace(self, feature=self.feature.override(new))
        keep = new.feature == Raw()
        return replace(new, feature=self.feature if keep else self.feature.override(new.feature))

    def pictures(self, column: Column) -> Iterator[Blobs]:
        return pictures(self.feature, Ragged.of(column).values)


@dataclass(frozen=True)
class Struct(Feature):
    """Named parts. A batch is a dict of batches or, with `records=True`, a list of dicts.

    As an override, it may leave out `fields` to keep them all.
    """

    fields: Mapping[str, Feature] = field(default_factory=dict)
    records: bool = field(default=False, kw_only=True)

    def __getitem__(self, name: str) -> Feature:
        return self.fields[name]

    def decode(self, column: Column, context: Context) -> Column:
        column = self._parts(column)
        return {
            name: decode(feature, column[name], context.field(name))
            for name, feature in self.fields.items()
        }

    def _parts(self, column: Column) -> dict[str, Column]:
        """A list of dicts, such as a function gives, as a dict of columns."""
        if isinstance(column, dict):
            return column
        if not isinstance(column, list) or not all(isinstance(one, Mapping) for one in column):
            raise OptionError("stoker.Struct decodes dicts, but this field does not hold dicts.")
        parts = {}
        for name in self.fields:
            values = [record.get(name) for record in column]
            valid = np.array([value is not None for value in values], bool)
            parts[name] = columns.with_nulls([v for v in values if v is not None], valid)
        return parts

    def batch(self, column: Column) -> Any:
        return self.rows(column) if self.records else super().batch(self._parts(column))

    def batch_with_nulls(self, column: Nullable) -> Any:
        """As a dict of batches, a null row is a null in every part."""
        if self.records:
            return super().batch_with_nulls(column)
        parts = self._parts(column.values).items()
        return self.batch({name: columns.nullable(part, column.valid) for name, part in parts})

    def rows(self, column: Column) -> list[Any]:
        if isinstance(column, list):
            return column
        return columns.split({name: to_rows(self[name], inner) for name, inner in column.items()})

    def child(self, name: str) -> Feature:
        return self.fields.get(name, Raw())

    def override(self, new: Any) -> Feature:
        if isinstance(new, Raw):
            new = dict.fromkeys(self.fields, new)
        if isinstance(new, Struct) and not new.fields:
            return replace(self, records=new.records)
        if isinstance(new, Mapping):
            return replace(self, fields=override_fields(self.fields, new))
        return super().override(new)

    def pictures(self, column: Column) -> Iterator[Blobs]:
        for name, feature in self.fields.items():
            yield from pictures(feature, column[name])


def _is_dtype(value: Any) -> bool:
    return isinstance(value, str | np.dtype) or value in (int, float, *np.sctypeDict.values())


def _columnar(feature: Feature) -> Feature:
    """The same feature with batches as dicts of arrays, at any depth."""
    if not isinstance(feature, Struct):
        return feature
    return Struct({name: _columnar(part) for name, part in feature.fields.items()})


def class_names(features: Mapping[str, Feature]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """The path and the names of each class label, at any depth."""
    for name, feature in features.items():
        while isinstance(feature, Sequence):
            feature = feature.feature
        if isinstance(feature, ClassLabel):
            yield name, feature.names
        elif isinstance(feature, Struct):
            yield from ((f"{name}.{path}", names) for path, names in class_names(feature.fields))


def override_fields(
    features: Mapping[str, Feature], overrides: Mapping[str, Any]
) -> dict[str, Feature]:
    """Features with some of them overridden. An override that names no field is an error."""
    for name in overrides:
        if name not in features:
            raise FieldError(unknown_message("field", name, features))
    return {name: _overridden(feature, overrides.get(name)) for name, feature in features.items()}


def _overridden(feature: Feature, new: Any) -> Feature:
    if not is_decoder(new):
        return feature if new is None else feature.override(new)
    stored = inner = feature.stored if isinstance(feature, Custom) else feature
    rank = 0
    while isinstance(inner, Sequence):
        inner, rank = inner.feature, rank + 1
    return Custom.of(new, stored, inner, rank)
