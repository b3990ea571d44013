"""Keeps the windows that a plan of shuffled packs is reading, and cuts packs out of them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import numpy as np

from stoker import _native
from stoker.columns import Ints, offsets_of, runs

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Recent(Generic[Key, Value]):
    """The most recently made values. They are not pickled.

    It takes no lock, so it is safe across a fork. Two threads may both make the same value.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._values: OrderedDict[Key, Value] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._capacity,)

    def get(self, key: Key, make: Callable[[Key], Value]) -> Value:
        if (value := self._values.get(key)) is None:
            value = self._values[key] = make(key)
            if len(self._values) > self._capacity:
                with suppress(KeyError):
                    self._values.popitem(last=False)
        return value


def window_of(offsets: Ints, *values: Ints) -> Ints:
    """Returns a window in which entry i spans `offsets[i]` to `offsets[i + 1]`, and has values."""
    window = np.zeros((len(offsets), 1 + len(values)), np.int64)
    window[:, 0] = offsets
    for column, array in enumerate(values, 1):
        window[:-1, column] = array
    return window.reshape(-1)


def window_of_packs(numbers: Ints, counts: Ints, length: int, *values: Ints) -> Ints:
    """Returns a window with the `counts[i]` pieces of pack n = `numbers[i]` at `n * length`."""
    offsets = np.append(runs(numbers * length, counts), (numbers[-1] + 1) * length)
    return window_of(offsets, *values)


def cut(
    window: Callable[[int], Ints], values: int, numbers: Ints, starts: Ints, stops: Ints
) -> tuple[Ints, Ints]:
    """Cuts range i out of window `numbers[i]`, whose entries have this number of values.

    Returns the number of entries in each range, and a matrix with a column for each of those. Its
    rows are where the range starts in the entry, how much of the entry it has, and the values.
    """
    windows = {number: window(number) for number in set(numbers.tolist())}
    counts, pieces = _native.cut_windows(windows, 1 + values, numbers, starts, stops)
    return counts, pieces.reshape(-1, 2 + values).T.copy()


def cut_across(
    window: Callable[[int], Ints], offsets: Ints, starts: Ints, stops: Ints
) -> tuple[Ints, Ints]:
    """Works like `cut` on consecutive windows that begin at `offsets`, and have one value."""
    firsts = offsets.searchsorted(starts, "right") - 1
    spans = np.minimum(offsets.searchsorted(stops), len(offsets) - 1) - firsts
    if not np.count_nonzero(spans - 1):
        return cut(window, 1, firsts, starts, stops)
    counts, pieces = cut(window, 1, runs(firsts, spans), starts.repeat(spans), stops.repeat(spans))
    return np.add.reduceat(counts, offsets_of(spans)[:-1]), pieces
