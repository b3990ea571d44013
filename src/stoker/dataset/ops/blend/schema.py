"""Aligns the fields and features of a blend's sources, so that their rows can share a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import ML_DTYPES, Column, Nullable, Ragged
from stoker.dataset.config import with_view
from stoker.dataset.node import Node, View
from stoker.dataset.ops.blend.classes import as_decoded
from stoker.dataset.ops.mapping import Mapped
from stoker.dataset.request import Request, Table, check_fields
from stoker.dataset.scan import probed_features
from stoker.errors import OptionError
from stoker.features import nested
from stoker.features.base import Feature, walk_features
from stoker.features.follow import Boxes, Keypoints
from stoker.features.labels import ClassLabel
from stoker.features.values import Value


@dataclass(frozen=True)
class Mixed(Mapped):
    """The feature of a field that the sources decode with features of different types."""


def merge_features(sources: Sequence[Mapping[str, Feature]]) -> dict[str, Feature]:
    """Returns every field of any source, with a feature that can batch all the sources' values."""
    names = dict.fromkeys(name for source in sources for name in source)
    return {
        name: _common_feature([as_decoded(source[name]) for source in sources if name in source])
        for name in names
    }


def _common_feature(features: Sequence[Any]) -> Feature:
    """Returns one feature that describes the decoded values of all these features."""
    first = features[0]
    if all(feature == first for feature in features):
        return first
    if len({getattr(feature, "mask", False) for feature in features}) > 1:
        raise OptionError("A field has mask=True in only some sources of a blend. Set it in all.")
    for kind in (Boxes, Keypoints):
        outputs = [
            {f.output for f in walk_features(one) if isinstance(f, kind)} for one in features
        ]
        if len(set(map(frozenset, filter(None, outputs)))) > 1:
            raise OptionError(
                f"The sources of a blend give {kind.__name__} in different forms. Give them the "
                "same output_format, output_normalized or pixel_indices."
            )
    if any(type(feature) is not type(first) for feature in features):
        return Mixed(first)
    if isinstance(first, nested.Sequence):
        length = first.length if len({feature.length for feature in features}) == 1 else None
        return replace(
            first, feature=_common_feature([feature.feature for feature in features]), length=length
        )
    if isinstance(first, ClassLabel):  # Every other list of names is a prefix of the longest.
        return max(features, key=lambda label: label.num_classes)
    if isinstance(first, Value):
        same_fill = all(feature.fill == first.fill for feature in features)
        dtype = _widest_dtype([feature.dtype for feature in features])
        return replace(first, dtype=dtype, fill=first.fill if same_fill else None)
    return Mixed(first) if isinstance(first, nested.Struct) else first


def _widest_dtype(dtypes: Sequence[str | None]) -> str | None:
    """Returns a dtype that holds all these exactly, or None for a mix such as int and float."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    dtypes = ["float32" if str(name).startswith(ML_DTYPES) else name for name in dtypes]
    kinds = {None if name is None else np.dtype(name).kind for name in dtypes}
    for family in ({"i", "u"}, {"f"}, {"M"}, {"m"}):
        if kinds <= family and (widest := np.result_type(*dtypes)).kind in family:
            return widest.name
    return None


def has_new_numbers(features: Mapping[str, Feature]) -> bool:
    """Whether decoding these features renumbers any classes."""
    return any(isinstance(f, ClassLabel) and f.new_numbers for f in walk_features(features))


def _convert_column(column: Column, feature: Feature, common: Feature) -> Column:
    """Converts a column that was decoded with `feature` to the form that `common` describes."""
    if isinstance(column, Nullable):
        if isinstance(feature, Value) and feature.fill is not None and not feature.mask:
            return _convert_column(feature.batch_with_nulls(column), feature, common)
        return Nullable(_convert_column(column.values, feature, common), column.valid)
    if isinstance(column, np.ndarray):
        return _widen(column, common.dtype) if isinstance(common, Value) else column
    if isinstance(common, Mixed):
        return feature.rows(column)
    if isinstance(common, nested.Sequence) and isinstance(feature, nested.Sequence):
        lists = Ragged.of(column)
        return Ragged(_convert_column(lists.values, feature.feature, common.feature), lists.offsets)
    return column


def _widen(column: NDArray[Any], dtype: str | None) -> NDArray[Any]:
    """Casts to a wider dtype, and raises if a time overflows in the finer unit."""
    with suppress(OverflowError):  # Newer NumPy raises this, and older NumPy wraps around.
        cast = column.astype(dtype or column.dtype, copy=False)
        if cast.dtype.kind not in "Mm" or np.array_equal(cast.astype(column.dtype), column, True):
            return cast
    raise OptionError(
        f"The sources of a blend count time in different units, and {dtype} cannot hold every "
        "value. Decode the field with a stoker.Value of one unit."
    )


@dataclass(frozen=True, eq=False)
class Schema:
    """The features of each source, including fields that `map` adds, and of the whole blend."""

    source_features: Sequence[Mapping[str, Feature]]

    @classmethod
    def of(cls, sources: Sequence[Node]) -> Schema:
        return cls([probed_features(source) for source in sources])

    @cached_property
    def features(self) -> Mapping[str, Feature]:
        return merge_features(self.source_features)


@dataclass(frozen=True, eq=False)
class Member(View):
    """One source, decoded and converted to the blend's schema. Fields that it lacks are null."""

    schema: Schema
    number: int

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.schema.features

    def cache_key(self) -> Any:
        return self.number

    def config(self) -> dict[str, Any]:
        return self.child.config()

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        check_fields(request.fields, self.features)
        source_features = self.schema.source_features[self.number]
        return replace(request, fields=[name for name in request.fields if name in source_features])

    def fetch_stored(self, request: Request) -> Table:
        """Returns the source's own table, which is neither decoded nor converted."""
        return self.child.fetch(self.forward(request))

    def fetch(self, request: Request) -> Table:
        table = self.child.fetch_decoded(self.forward(request))
        # The schema comes from the first row, but a function may add a field to later rows only.
        # Such fields go last, and the schema's feature is used for all the others.
        features = {**self.features, **table.features, **self.features}
        columns, count = {}, len(table.slots)
        for name in features if request.fields is None else request.fields:
            if name not in table.columns:
                columns[name] = Nullable([], np.zeros(count, bool))
            elif (source_feature := table.features[name]) == features[name] or not count:
                columns[name] = table.columns[name]
            else:
                columns[name] = _convert_column(
                    table.columns[name], as_decoded(source_feature), features[name]
                )
        return Table(columns, {name: features[name] for name in columns}, table.slots, table.errors)


@dataclass(frozen=True, eq=False)
class SourceField(View):
    """Adds a field that holds the source's number in every row."""

    name: str
    number: int
    feature: Feature = Value("int64")  # noqa: RUF009

    preserves_values = True

    @property
    def features(self) -> Mapping[str, Feature]:
        return {**self.child.features, self.name: self.feature}

    def cache_key(self) -> Any:
        return self.number

    def config(self) -> dict[str, Any]:
        settings = {"name": self.name, "number": self.number, "feature": self.feature}
        return with_view(self.child.config(), "source_field", **settings)

    def has_valid_names(self) -> bool:
        return self.name not in self.child.features

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        return replace(request, fields=[name for name in request.fields if name != self.name])

    def fetch(self, request: Request) -> Table:
        table = super().fetch(request)
        if self.name in table.columns:
            raise OptionError(
                f"Source {self.number} has a field {self.name!r}. Choose another source_field."
            )
        table.columns[self.name] = np.full(len(table.slots), self.number)
        table.features[self.name] = self.feature
        table.encoded.add(self.name)
        table.keep(request.fields)
        return table

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        others = dict(overrides)
        feature = self.feature.override(others.pop(self.name, self.feature))
        return replace(self, child=self.child.with_overrides(others), feature=feature)
