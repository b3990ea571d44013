"""Git LFS pointers: the few lines of text that stand in for a file until it is downloaded."""

import re

import numpy as np

from stoker.columns import Blobs, Ints, offsets_of
from stoker.errors import DataError
from stoker.storage.files import Files

_POINTER = re.compile(rb"version https://git-lfs\S+\r?\noid \S+\r?\nsize (\d{1,18})\s*")
# Only files of a pointer's size are read, so most folders cost no read at all.
_LEAST_BYTES, _MOST_BYTES = 50, 144
_MOST_REMOTE, _MOST_SAMPLED = 64, 1024


def spread(numbers: Ints, most: int) -> Ints:
    """At most so many of the numbers, at even distances."""
    return numbers[:: len(numbers) // most + 1]


def heads(files: Files, numbers: Ints, size: int) -> Blobs:
    """The first bytes of some files."""
    lengths = np.minimum(files.sizes[numbers], size)
    data = files.store.peek(files, numbers, np.zeros_like(numbers), lengths)
    return Blobs.packed(data, offsets_of(lengths))


def find_pointers(files: Files, sample: bool) -> dict[int, int]:
    """The number of each pointer, with the size of the file that it stands for."""
    numbers = np.flatnonzero((files.sizes >= _LEAST_BYTES) & (files.sizes <= _MOST_BYTES))
    if not len(numbers):
        return {}
    if sample or files.store.remote:
        numbers = spread(numbers, _MOST_REMOTE if files.store.remote else _MOST_SAMPLED)
    found = map(_POINTER.fullmatch, heads(files, numbers, _MOST_BYTES))
    return {n: int(match[1]) for n, match in zip(numbers.tolist(), found, strict=True) if match}


def check_pointers(files: Files, sample: bool = True) -> None:
    """Refuses pointers. A sample is enough where any other would fail to decode."""
    if pointers := [*find_pointers(files, sample)]:
        others = f", like {len(pointers) - 1:,} more of these files" * (len(pointers) > 1)
        raise DataError(
            f"{files.label(pointers[0])} is a Git LFS pointer{others}: its content has not been "
            "downloaded. Run git lfs pull in its repository."
        )
