"""Checked casts between dtypes. A cast may round a float, but must not change any other value."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import is_float, is_tensor, to_numpy
from stoker.errors import DataError


def as_array(value: Any) -> NDArray[Any]:
    """Like `np.asarray`, but also accepts torch tensors of any dtype and on any device."""
    return to_numpy(value) if is_tensor(value) else np.asarray(value)


def to_builtin_dtype(value: Any) -> NDArray[Any]:
    """Like `as_array`, but turns bfloat16 and float8 into float32, which holds them exactly."""
    array = as_array(value)
    from_ml_dtypes = array.dtype.isbuiltin == 2 and is_float(array.dtype)
    return array.astype(np.float32) if from_ml_dtypes else array


def _does_not_fit(field: str, value: Any, dtype: object, remedy: str) -> DataError:
    return DataError(f"Field {field!r}: {value} does not fit {dtype}. {remedy}")


def as_integers(array: NDArray[Any], dtype: np.dtype[Any], field: str, remedy: str) -> NDArray[Any]:
    """Casts numbers to an integer type, and raises `DataError` if a value would change."""
    if array.dtype.kind not in "biu":
        array = to_builtin_dtype(array)
        with np.errstate(invalid="ignore"):
            non_integers = ~np.isfinite(array) | (np.trunc(array.real) != array)
        if non_integers.any():
            raise _does_not_fit(field, array[non_integers][0], dtype, "Choose a float dtype.")
        array = array.real
    elif array.dtype == dtype or (array.itemsize < dtype.itemsize and dtype.kind == "i"):
        return array.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    for value in (int(array.min()), int(array.max())) if array.size else ():
        if not limits.min <= value <= limits.max:
            raise _does_not_fit(field, value, limits.dtype, remedy)
    return array.astype(dtype, copy=False)


def check_floats(
    array: NDArray[Any], limits: Any, allow_rounding: bool, field: str, remedy: str
) -> None:
    """Raises `DataError` if a value overflows the float type whose `finfo` is `limits`.

    Unless `allow_rounding` is true, it also raises for an integer that the type would round.
    """
    largest, epsilon = float(limits.max), float(limits.eps)
    # Every integer up to 2 / epsilon fits in the mantissa.
    exact_up_to = min(2 / epsilon, largest)
    array, is_integer = to_builtin_dtype(array), array.dtype.kind in "iu"
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag])
    if not array.size or array.dtype.kind == "b":
        return
    safe_limit = exact_up_to if is_integer and not allow_rounding else largest
    if float((np.iinfo if is_integer else np.finfo)(array.dtype).max) <= safe_limit:
        return
    if -safe_limit <= array.min().item() and array.max().item() <= safe_limit:
        return
    # Values less than half a unit in the last place above the largest are rounded down to it.
    overflow_threshold = largest + math.ldexp(epsilon, math.frexp(largest)[1] - 2)
    array = array.reshape(-1)
    unrepresentable = np.isfinite(array) & (np.abs(array.astype(np.float64)) >= overflow_threshold)
    if is_integer and not allow_rounding:
        magnitudes = np.abs(array.astype(f"{array.dtype.kind}8")).astype(np.uint64)
        # An integer is exact if it fits the mantissa once its trailing zero bits are removed.
        odd_parts = magnitudes // np.maximum(magnitudes & -magnitudes, 1)
        unrepresentable |= odd_parts > int(exact_up_to)
        remedy += " If the field may be rounded, turn it into floats with map."
    if unrepresentable.any():
        raise _does_not_fit(field, array[unrepresentable][0], limits.dtype, remedy)
