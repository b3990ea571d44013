"""Operations on many file names at once, with no Python for each name."""

import os

import numpy as np

from stoker import _native
from stoker.columns import Blobs, Ints, concat, take


def split_at_last(names: Blobs, separator: str) -> tuple[Blobs, Blobs]:
    """Returns the parts before and after each name's last `separator`, as `str.rpartition` does."""
    offsets = _native.last_offsets(names, ord(separator))
    before = Blobs(names.data, names.starts, np.maximum(offsets, 0))
    return before, Blobs(names.data, names.starts + offsets + 1, names.lengths - offsets - 1)


def distinct(names: Blobs) -> tuple[list[str], Ints]:
    """Returns the distinct names in the order of their first use, and each name's place there."""
    first = _native.first_equal(names)
    is_first = first == np.arange(len(names))
    values = take(names, np.flatnonzero(is_first))
    return [*map(os.fsdecode, values)], (np.cumsum(is_first) - 1)[first]


def look_up(wanted: Blobs, names: Blobs) -> Ints:
    """Returns the index of the first of `names` that equals each wanted one, or -1."""
    first = _native.first_equal(concat([names, wanted]))[len(names) :]
    return np.where(first < len(names), first, -1)


def starting_with(names: Blobs, prefix: bytes) -> Ints:
    """Returns the indices of the names that start with `prefix`."""
    indices = np.flatnonzero(names.lengths >= len(prefix))
    for offset, byte in enumerate(prefix):
        indices = indices[names.data[names.starts[indices] + offset] == byte]
    return indices
