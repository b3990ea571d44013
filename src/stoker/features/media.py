"""What the audio and video features share: files spread over threads, and where results go."""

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
from stoker.features.base import Context

MAX_DURATION = 24 * 3600.0
MAX_BYTES = 1 << 32

Allocate: TypeAlias = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]


def short_repr(feature: Any) -> str:
    """A dataclass with only the options that differ from their defaults."""
    values = ((field, getattr(feature, field.name)) for field in fields(feature))
    shown = (f"{field.name}={value!r}" for field, value in values if value != field.default)
    return f"{type(feature).__name__}({', '.join(shown)})"


def check_positive(option: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise OptionError(f"{option} must be a number above 0, not {value!r}.")


def decode_each(count: int, work: Callable[[int], Any], context: Context) -> list[Any]:
    """`work(i)` for each value, on the loader's threads; None where it raises a `DataError`."""
    values: list[Any] = [None] * count
    reasons = {}

    def run(start: int, stop: int) -> None:
        for index in range(start, stop):
            try:
                values[index] = work(index)
            except DataError as error:
                reasons[index] = str(error)

    context.runtime.spread(count, run)
    for index in sorted(reasons):
        context.reject(index, reasons[index])
    return values


def by_name(values: list[dict[str, Any] | None], names: list[str]) -> dict[str, list[Any]]:
    return {name: [value and value[name] for value in values] for name in names}


class Stack:
    """Memory for values that probably have one shape, so that they need no copy into a batch."""

    def __init__(self, count: int, context: Context, likely: bool) -> None:
        self._count, self._runtime, self._likely = count, context.runtime, likely
        self._array: NDArray[Any] | None = None
        self._strays = False
        self._lock = threading.Lock()

    def place(self, index: int) -> Allocate:
        def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
            # The shape comes from one file's header, which must not claim memory for all of them.
            modest = self._count * math.prod(shape) * np.dtype(dtype).itemsize <= MAX_BYTES
            with self._lock:
                if self._likely and modest and self._array is None:
                    self._array = self._runtime.empty((self._count, *shape), dtype)
            if self._array is not None and self._array.shape[1:] == shape:
                return self._array[index]
            self._strays = True
            return np.empty(shape, dtype)

        return allocate

    def column(self, values: list[Any]) -> Column:
        """The values, which all lie in memory from `place`."""
        return values if self._array is None or self._strays else self._array
