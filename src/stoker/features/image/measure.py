"""Features that measure pictures from their headers, from which a loader plans its batches."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from stoker.columns import Blobs, Column, Ints
from stoker.features.base import Context, Feature
from stoker.features.image.feature import Image


def packed(sizes: Ints) -> Ints:
    """Returns each (height, width) as one number."""
    return sizes[:, 0] << 32 | sizes[:, 1]


def unpacked(numbers: Ints) -> Ints:
    return np.column_stack(np.divmod(numbers, 1 << 32))


@dataclass(frozen=True)
class UprightSize(Feature):
    """Decodes each file to its `packed` size, or to -1 if it has no header that can be read."""

    orient: bool
    max_pixels: int

    def decode(self, column: Column, context: Context) -> Column:
        image = Image(orient=self.orient, max_pixels=self.max_pixels)
        draws = image.draws(Blobs.of(column), None)
        sizes = packed(draws.sizes)
        sizes[list(draws.bad)] = -1
        return sizes


@dataclass(frozen=True)
class OutputPixels(Feature):
    """Decodes each file to the number of pixels that `image` would give, or to 0 if it is bad."""

    image: Image

    def decode(self, column: Column, context: Context) -> Column:
        draws = self.image.draws(Blobs.of(column), context.keys())
        pixels = draws.plan.sizes.prod(axis=1)
        pixels[list(draws.bad)] = 0
        return pixels
