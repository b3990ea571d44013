"""`Dataset.stack`: combines several numeric columns into one matrix."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.columns import Column, Nullable
from stoker.dataset.config import with_view
from stoker.dataset.node import Node, View, bad_sample, tree
from stoker.dataset.ops.leaf import Leaf
from stoker.dataset.ops.views import Rename, Select, SelectColumns
from stoker.dataset.request import Request, Table, check_fields
from stoker.dataset.scan import scan
from stoker.errors import OptionError
from stoker.features.base import Feature, to_batch
from stoker.features.text import Text
from stoker.features.values import Value
from stoker.formats.base import Matrix
from stoker.tensors.casts import to_builtin_dtype


def stack(
    node: Node, name: str, columns: Sequence[str], dtype: DTypeLike, fill: float | None
) -> Node:
    """Returns a node with the matrix, which the source reads directly if it is able to."""
    matrix = Matrix(tuple(columns), _numeric_dtype_name(dtype, fill), fill)
    known = node.features
    if not columns:
        raise OptionError("stack needs at least one column.")
    if name in known and name not in columns:
        raise OptionError(f"There is a field {name!r} already. Choose another name.")
    for column in columns:
        if isinstance(known.get(column), Text):
            raise OptionError(
                f"{column!r} is text, so it cannot be stacked. Decode it to numbers, or open a "
                f'CSV file with types={{"{column}": "{matrix.dtype}"}}.'
            )
    # The source provides the matrix under a name that cannot collide with any of its own fields.
    internal_name = f"{name}\0{list(columns)}{matrix.dtype}{fill}"
    direct = _with_matrix(node, internal_name, matrix)
    if direct is not None:
        direct = Rename(
            SelectColumns(direct, _replace_names(known, columns, internal_name)),
            {internal_name: name},
        )
        # For a tree of only these nodes, version 1 of `Dataset.config` must show "select_columns"
        # and "rename_columns" instead of "stack", so `direct` is returned without a `Stack`.
        if all(isinstance(step, Leaf | Select | SelectColumns | Rename) for step in tree(node)):
            return direct
    shapes: list[Any] = [getattr(known.get(column), "shape", (None,)) for column in columns]
    width = None if any(None in shape for shape in shapes) else sum(map(prod, shapes))
    return Stack(node, name, matrix, Value(matrix.dtype, (width,)), direct)


def _numeric_dtype_name(dtype: DTypeLike, fill: float | None) -> str:
    """Returns the name of `dtype`, after checking that it is numeric and can hold `fill`."""
    try:
        parsed = np.dtype(dtype)
    except TypeError:
        parsed = np.dtype(object)
    if parsed.kind not in "biuf":
        raise OptionError(f'stack needs a dtype of numbers, such as "float32", not {dtype!r}.')
    fill_array = np.array([0 if fill is None else fill])
    if (
        fill_array.dtype.kind not in "biuf"
        or fill_array.ndim != 1
        or _cast(fill_array, parsed.name)[1].any()
    ):
        raise OptionError(
            f"fill={fill!r} does not fit {parsed.name}. Choose another fill or dtype."
        )
    return parsed.name


def _cast(values: NDArray[Any], dtype: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Returns the values as `dtype`, and a mask of those that changed by more than rounding."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype, copy=False)
    return cast, np.isinf(cast) & ~np.isinf(values) if cast.dtype.kind == "f" else cast != values


def _replace_names(names: Iterable[str], columns: Sequence[str], name: str) -> list[str]:
    """Returns `names` with the first of `columns` replaced by `name`, and the others removed."""
    removed = set(columns)
    return list(dict.fromkeys(name if old in removed else old for old in names))


def _with_matrix(node: Node, field: str, matrix: Matrix) -> Node | None:
    """Returns the tree with the matrix as an extra field, or None if its source cannot read it."""
    if isinstance(node, Stack) and node.direct is not None:
        node = node.direct
    if isinstance(node, Leaf):
        features = node.field_features
        overridden = any(features[name] != node.source.features[name] for name in matrix.columns)
        if overridden or (source := node.source.with_matrix(field, matrix)) is None:
            return None
        features = {**features, field: source.features[field]}
        return replace(node, source=source, field_features=features)
    if isinstance(node, View) and node.preserves_values:
        columns = tuple(node.child_fields(matrix.columns) or ())
        if len(columns) == len(matrix.columns):  # Otherwise the view itself adds one of them.
            child = _with_matrix(node.child, field, replace(matrix, columns=columns))
            return None if child is None else node.with_child_field(child, field)
    return None


@dataclass(frozen=True, eq=False)
class Stack(View):
    """Replaces some of the child's fields with one matrix."""

    name: str
    matrix: Matrix
    feature: Feature
    # An equivalent tree in which the source reads the matrix itself. Without one, the columns are
    # decoded separately and copied into the matrix.
    direct: Node | None

    @property
    def features(self) -> Mapping[str, Feature]:
        known = {**self.child.features, self.name: self.feature}
        return {name: known[name] for name in _replace_names(known, self.matrix.columns, self.name)}

    def cache_key(self) -> Any:
        return self.matrix

    def config(self) -> dict[str, Any]:
        return with_view(
            self.child.config(), "stack", name=self.name, matrix=self.matrix, feature=self.feature
        )

    def _check_not_stacked(self, fields: Iterable[str]) -> None:
        """Raises `FieldError` for a column that the matrix has replaced."""
        removed = [name for name in fields if name in self.matrix.columns and name != self.name]
        check_fields(removed, self.features)

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        self._check_not_stacked(request.fields)
        parts = (self.matrix.columns if name == self.name else [name] for name in request.fields)
        return replace(request, fields=list(dict.fromkeys(name for part in parts for name in part)))

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        self._check_not_stacked(overrides)
        others = {name: override for name, override in overrides.items() if name != self.name}
        feature = self.feature.override(overrides[self.name]) if self.name in overrides else None
        return replace(
            self,
            child=self.child.with_overrides(others),
            feature=feature or self.feature,
            direct=None if self.direct is None else self.direct.with_overrides(overrides),
        )

    def fetch(self, request: Request) -> Table:
        if self.direct is not None:
            return self.direct.fetch(request)
        if request.fields is not None and self.name not in request.fields:
            return super().fetch(request)
        table = self.child.fetch_decoded(self.forward(request))
        errors: dict[int, Exception] = {}

        def reject(is_bad: Any, column: str, reason: str) -> None:
            for index in np.flatnonzero(is_bad).tolist():
                record = self.describe(int(request.rows[table.slots[index]]), request.shuffle)
                errors.setdefault(index, bad_sample(record, column, reason))

        parts = []
        with request.runtime.timed("decode"):
            for name in self.matrix.columns if len(table.slots) else ():
                check_fields([name], table.columns)
                values, valid = self._as_matrix(name, table.features[name], table.columns[name])
                values, changed = _cast(values, self.matrix.dtype)
                if self.matrix.fill is None:
                    reject(~valid, name, Matrix.NULL)
                elif not valid.all():
                    values[~valid] = self.matrix.fill
                reject(
                    changed.any(axis=1), name, f"it does not fit {self.matrix.dtype}. Widen dtype"
                )
                parts.append(values)
            stacked = np.hstack(parts) if parts else np.empty((0, 0), self.matrix.dtype)
        names = _replace_names(
            [*table.columns, *self.matrix.columns], self.matrix.columns, self.name
        )
        table.columns[self.name] = stacked
        table.features = {**table.features, self.name: self.feature}
        table.encoded = {self.name}
        table.keep(names if request.fields is None else request.fields)
        table.drop(errors)
        return table

    @cached_property
    def _scanned_widths(self) -> dict[str, int]:
        """Caches the widths that `_null_width` had to scan the data for."""
        return {}

    def _null_width(self, name: str, feature: Feature) -> int:
        """Returns how many matrix columns a null fills.

        This is the size of the feature's shape, or else the size of the first non-null value.
        """
        shape: Any = getattr(feature, "shape", (None,))
        if None not in shape:
            return prod(shape)
        widths = self._scanned_widths  # Threads that race for this may each get their own.
        if self.matrix.fill is not None and name not in widths:
            rows = (row for table in scan(self.child, fields=[name]) for row in table.rows())
            first_value = next((row[name] for row in rows if row[name] is not None), 0)
            widths[name] = np.size(first_value)
        return widths.get(name, 1)

    def _as_matrix(
        self, name: str, feature: Feature, column: Column
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Returns a column as a matrix with zeros for nulls, and a mask of its non-null rows."""
        valid = None
        if isinstance(column, Nullable) and getattr(feature, "fill", None) is None:
            column, valid = column.values, column.valid
            if not valid.any():
                return np.zeros((len(valid), self._null_width(name, feature))), valid
        values = to_batch(feature, column)
        values = to_builtin_dtype(values) if hasattr(values, "shape") else None
        if values is None or values.dtype.kind not in "biuf":
            raise OptionError(
                f"{name!r} cannot be stacked: its values are not numbers, or arrays of one shape."
            )
        values = values.reshape(len(values), -1)
        if valid is None:
            return values, np.ones(len(values), bool)
        filled = np.zeros((len(valid), values.shape[1]), values.dtype)
        filled[valid] = values
        return filled, valid
