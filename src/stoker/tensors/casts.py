"""Changes of dtype, which may round a float but change no other value."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import is_float, is_tensor, to_numpy
from stoker.errors import DataError


def as_array(value: Any) -> NDArray[Any]:
    """`np.asarray`, also for torch tensors of any dtype and on any device."""
    return to_numpy(value) if is_tensor(value) else np.asarray(value)


def to_builtin_dtype(value: Any) -> NDArray[Any]:
    """`as_array`, with the floats that NumPy lacks as float32, which holds them exactly."""
    array = as_array(value)
    added = array.dtype.isbuiltin == 2 and is_float(array.dtype)
    return array.astype(np.float32) if added else array


def misfit(field: str, value: Any, dtype: object, remedy: str) -> DataError:
    return DataError(f"Field {field!r}: {value} does not fit {dtype}. {remedy}")


def as_integers(array: NDArray[Any], dtype: np.dtype[Any], field: str, remedy: str) -> NDArray[Any]:
    """Numbers as an integer type; a value that would change is an error."""
    if array.dtype.kind not in "biu":
        array = to_builtin_dtype(array)
        with np.errstate(invalid="ignore"):
            fractions = ~np.isfinite(array) | (np.trunc(array.real) != array)
        if fractions.any():
            raise misfit(field, array[fractions][0], dtype, "Choose a float dtype.")
        array = array.real
    elif array.dtype == dtype or (array.itemsize < dtype.itemsize and dtype.kind == "i"):
        return array.astype(dtype, copy=False)
    limits = np.iinfo(dtype)
    for value in (int(array.min()), int(array.max())) if array.size else ():
        if not limits.min <= value <= limits.max:
            raise misfit(field, value, limits.dtype, remedy)
    return array.astype(dtype, copy=False)


def check_floats(array: NDArray[Any], limits: Any, rounds: bool, field: str, remedy: str) -> None:
    """Refuses what overflows the float type that `limits`, a `finfo`, describes.

    Unless `rounds`, an integer that the type cannot hold exactly is refused too.
    """
    largest, epsilon = float(limits.max), float(limits.eps)
    exact_up_to = min(2 / epsilon, largest)
    array, whole = to_builtin_dtype(array), array.dtype.kind in "iu"
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag])
    if not array.size or array.dtype.kind == "b":
        return
    safe = exact_up_to if whole and not rounds else largest
    if float((np.iinfo if whole else np.finfo)(array.dtype).max) <= safe:
        return
    if -safe <= array.min().item() and array.max().item() <= safe:
        return
    # Values up to half a step beyond the largest one are rounded down to it.
    overflow = largest + math.ldexp(epsilon, math.frexp(largest)[1] - 2)
    array = array.reshape(-1)
    lost = np.isfinite(array) & (np.abs(array.astype(np.float64)) >= overflow)
    if whole and not rounds:
        sizes = np.abs(array.astype(f"{array.dtype.kind}8")).astype(np.uint64)
        odd_parts = sizes // np.maximum(sizes & -sizes, 1)
        lost |= odd_parts > int(exact_up_to)
        remedy += " If the field may be rounded, turn it into floats with map."
    if lost.any():
        raise misfit(field, array[lost][0], limits.dtype, remedy)
