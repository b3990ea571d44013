"""Numbers, times, fixed-shape arrays and class labels."""

from __future__ import annotations

import decimal
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Blobs, Column, Nullable, Ragged
from stoker.errors import DataError, OptionError, check_count
from stoker.features.base import Context, Feature, Kind, decode
from stoker.features.shapes import in_shape

_TRUTHS = (b"0", b"1", b"false", b"true")
_MICROS = "datetime64[us]"


@dataclass(frozen=True, repr=False)
class Value(Feature):
    """A number, or an array of a fixed `shape`, of the stored dtype or of `dtype`.

    A batch with nulls is a list that holds None, unless `fill` names the number to put there.
    With `mask=True` every batch is a dict: "values", and "mask", which is false for a null.
    """

    dtype: Any = None
    shape: tuple[int | None, ...] = ()
    fill: Any = field(default=None, kw_only=True)
    mask: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        sizes = self.shape if isinstance(self.shape, Iterable) else [self.shape]
        shape = (None if n in (None, -1) else check_count("A size in shape", n, 0) for n in sizes)
        object.__setattr__(self, "shape", tuple(shape))
        if self.dtype is None:
            return
        try:
            dtype = np.dtype(self.dtype)
        except TypeError:
            raise OptionError(f"{self.dtype!r} is no NumPy dtype, such as 'float32'.") from None
        object.__setattr__(self, "dtype", str(dtype))
        if self.fill is not None:
            self._filler(dtype)

    def __repr__(self) -> str:
        options = {"shape": self.shape or None, "fill": self.fill, "mask": self.mask or None}
        shown = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        return f"Value({', '.join([repr(self.dtype), *shown])})"

    def decode(self, column: Column, context: Context) -> Column:
        if isinstance(column, list) and column and isinstance(column[0], bytes | str):
            column = Blobs.of(column)
        if isinstance(column, Blobs) and self.dtype is not None:
            column = self._parsed(column, context)
        else:
            column = self._converted(column, context)
        fill = None if self.fill is None else self._filler
        return in_shape(column, self.shape, context, fill) if self.shape else column

    def _converted(self, column: Column, context: Context) -> Column:
        """Each value gets the dtype, whether or not it would stack with the others."""
        if isinstance(column, list):
            column = self._collated(column)
        if self.dtype is None:
            return column
        if isinstance(column, Ragged):
            items = decode(Value(self.dtype), column.values, context.items(column.offsets))
            return Ragged(items, column.offsets)
        if isinstance(column, dict):
            raise OptionError("stoker.Value cannot cast a dict. Pass a dict of features.")
        if columns.is_tensor(column):
            column = column.numpy(force=True)
        if isinstance(column, list):
            return self._collated(context.each(column, self._converted_one))
        if not isinstance(column, np.ndarray) or column.dtype == self.dtype:
            return column
        return self._cast(column, context.reject)

    def _converted_one(self, value: Any) -> Any:
        def refuse(index: int, reason: str) -> None:
            raise DataError(reason)

        array = np.asarray(value)
        if array.dtype == self.dtype:
            return array[()]
        if array.dtype.kind in "OSU":
            raise DataError(f"{value!r:.40} is not {self.dtype}. Change dtype")
        return self._cast(array[None], refuse)[0]

    def _collated(self, values: list[Any]) -> Column:
        if values:
            return columns.collate(values)
        return np.empty((0, *(size or 0 for size in self.shape)), self.dtype)

    def _cast(self, column: NDArray[Any], reject: Callable[[int, str], None]) -> NDArray[Any]:
        """Floats may round; anything else that changes a value makes it a bad sample."""
        with np.errstate(invalid="ignore", over="ignore"):
            cast = column.astype(self.dtype)
            if cast.dtype.kind in "fc":
                lost = np.isinf(cast) & np.isfinite(column)
            elif {cast.dtype.kind, column.dtype.kind} & {"m", "M"}:
                lost = (cast.astype(column.dtype) != column) & ~np.isnan(column)
            else:
                lost = cast != column
        for index in np.flatnonzero(lost.any(axis=tuple(range(1, column.ndim)))).tolist():
            value = column[index : index + 1][lost[index : index + 1]][0]
            reject(index, f"{value} does not fit {self.dtype}. Widen dtype")
        return cast

    def _parsed(self, texts: Blobs, context: Context) -> NDArray[Any]:
        def parse(values: list[bytes]) -> NDArray[Any]:
            if self.dtype == "bool":  # NumPy would take any text but the empty one for true.
                return np.array([_TRUTHS.index(value.lower()) % 2 for value in values], bool)
            strings = [value.decode() for value in values]
            with np.errstate(over="raise"):
                parsed = np.array(strings, self.dtype)
            # NumPy would cut a time short, wrap it round, or take no text for NaT.
            if (
                parsed.dtype.kind == "M"
                and (parsed.astype(_MICROS) != np.array(strings, _MICROS)).any()
            ):
                raise ValueError
            return parsed

        try:
            return parse(list(texts))
        except (ValueError, ArithmeticError):
            numbers = np.zeros(len(texts), self.dtype)
        for index, text in enumerate(texts):
            try:
                numbers[index] = parse([text])[0]
            except (ValueError, ArithmeticError):
                context.reject(index, f"{text[:40]!r} is not a {self.dtype}. Change dtype")
        return numbers

    def batch(self, column: Column) -> Any:
        if isinstance(column, dict):
            return super().batch(column)
        values = column if hasattr(column, "shape") else columns.collate(columns.split(column))
        return {"values": values, "mask": np.ones(len(column), bool)} if self.mask else values

    def batch_with_nulls(self, column: Nullable) -> Any:
        if self.fill is None and not self.mask:
            return super().batch_with_nulls(column)
        present = self._collated(column.values) if type(column.values) is list else column.values
        if not isinstance(present, np.ndarray):
            raise OptionError("fill and mask need numbers of one shape. Give Value a dtype.")
        values = np.full((len(column), *present.shape[1:]), self._filler(present.dtype))
        values[column.valid] = present
        return {"values": values, "mask": column.valid.copy()} if self.mask else values

    def rows(self, column: Column) -> list[Any]:
        return columns.split(self.batch(column) if self.mask else column)

    def rows_with_nulls(self, column: Nullable) -> list[Any]:
        if self.fill is None and not self.mask:
            return super().rows_with_nulls(column)
        return columns.split(self.batch_with_nulls(column))

    def _filler(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        if self.fill is None:
            return np.zeros((), dtype)
        return exactly(self.fill, dtype, "fill")

    def child(self, name: str) -> Feature:
        return Exact() if name == "mask" else self

    def override(self, new: Any) -> Feature:
        if isinstance(new, Value):
            return replace(new, dtype=new.dtype or self.dtype, shape=new.shape or self.shape)
        return super().override(new)


def exactly(value: Any, dtype: np.dtype[Any], option: str) -> NDArray[Any]:
    """An option's value as a scalar of `dtype`; refuses one that an integer type would change."""
    try:
        scalar = np.array(value, dtype)
        if scalar.ndim == 0 and (dtype.kind not in "biu" or scalar.item() == value):
            return scalar
    except (ValueError, TypeError, OverflowError):
        pass
    raise OptionError(f"{option}={value!r} does not fit {dtype}. Choose another {option} or dtype.")


@dataclass(frozen=True, repr=False)
class Timestamp(Value):
    """A `datetime64`. With a `zone` it counts in UTC; without one it is a local clock's time."""

    zone: str | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"Timestamp({self.dtype!r}, zone={self.zone!r})"


@dataclass(frozen=True)
class Decimal(Feature):
    """An exact `decimal.Decimal`, from its digits. `Value` in its place gives floats."""

    precision: int
    scale: int

    @property
    def kind(self) -> Kind:
        return "objects"

    def decode(self, column: Column, context: Context) -> Column:
        return [decimal.Decimal(digits.decode()) for digits in column]

    def override(self, new: Any) -> Feature:
        return Value("float64").override(new)


@dataclass(frozen=True)
class Objects(Feature):
    """Values that stay Python objects under every format."""

    @property
    def kind(self) -> Kind:
        return "objects"


@dataclass(frozen=True)
class Exact(Feature):
    """Lengths, offsets, masks, times and rates, which keep their dtype under every format."""

    @property
    def kind(self) -> Kind:
        return "exact"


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
