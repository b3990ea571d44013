"""Finds what `stoker.Image` does to each file from the file's header, without decoding it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stoker.columns import Blobs, Ints
from stoker.errors import DataError
from stoker.features.image import cpu
from stoker.features.image.options import DecodeOptions
from stoker.order.keys import Keys
from stoker.transforms.augment import Steps
from stoker.transforms.plan import Plan


class Draws(NamedTuple):
    """The geometry and the augmentation of each file. The values of bad rows mean nothing."""

    sizes: Ints  # The upright (height, width) of each file.
    orientation: Ints  # The EXIF orientation that is applied.
    plan: Plan
    steps: Steps | None  # None if there is no augmentation.
    bad: dict[int, str]  # The reason, by row, for each file whose header or size is refused.


def draw(files: Blobs, options: DecodeOptions, keys: Keys | None) -> Draws:
    headers = cpu.read_headers(files, options)
    sizes, orientation, bad = headers.sizes, np.maximum(headers.orientation, 1), {}
    for row in np.flatnonzero(headers.channels == 0).tolist():
        from stoker.features.image import pillow

        try:
            header = pillow.read_header(files[row], options.orient, options.max_pixels)
            sizes[row], orientation[row] = header[:2], header[2]
        except DataError as error:
            bad[row] = str(error)
    bad = options.geometry.size_errors(sizes, options.max_pixels) | bad
    keys = np.zeros(len(files), np.uint64) if keys is None else keys
    return Draws(sizes, orientation, *options.draw(sizes, keys), bad)
