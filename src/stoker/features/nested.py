"""`stoker.Sequence` and `stoker.Struct`: lists and dicts of other features."""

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
    encoded_images,
    to_batch,
    to_rows,
)
from stoker.features.custom import Custom, is_decoder
from stoker.features.labels import ClassLabel
from stoker.features.tensor import feature_of_dtype
from stoker.features.values import Exact, Value, checked_scalar


@dataclass(frozen=True, repr=False)
class Sequence(Feature):
    """A list of values that share one feature.

    Args:
        feature: The feature of the items. A dtype, a dict of features or a function also works. As
            an override, leave it out to keep the field's item feature.
        length: The number of items, if it is fixed. With `layout="padded"`, rows are padded to this
            length, and a longer row is a bad sample.
        layout: The form of a batch. "list" gives one array for each row, stacked if the lengths
            agree. "padded" gives a dict of "values", padded to the longest row or to `length`, and
            "lengths". "offsets" gives a dict of all "values" concatenated and the rows' "offsets".
        pad: The value that pads short rows.
        mask: Whether to add a "mask" that is false for null rows. The "padded" and "offsets"
            layouts need it if a row is null.

    Raises:
        OptionError: `layout` is unknown, `length` is negative, or `mask` is used with "list".

    Example:
        >>> data = stoker.open({"tokens": [[1, 2, 3], [4]]})
        >>> batch = data.decode(tokens=stoker.Sequence(layout="padded", pad=-1))["tokens"]
        >>> batch["values"]
        array([[ 1,  2,  3],
               [ 4, -1, -1]])
        >>> batch["lengths"]
        array([3, 1])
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
        default = Sequence(self.feature)
        shown = [
            f"{name}={value!r}"
            for name, value in vars(self).copy().items()
            if value != getattr(default, name)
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
            return self._apply_layout(lists.values, lists.lengths, np.ones(len(lists), bool))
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
                f"A row is null, which layout={self.layout!r} cannot represent. Pass mask=True to "
                "stoker.Sequence, or filter such rows out."
            )
        lists = Ragged.of(column.values)
        lengths = np.zeros(len(column), np.int64)
        lengths[column.valid] = lists.lengths
        return self._apply_layout(lists.values, lengths, column.valid.copy())

    def _apply_layout(self, items: Column, lengths: Ints, valid: Any) -> dict[str, Any]:
        values = to_batch(_columnar(self.feature), items)
        if self.layout == "offsets":
            batch = {"values": values, "offsets": columns.offsets_of(lengths)}
        else:
            batch = {"values": self._pad(values, lengths), "lengths": lengths}
        return batch | {"mask": valid} if self.mask else batch

    def _pad(self, values: Any, lengths: Ints) -> Any:
        if isinstance(values, dict):
            return {name: self._pad(inner, lengths) for name, inner in values.items()}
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
            else checked_scalar(self.pad, values.dtype, "pad")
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
            # The items are scalars, so the shape applies to the whole row.
            return item.override(new)
        if not isinstance(new, Sequence):
            return replace(self, feature=self.feature.override(new))
        keep_items = new.feature == Raw()
        return replace(
            new, feature=self.feature if keep_items else self.feature.override(new.feature)
        )

    def encoded_images(self, column: Column) -> Iterator[Blobs]:
        return encoded_images(self.feature, Ragged.of(column).values)


@dataclass(frozen=True)
class Struct(Feature):
    """A dict of named fields, each with its own feature.

    Args:
        fields: The feature of each field. As an override, leave it out to keep them all.
        records: Whether a batch is a list of dicts. Otherwise it is a dict of batches.

    Example:
        >>> data = stoker.open({"point": [{"x": 1, "y": 2}, {"x": 3, "y": 4}]})
        >>> data.decode(point=stoker.Struct())["point"]
        {'x': array([1, 3]), 'y': array([2, 4])}
        >>> data.decode(point=stoker.Struct(records=True))["point"][1]["y"].item()
        4
    """

    fields: Mapping[str, Feature] = field(default_factory=dict)
    records: bool = field(default=False, kw_only=True)

    def __getitem__(self, name: str) -> Feature:
        return self.fields[name]

    def decode(self, column: Column, context: Context) -> Column:
        column = self._as_columns(column)
        return {
            name: decode(feature, column[name], context.field(name))
            for name, feature in self.fields.items()
        }

    def _as_columns(self, column: Column) -> dict[str, Column]:
        """Converts a list of dicts, such as a map function returns, to a dict of columns."""
        if isinstance(column, dict):
            return column
        if not isinstance(column, list) or not all(
            isinstance(record, Mapping) for record in column
        ):
            raise OptionError("stoker.Struct decodes dicts, but this field does not hold dicts.")
        parts = {}
        for name in self.fields:
            values = [record.get(name) for record in column]
            valid = np.array([value is not None for value in values], bool)
            parts[name] = columns.with_nulls([v for v in values if v is not None], valid)
        return parts

    def batch(self, column: Column) -> Any:
        return self.rows(column) if self.records else super().batch(self._as_columns(column))

    def batch_with_nulls(self, column: Nullable) -> Any:
        """Converts a column with nulls. Without `records`, a null row is null in every field."""
        if self.records:
            return super().batch_with_nulls(column)
        parts = self._as_columns(column.values).items()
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

    def encoded_images(self, column: Column) -> Iterator[Blobs]:
        for name, feature in self.fields.items():
            yield from encoded_images(feature, column[name])


def _is_dtype(value: Any) -> bool:
    return isinstance(value, str | np.dtype) or value in (int, float, *np.sctypeDict.values())


def _columnar(feature: Feature) -> Feature:
    """Returns the feature with `records=False` in all its nested structs."""
    if not isinstance(feature, Struct):
        return feature
    return Struct({name: _columnar(part) for name, part in feature.fields.items()})


def class_names(features: Mapping[str, Feature]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields the dotted path and the class names of each `ClassLabel`, at any depth."""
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
    """Applies overrides to features by name. An unknown name raises `FieldError`."""
    for name in overrides:
        if name not in features:
            raise FieldError(unknown_message("field", name, features))
    return {
        name: _override_field(feature, overrides.get(name)) for name, feature in features.items()
    }


def _override_field(feature: Feature, new: Any) -> Feature:
    if not is_decoder(new):
        return feature if new is None else feature.override(new)
    stored = item_feature = feature.stored if isinstance(feature, Custom) else feature
    rank = 0
    while isinstance(item_feature, Sequence):
        item_feature, rank = item_feature.feature, rank + 1
    return Custom.of(new, stored, item_feature, rank)
