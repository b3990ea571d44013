"""`stoker.Value` and other features for numbers, times and fixed-shape arrays."""

from __future__ import annotations

import decimal
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import columns
from stoker.columns import Blobs, Column, Nullable, Ragged, as_dtype, is_float
from stoker.errors import DataError, OptionError, check_count
from stoker.features.base import Context, Feature, Kind, decode
from stoker.features.shapes import reshape_column

# False values are at even indices, and true ones at odd indices.
_BOOLEAN_TEXTS = (b"0", b"1", b"false", b"true")
_MICROSECONDS = "datetime64[us]"


@dataclass(frozen=True, repr=False)
class Value(Feature):
    """A number, or an array of numbers with a fixed shape.

    A cast may round a float. Any other change to a value, such as an overflow or a lost fraction,
    makes it a bad sample. A batch with nulls is a list that holds None, unless `fill` or `mask` is
    given.

    Args:
        dtype: The NumPy dtype to cast numbers to, or to parse text as. None keeps the stored dtype.
        shape: The shape of one value, with None or -1 for a size that varies. The default keeps the
            stored shape.
        fill: The number that replaces a null.
        mask: Whether every batch is a dict of "values" and a "mask" that is false for nulls.

    Raises:
        OptionError: The dtype is unknown, a size is invalid, or `fill` does not fit the dtype.

    Example:
        >>> data = stoker.open({"age": [31, None, 58]})
        >>> data.decode(age=stoker.Value("float32", fill=-1))["age"]
        array([31., -1., 58.], dtype=float32)
        >>> data.decode(age=stoker.Value(mask=True))["age"]["mask"]
        array([ True, False,  True])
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
            dtype = as_dtype(self.dtype)
        except TypeError:
            raise OptionError(f"{self.dtype!r} is not a NumPy dtype, such as 'float32'.") from None
        object.__setattr__(self, "dtype", str(dtype))
        if self.fill is not None:
            self._fill_value(dtype)

    def __repr__(self) -> str:
        options = {"shape": self.shape or None, "fill": self.fill, "mask": self.mask or None}
        shown = [f"{name}={value!r}" for name, value in options.items() if value is not None]
        return f"Value({', '.join([repr(self.dtype), *shown])})"

    @property
    def _dtype(self) -> np.dtype[Any]:
        return as_dtype(self.dtype)

    def decode(self, column: Column, context: Context) -> Column:
        is_array = type(column) is np.ndarray
        if is_array and column.dtype == self._dtype and column.shape[1:] == self.shape:
            return column
        if isinstance(column, list) and column and isinstance(column[0], bytes | str):
            column = Blobs.of(column)
        if isinstance(column, Blobs) and self.dtype is not None:
            column = self._parse(column, context)
        else:
            column = self._convert(column, context)
        fill = None if self.fill is None else self._fill_value
        return reshape_column(column, self.shape, context, fill) if self.shape else column

    def _convert(self, column: Column, context: Context) -> Column:
        """Casts every value to `dtype`, whether or not the values stack into one array."""
        if isinstance(column, list):
            column = self._collate(column)
        if self.dtype is None:
            return column
        if isinstance(column, Ragged):
            items = decode(Value(self.dtype), column.values, context.items(column.offsets))
            return Ragged(items, column.offsets)
        if isinstance(column, dict):
            raise OptionError("stoker.Value cannot cast a dict. Pass a dict of features.")
        if columns.is_tensor(column):
            column = columns.to_numpy(column)
        if isinstance(column, list):
            return self._collate(context.parse_each(column, self._convert_value))
        if not isinstance(column, np.ndarray) or column.dtype == self._dtype:
            return column
        return self._cast(column, context.reject)

    def _convert_value(self, value: Any) -> Any:
        array = columns.to_numpy(value) if columns.is_tensor(value) else np.asarray(value)
        if array.dtype == self._dtype:
            return array[()]
        if array.dtype.kind in "OSU":
            raise DataError(f"{value!r:.40} is not {self.dtype}. Change dtype")
        return self._cast(array[None], _raise_data_error)[0]

    def _collate(self, values: list[Any]) -> Column:
        if values:
            return columns.collate(values)
        return np.empty((0, *(size or 0 for size in self.shape)), self._dtype)

    def _cast(self, column: NDArray[Any], reject: Callable[[int, str], None]) -> NDArray[Any]:
        """Casts an array. Floats may be rounded; any other change to a value rejects its row."""
        dtype = self._dtype
        if column.dtype.kind == "c" and dtype.kind != "c":
            for index in np.unique(np.nonzero(column.imag)[0]).tolist():
                reject(index, f"a complex number does not fit {dtype}. Widen dtype")
            column = column.real
        with np.errstate(invalid="ignore", over="ignore"):
            cast = column.astype(dtype)
            changed = _lossy_mask(column, cast)
        if changed is None:
            return cast
        for index in np.flatnonzero(changed.any(axis=tuple(range(1, column.ndim)))).tolist():
            value = column[index : index + 1][changed[index : index + 1]][0]
            reject(index, f"{value} does not fit {self.dtype}. Widen dtype")
        return cast

    def _parse(self, texts: Blobs, context: Context) -> NDArray[Any]:
        """Parses all texts in one call. If that fails, it parses each one to find the bad rows."""

        def parse(values: list[bytes]) -> NDArray[Any]:
            if self.dtype == "bool":  # NumPy would treat any non-empty text as true.
                return np.array([_BOOLEAN_TEXTS.index(value.lower()) % 2 for value in values], bool)
            strings = [value.decode() for value in values]
            if self.dtype.startswith(columns.ML_DTYPES):
                return self._cast(np.array(strings, np.float64), _raise_data_error)
            with np.errstate(over="raise"):
                parsed = np.array(strings, self.dtype)
            if parsed.dtype.kind == "M":
                # NumPy silently truncates or overflows a time, reads empty text as NaT, and reads
                # 20240131 as a year.
                past_9999 = np.array(strings, "datetime64[Y]") > np.datetime64("9999")
                if (
                    past_9999.any()
                    or (parsed.astype(_MICROSECONDS) != np.array(strings, _MICROSECONDS)).any()
                ):
                    raise ValueError
            return parsed

        try:
            return parse(list(texts))
        except (ValueError, ArithmeticError):
            numbers = np.zeros(len(texts), self._dtype)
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
        present = self._collate(column.values) if type(column.values) is list else column.values
        if not isinstance(present, np.ndarray):
            raise OptionError("fill and mask need numbers of one shape. Give Value a dtype.")
        values = np.full((len(column), *present.shape[1:]), self._fill_value(present.dtype))
        values[column.valid] = present
        return {"values": values, "mask": column.valid.copy()} if self.mask else values

    def rows(self, column: Column) -> list[Any]:
        return columns.split(self.batch(column) if self.mask else column)

    def rows_with_nulls(self, column: Nullable) -> list[Any]:
        if self.fill is None and not self.mask:
            return super().rows_with_nulls(column)
        return columns.split(self.batch_with_nulls(column))

    def _fill_value(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        if self.fill is None:
            return np.zeros((), dtype)
        return checked_scalar(self.fill, dtype, "fill")

    def child(self, name: str) -> Feature:
        return Exact() if name == "mask" else self

    def override(self, new: Any) -> Feature:
        if isinstance(new, Value):
            return replace(new, dtype=new.dtype or self.dtype, shape=new.shape or self.shape)
        return super().override(new)


def _raise_data_error(index: int, reason: str) -> None:
    raise DataError(reason)


def _lossy_mask(values: NDArray[Any], cast: NDArray[Any]) -> NDArray[np.bool_] | None:
    """Marks the values that a cast changed, other than rounded floats. None means no change."""
    if {cast.dtype.kind, values.dtype.kind} & {"m", "M"}:
        return (cast.astype(values.dtype) != values) & ~np.isnan(values)
    if not (is_float(cast.dtype) or cast.dtype.kind == "c"):
        return cast != values
    if values.dtype.kind not in "iu":
        return ~np.isfinite(cast) & np.isfinite(values)
    max_exact = 2 ** (np.finfo(cast.dtype).nmant + 1) if cast.dtype.isbuiltin == 1 else 0
    if not values.size or (-max_exact <= int(values.min()) and int(values.max()) <= max_exact):
        return None
    # Comparing `cast` with `values` directly would convert the integers to floats and round them.
    as_float64 = cast.real.astype(np.float64)
    return (
        (as_float64.astype(values.dtype) != values)
        | ~np.isfinite(as_float64)
        | (as_float64 >= np.iinfo(values.dtype).max + 1.0)
    )


def checked_scalar(value: Any, dtype: np.dtype[Any], option: str) -> NDArray[Any]:
    """Converts an option's value to a scalar of `dtype`, or raises if it does not fit."""
    try:
        with np.errstate(over="raise"):
            scalar = np.array(value, dtype)
        if scalar.ndim == 0 and (dtype.kind not in "biu" or scalar.item() == value):
            return scalar
    except (ValueError, TypeError, ArithmeticError):
        pass
    raise OptionError(f"{option}={value!r} does not fit {dtype}. Choose another {option} or dtype.")


@dataclass(frozen=True, repr=False)
class Timestamp(Value):
    """A `datetime64`. With a `zone` the values are in UTC; without one they are local times."""

    zone: str | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"Timestamp({self.dtype!r}, zone={self.zone!r})"


@dataclass(frozen=True)
class Decimal(Feature):
    """An exact `decimal.Decimal`, stored as digits. Override it with `Value` to get floats."""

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
