"""Numbers, fixed-shape arrays and class labels."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Column, Nullable
from stoker.errors import OptionError
from stoker.features.base import Context, Feature


@dataclass(frozen=True)
class Value(Feature):
    """A number, or an array of a fixed `shape`, of the stored dtype or of `dtype`.

    A batch with nulls is a list that holds None, unless `fill` names the number to put there.
    With `mask=True` every batch is a dict: "values", and "mask", which is false for a null.
    """

    dtype: str | None = None
    shape: tuple[int | None, ...] = ()
    fill: bool | int | float | None = field(default=None, kw_only=True)
    mask: bool = field(default=False, kw_only=True)

    def decode(self, column: Column, context: Context) -> Column:
        if isinstance(column, list):
            column = columns.collate(column)
        if self.dtype is None or not isinstance(column, np.ndarray) or column.dtype == self.dtype:
            return column
        with np.errstate(invalid="ignore"):
            cast = column.astype(self.dtype)
        if cast.dtype.kind in "biu":
            lost = (cast != column).any(axis=tuple(range(1, column.ndim)))
            for index in np.flatnonzero(lost).tolist():
                context.reject(index, f"{column[index]} does not fit {self.dtype}. Widen dtype")
        return cast

    def batch(self, column: Column) -> Any:
        values = super().batch(column)
        return {"values": values, "mask": np.ones(len(column), bool)} if self.mask else values

    def batch_with_nulls(self, column: Nullable) -> Any:
        if self.fill is None and not self.mask:
            return super().batch_with_nulls(column)
        present = np.asarray(column.values)
        fill = self.fill or 0
        if present.dtype.kind in "biu" and not _fits(fill, present.dtype):
            raise OptionError(
                f"fill={fill!r} does not fit {present.dtype}. Choose another fill, or a dtype."
            )
        values = np.full((len(column), *present.shape[1:]), fill, present.dtype)
        values[column.valid] = present
        return {"values": values, "mask": column.valid.copy()} if self.mask else values


def _fits(number: float, dtype: np.dtype[Any]) -> bool:
    with np.errstate(invalid="ignore"):
        return bool(np.array(number).astype(dtype) == number)


@dataclass(frozen=True, repr=False)
class ClassLabel(Feature):
    """An int64 class number; `names[number]` is the class."""

    names: tuple[str, ...] = ()
    num_classes: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "names", tuple(self.names))
        if self.num_classes is None:
            object.__setattr__(self, "num_classes", len(self.names))

    def __repr__(self) -> str:
        shown = [*map(repr, self.names[:4]), *["..."] * (len(self.names) > 4)]
        return f"ClassLabel(names=[{', '.join(shown)}], num_classes={self.num_classes})"
