"""Helpers that the audio and video features share: parallel decoding and output allocation."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from dataclasses import fields
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stoker.columns import Column
from stoker.errors import DataError, OptionError
from stoker.features.bad_rows import try_each
from stoker.features.base import Context

MAX_DURATION = 24 * 3600.0
MAX_BYTES = 1 << 32

Allocate: TypeAlias = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]


def short_repr(feature: Any) -> str:
    """Returns a dataclass's repr with only the options that differ from their defaults."""
    values = ((field, getattr(feature, field.name)) for field in fields(feature))
    shown = (f"{field.name}={value!r}" for field, value in values if value != field.default)
    return f"{type(feature).__name__}({', '.join(shown)})"


def check_positive(option: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise OptionError(f"{option} must be a number above 0, not {value!r}.")


def file_duration_limit(max_duration: float, for_segment: bool) -> float:
    """Returns the limit for a whole file. With a segment, the option limits only the segment."""
    return max(max_duration, MAX_DURATION) if for_segment else max_duration


def decode_each(count: int, decode: Callable[[int], Any], context: Context) -> list[Any]:
    """Calls `decode(index)` on the loader's threads. A `DataError` rejects that row."""

    def reason_for(index: int, error: Exception) -> str | None:
        return str(error) if isinstance(error, DataError) else None

    values, reasons = try_each(decode, range(count), reason_for, runtime=context.runtime)
    for index, reason in reasons.items():
        context.reject(index, reason)
    return values


def to_columns(values: list[dict[str, Any] | None], names: list[str]) -> dict[str, list[Any]]:
    """Converts a list of rows to a dict of columns. Each row is a dict, or None if it is bad."""
    return {name: [value and value[name] for value in values] for name in names}


class BatchBuffer:
    """Allocates a batch's values in one array, so that stacking them needs no copy.

    `same_shape` says whether the values are expected to have one shape. The first value sets that
    shape, and any value that differs gets an array of its own.
    """

    def __init__(self, count: int, context: Context, same_shape: bool) -> None:
        self._count, self._runtime, self._same_shape = count, context.runtime, same_shape
        self._array: NDArray[Any] | None = None
        self._mixed_shapes = False
        self._lock = threading.Lock()

    def allocator(self, index: int) -> Allocate:
        """Returns the function that allocates the value at `index`."""

        def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
            # The shape comes from one file's header, so a damaged file must not be able to cause a
            # huge allocation for the whole batch.
            within_limit = self._count * math.prod(shape) * np.dtype(dtype).itemsize <= MAX_BYTES
            with self._lock:
                if self._same_shape and within_limit and self._array is None:
                    self._array = self._runtime.empty((self._count, *shape), dtype)
            if self._array is not None and self._array.shape[1:] == shape:
                return self._array[index]
            self._mixed_shapes = True
            return np.empty(shape, dtype)

        return allocate

    def column(self, values: list[Any]) -> Column:
        """Returns the shared array if it holds every value, and otherwise the list."""
        return values if self._array is None or self._mixed_shapes else self._array
