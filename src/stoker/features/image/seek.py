"""The JPEG seek index as decoders use it. `stoker.dataset.seek` builds, stores and finds it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

# Changes with the layout of records, which is described in rust/image/src/jpeg/seek.rs.
VERSION = 1
# A place is a record's first word, shifted by this much, plus its length in words.
LENGTH_BITS = 24


@dataclass(eq=False)
class SeekIndex:
    """Records of places inside JPEG files, found by a hash of each file's bytes."""

    keys: Words
    places: Words
    words: Words
    reported: bool = False


def report_damage(indexes: Sequence[SeekIndex]) -> None:
    if not all(index.reported for index in indexes):
        logging.getLogger("stoker").warning(
            "Part of a JPEG seek index is damaged. The pixels are right, but decoding is slower "
            "until Dataset.build_index(jpeg=True) is called again."
        )
    for index in indexes:
        index.reported = True
