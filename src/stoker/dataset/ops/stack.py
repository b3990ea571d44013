"""`Dataset.stack`: several columns of numbers as one matrix."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.columns import Column, Nullable
from stoker.dataset.node import Node, View, bad_sample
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
    """Has the source fill the matrix where it can, and copies the columns into it elsewhere."""
    matrix = Matrix(tuple(columns), _number_dtype(dtype, fill), fill)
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
    # No source has a field of this name, so it cannot hide one that is still to be read.
    hidden = f"{name}\0{list(columns)}{matrix.dtype}{fill}"
    if (pushed := _pushed(node, hidden, matrix)) is not None:
        return Rename(SelectColumns(pushed, _replaced(known, columns, hidden)), {hidden: name})
    shapes: list[Any] = [getattr(known.get(column), "shape", (None,)) for column in columns]
    width = None if any(None in shape for shape in shapes) else sum(map(prod, shapes))
    return Stack(node, name, matrix, Value(matrix.dtype, (width,)))


def _number_dtype(dtype: DTypeLike, fill: float | None) -> str:
    try:
        kind = np.dtype(dtype)
    except TypeError:
        kind = np.dtype(object)
    if kind.kind not in "biuf":
        raise OptionError(f'stack needs a dtype of numbers, such as "float32", not {dtype!r}.')
    given = np.array([0 if fill is None else fill])
    if given.dtype.kind not in "biuf" or given.ndim != 1 or _cast(given, kind.name)[1].any():
        raise OptionError(f"fill={fill!r} does not fit {kind.name}. Choose another fill or dtype.")
    return kind.name


def _cast(values: NDArray[Any], dtype: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The values as `dtype`, and which of them changed by more than rounding."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype, copy=False)
    return cast, np.isinf(cast) & ~np.isinf(values) if cast.dtype.kind == "f" else cast != values


def _replaced(names: Iterable[str], columns: Sequence[str], name: str) -> list[str]:
    """The names with `name` in the place of the first of `columns`, and without the others."""
    gone = set(columns)
    return list(dict.fromkeys(name if old in gone else old for old in names))


def _pushed(node: Node, field: str, matrix: Matrix) -> Node | None:
    """The same tree with the matrix as one more field, if its source can read that."""
    match node:
        case Leaf(source, chosen):
            plain = all(chosen[name] == source.features[name] for name in matrix.columns)
            if plain and (new := source.with_matrix(field, matrix)) is not None:
                return replace(node, source=new, chosen={**chosen, field: new.features[field]})
        case Rename():
            old = tuple(map(node.old_name, matrix.columns))
            if (child := _pushed(node.child, field, replace(matrix, columns=old))) is not None:
                return replace(node, child=child)
        case SelectColumns() if (child := _pushed(node.child, field, matrix)) is not None:
            return replace(node, child=child, names=[*node.names, field])
        case Select() if (child := _pushed(node.child, field, matrix)) is not None:
            return replace(node, child=child)
    return None


@dataclass(frozen=True, eq=False)
class Stack(View):
    name: str
    matrix: Matrix
    feature: Feature

    @property
    def features(self) -> Mapping[str, Feature]:
        known = {**self.child.features, self.name: self.feature}
        return {name: known[name] for name in _replaced(known, self.matrix.columns, self.name)}

    def settings(self) -> Any:
        return self.matrix

    def _check_kept(self, fields: Iterable[str]) -> None:
        gone = [name for name in fields if name in self.matrix.columns and name != self.name]
        check_fields(gone, self.features)

    def forward(self, request: Request) -> Request:
        if request.fields is None:
            return request
        self._check_kept(request.fields)
        parts = (self.matrix.columns if name == self.name else [name] for name in request.fields)
        return replace(request, fields=list(dict.fromkeys(name for part in parts for name in part)))

    def with_overrides(self, overrides: Mapping[str, Any]) -> Node:
        self._check_kept(overrides)
        others = {name: new for name, new in overrides.items() if name != self.name}
        feature = self.feature.override(overrides[self.name]) if self.name in overrides else None
        return replace(
            self, child=self.child.with_overrides(others), feature=feature or self.feature
        )

    def fetch(self, request: Request) -> Table:
        if request.fields is not None and self.name not in request.fields:
            return super().fetch(request)
        table = self.child.fetch_decoded(self.forward(request))
        errors: dict[int, Exception] = {}

        def reject(bad: Any, column: str, reason: str) -> None:
            for index in np.flatnonzero(bad).tolist():
                record = self.describe(int(request.rows[table.slots[index]]), request.shuffle)
                errors.setdefault(index, bad_sample(record, column, reason))

        parts = []
        with request.runtime.timed("decode"):
            for name in self.matrix.columns if len(table.slots) else ():
                check_fields([name], table.columns)
                values, valid = self._numbers(name, table.features[name], table.columns[name])
                values, lost = _cast(values, self.matrix.dtype)
                if self.matrix.fill is None:
                    reject(~valid, name, Matrix.NULL)
                elif not valid.all():
                    values[~valid] = self.matrix.fill
                reject(lost.any(axis=1), name, f"it does not fit {self.matrix.dtype}. Widen dtype")
                parts.append(values)
            stacked = np.hstack(parts) if parts else np.empty((0, 0), self.matrix.dtype)
        names = _replaced([*table.columns, *self.matrix.columns], self.matrix.columns, self.name)
        table.columns[self.name], table.features = (
            stacked,
            {**table.features, self.name: self.feature},
        )
        table.encoded = {self.name}
        table.keep(names if request.fields is None else request.fields)
        table.drop(errors)
        return table

    @cached_property
    def _found_widths(self) -> dict[str, int]:
        return {}

    def _null_width(self, name: str, feature: Feature) -> int:
        """The places that a null takes: as its feature says, or as the first value does."""
        shape: Any = getattr(feature, "shape", (None,))
        if None not in shape:
            return prod(shape)
        if self.matrix.fill is not None and name not in self._found_widths:
            rows = (row for table in scan(self.child, fields=[name]) for row in table.rows())
            first = next((row[name] for row in rows if row[name] is not None), 0)
            self._found_widths[name] = np.size(first)
        return self._found_widths.get(name, 1)

    def _numbers(
        self, name: str, feature: Feature, column: Column
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """A column as a matrix with zeros for its nulls, and which rows are not null."""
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
