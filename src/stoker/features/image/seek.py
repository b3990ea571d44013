"""The JPEG seek index, as decoders use it. `stoker.dataset.seek` builds, stores and finds it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

# Raise this when the record layout changes. It is described in rust/image/src/jpeg/seek.rs.
VERSION = 1
# An entry of `places` is `offset << LENGTH_BITS | length`, both counted in 64-bit words.
LENGTH_BITS = 24


@dataclass(eq=False)
class SeekIndex:
    """Positions inside JPEG files at which decoding can start.

    `keys` holds a hash of each file's bytes, `places` locates that file's record in `words`, and
    `reported` says whether damage has been logged. The native code reads the arrays by name.
    """

    keys: Words
    places: Words
    words: Words
    reported: bool = False


def report_damage(indexes: Sequence[SeekIndex]) -> None:
    """Logs a warning, once for each index."""
    if not all(index.reported for index in indexes):
        logging.getLogger("stoker").warning(
            "Part of a JPEG seek index is damaged. The pixels are right, but decoding is slower "
            "until Dataset.build_index(jpeg=True) is called again."
        )
    for index in indexes:
        index.reported = True
