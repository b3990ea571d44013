"""Builds the windows of a plan of shuffled packs, and cuts packs out of them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from stoker import _native
from stoker.columns import Ints, runs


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
