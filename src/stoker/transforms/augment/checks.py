"""Checks of the numbers that the operations of augmentation take."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from stoker.errors import OptionError

# One number, or the lowest and highest value of a uniform draw.
Range: TypeAlias = float | Sequence[float]


def as_numbers(value: Any) -> tuple[float, ...]:
    """Returns a number or a list of numbers as floats, and anything else as an empty tuple."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    items = value if isinstance(value, list | tuple) else [value]
    is_numeric = all(isinstance(item, Real) and not isinstance(item, bool) for item in items)
    return tuple(map(float, items)) if is_numeric else ()


def check_number(option: str, value: Any, low: float, high: float) -> float:
    """Returns `value` as a float, or raises `OptionError` unless it is from `low` to `high`."""
    if not (isinstance(value, Real) and as_numbers(value) and low <= float(value) <= high):
        raise OptionError(f"{option} is a number from {low:,.10g} to {high:,.10g}, not {value!r}.")
    return float(value)


def check_range(
    option: str, value: Any, low: float, high: float, centre: float | None = None
) -> tuple[float, float]:
    """Returns (min, max), which must lie from `low` to `high`.

    One number means exactly that value, or with `centre`, the most that a draw may differ from it.
    """
    numbers = as_numbers(value)
    if len(numbers) == 1 and centre is not None:
        numbers = max(centre - numbers[0], low), centre + numbers[0]
    if not (len(numbers) in (1, 2) and low <= numbers[0] <= numbers[-1] <= high):
        single = "" if centre is None else f" from 0 to {high - centre:g}"
        raise OptionError(
            f"{option} is a number{single} or (min, max), from {low:g} to {high:g}, not {value!r}."
        )
    return numbers[0], numbers[-1]
