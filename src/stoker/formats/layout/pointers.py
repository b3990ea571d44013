"""Detects Git LFS pointers, the short text files that stand in for files not yet downloaded."""

import re

import numpy as np

from stoker.errors import DataError
from stoker.formats.layout.sampling import read_heads, sample_evenly
from stoker.storage.files import Files

_POINTER = re.compile(rb"version https://git-lfs\S+\r?\noid \S+\r?\nsize (\d{1,18})\s*")
# Only files of a pointer's size are read, so most folders need no reads at all.
_MIN_BYTES, _MAX_BYTES = 50, 144
_MAX_REMOTE_SAMPLES, _MAX_SAMPLES = 64, 1024


def find_pointers(files: Files, sample: bool) -> dict[int, int]:
    """Maps the file number of each pointer to the size of the real file.

    Only a sample of the files is read if `sample` is true, or if they are remote.
    """
    numbers = np.flatnonzero((files.sizes >= _MIN_BYTES) & (files.sizes <= _MAX_BYTES))
    if not len(numbers):
        return {}
    if sample or files.store.remote:
        numbers = sample_evenly(
            numbers, _MAX_REMOTE_SAMPLES if files.store.remote else _MAX_SAMPLES
        )
    matches = map(_POINTER.fullmatch, read_heads(files, numbers, _MAX_BYTES))
    return {n: int(match[1]) for n, match in zip(numbers.tolist(), matches, strict=True) if match}


def check_pointers(files: Files, sample: bool = True) -> None:
    """Raises if any file is a pointer.

    A sample is enough for binary formats, in which a missed pointer fails to decode later.
    """
    if pointers := [*find_pointers(files, sample)]:
        others = f", like {len(pointers) - 1:,} more of these files" * (len(pointers) > 1)
        raise DataError(
            f"{files.label(pointers[0])} is a Git LFS pointer{others}: its content has not been "
            "downloaded. Run git lfs pull in its repository."
        )
