"""Reads the first bytes of a few files, so that detection stays cheap in large folders."""

import numpy as np

from stoker.columns import Blobs, Ints, offsets_of
from stoker.storage.files import Files


def sample_evenly(numbers: Ints, limit: int) -> Ints:
    """Returns at most `limit` evenly spaced elements of `numbers`."""
    return np.ascontiguousarray(numbers[:: len(numbers) // limit + 1])


def read_heads(files: Files, numbers: Ints, size: int) -> Blobs:
    """Returns the first `size` bytes of each of the given files."""
    lengths = np.minimum(files.sizes[numbers], size)
    data = files.store.peek(files, numbers, np.zeros_like(numbers), lengths)
    return Blobs.packed(data, offsets_of(lengths))
