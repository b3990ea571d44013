"""Gives sources that differ in fields and features the same ones, so that their rows can mix."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import ML_DTYPES, Column, Nullable, Ragged
from stoker.dataset.node import Node, View
from stoker.dataset.ops.blend.classes import as_decoded
from stoker.dataset.ops.mapping import Mapped
from stoker.dataset.request import Request, Table, check_fields
from stoker.dataset.scan import probed_features
from stoker.errors import OptionError
from stoker.features import nested
from stoker.features.base import Feature
from stoker.features.labels import ClassLabel
from stoker.features.values import Value


@dataclass(frozen=True)
class Mixed(Mapped):
    """Values that sources decoded in different ways."""


def unite(sources: Sequence[Mapping[str, Feature]]) -> dict[str, Feature]:
    """Every field of any source, with a feature that can batch the decoded values of them all."""
    names = dict.fromkeys(name for own in sources for name in own)
    return {
        name: _common([as_decoded(own[name]) for own in sources if name in own]) for name in names
    }


def _common(features: Sequence[Any]) -> Feature:
    first = features[0]
    if all(feature == first for feature in features):
        return first
    if len({getattr(feature, "mask", False) for feature in features}) > 1:
        raise OptionError("A field has mask=True in only some sources of a blend. Set it in all.")
    if any(type(feature) is not type(first) for feature in features):
        return Mixed(first)
    if isinstance(first, nested.Sequence):
        length = first.length if len({one.length for one in features}) == 1 else None
        return replace(first, feature=_common([one.feature for one in features]), length=length)
    if isinstance(first, ClassLabel):  # The other lists of names are the start of the longest.
        return max(features, key=lambda label: label.num_classes)
    if isinstance(first, Value):
        agreed = all(one.fill == first.fill for one in features)
        dtype = _widest([one.dtype for one in features])
        return replace(first, dtype=dtype, fill=first.fill if agreed else None)
    return Mixed(first) if isinstance(first, nested.Struct) else first


def _widest(dtypes: Sequence[str | None]) -> str | None:
    """The type that holds every value exactly, if all are of one family."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    dtypes = ["float32" if str(name).startswith(ML_DTYPES) else name for name in dtypes]
    kinds = {None if name is None else np.dtype(name).kind for name in dtypes}
    for family in ({"i", "u"}, {"f"}, {"M"}, {"m"}):
        if kinds <= family and (widest := np.result_type(*dtypes)).kind in family:
            return widest.name
    return None


def _conformed(column: Column, own: Feature, common: Feature) -> Column:
    if isinstance(column, Nullable):
        if isinstance(own, Value) and own.fill is not None and not own.mask:
            return _conformed(own.batch_with_nulls(column), own, common)
        return Nullable(_conformed(column.values, own, common), column.valid)
    if isinstance(column, np.ndarray):
        return _widened(column, common.dtype) if isinstance(common, Value) else column
    if isinstance(common, Mixed):
        return own.rows(column)
    if isinstance(common, nested.Sequence) and isinstance(own, nested.Sequence):
        lists = Ragged.of(column)
        return Ragged(_conformed(lists.values, own.feature, common.feature), lists.offsets)
    return column


def _widened(column: NDArray[Any], dtype: str | None) -> NDArray[Any]:
    wide = column.astype(dtype or column.dtype, copy=False)
    if wide.dtype.kind in "Mm" and not np.array_equal(wide.astype(column.dtype), column, True):
        raise OptionError(
            f"The sources of a blend count time in different units, and {dtype} cannot hold every "
            "value. Decode the field with a stoker.Value of one unit."
        )
    return wide


@dataclass(frozen=True, eq=False)
class Schema:
    own: Sequence[Mapping[str, Feature]]  # Of each source.

    @classmethod
    def of(cls, sources: Sequence[Node]) -> Schema:
        return cls([probed_features(source) for source in sources])

    @cached_property
    def features(self) -> Mapping[str, Feature]:
        return unite(self.own)


@dataclass(frozen=True, eq=False)
class Member(View):
    """One source of a blend, decoded. The fields that it lacks are null."""

    schema: Schema
    number: int

    @property
    def features(self) -> Mapping[str, Feature]:
        return self.schema.features

    def settings(self) -> Any:
        return self.number

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        check_fields(request.fields, self.features)
        own = self.schema.own[self.number]
        return replace(request, fields=[name for name in request.fields if name in own])

    def fetch(self, request: Request) -> Table:
        table = self.child.fetch_decoded(self.forward(request))
        # A function may add a field to some rows only, which the first row did not show.
        features = {**self.features, **table.features, **self.features}
        columns, count = {}, len(table.slots)
        for name in features if request.fields is None else request.fields:
            if name not in table.columns:
                columns[name] = Nullable([], np.zeros(count, bool))
            elif (own := table.features[name]) == features[name] or not count:
                columns[name] = table.columns[name]
            else:
                columns[name] = _conformed(table.columns[name], as_decoded(own), features[name])
        return Table(columns, {name: features[name] for name in columns}, table.slots, table.errors)


@dataclass(frozen=True, eq=False)
class SourceField(View):
    """Adds a field that holds the same number in every row."""

    name: str
    number: int
    feature: Feature = Value("int64")  # noqa: RUF009

    @property
    def features(self) -> Mapping[str, Feature]:
        return {**self.child.features, self.name: self.feature}

    def settings(self) -> Any:
        return self.number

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
