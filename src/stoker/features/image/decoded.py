"""An image that Pillow or tifffile decoded: its mode conversion, resize and output."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.columns import Ints
from stoker.errors import DataError
from stoker.features.image import pixels
from stoker.transforms.plan import FILTERS, Plan

# Floats may lie this far outside 0 to 1, to allow for rounding errors.
_FLOAT_TOLERANCE = 1 / 512
_REMEDY = "Read it as stored with stoker.Image(mode=None), and scale it with map"


@dataclass(frozen=True, slots=True, eq=False)
class DecodedImage:
    """Upright pixels (height, width, channels) of any dtype.

    `alpha` says that the last channel is opacity, and `indexed` that the values are palette
    indices. If `padded` is given, `array` is a view of the first three of its four channels.
    """

    array: NDArray[Any]
    alpha: bool = False
    indexed: bool = False
    padded: NDArray[np.uint8] | None = None

    def write(self, plan: Plan, output: pixels.Output, out: NDArray[Any]) -> None:
        """Applies a plan of one row, and writes the result to `out`."""
        native_channels = self.array.shape[2] in (1, 3, 4) and not (self.alpha or self.indexed)
        if native_channels and self.array.dtype == np.uint8:
            source = self.array if self.padded is None else self.padded
            pixels.resize([source], plan, output, out, padded=self.padded is not None)
            return
        left, top, width, height = plan.placements[0].tolist()
        picture = self._resized(plan, (width, height))
        picture = picture[:: -1 if plan.vflips[0] else 1, :: -1 if plan.flips[0] else 1]
        if (size := tuple(plan.sizes[0].tolist())) != (height, width):
            canvas = np.full((*size, picture.shape[2]), self._fill(plan.fills[0]), picture.dtype)
            canvas[top : top + height, left : left + width] = picture
            picture = canvas
        out[...] = output.convert(picture)

    def _fill(self, levels: Ints) -> NDArray[Any]:
        """Converts 8-bit levels to this image's scale. Integers without a scale take them as is."""
        levels = np.resize(levels, self.array.shape[2])
        if self.array.dtype.kind == "f":
            return levels / 255
        return levels * 257 if self.array.dtype == np.uint16 else levels

    def _resized(self, plan: Plan, size: tuple[int, int]) -> NDArray[Any]:
        """Returns the crop at this (width, height). Alpha weights 8-bit colours."""
        left, top, width, height = plan.bounds[0].tolist()
        region = self.array[top : top + height, left : left + width]
        x, y, crop_width, crop_height = (plan.crops[0] - (left, top, 0, 0)).tolist()
        if (x, y, crop_width, crop_height) == (0, 0, *size) and size == (width, height):
            return region
        box = (x, y, min(x + crop_width, width), min(y + crop_height, height))
        name = "nearest" if self.indexed else FILTERS[plan.filters[0]]
        method = Image.Resampling[name.upper()]
        if name == "nearest":  # Resizing the pixels' numbers keeps the values of any dtype exact.
            numbers = Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(-1, width))
            return region[np.divmod(np.asarray(numbers.resize(size, method, box)), width)]
        if region.dtype == np.uint8 and self.alpha and region.shape[2] in (2, 4):
            return np.asarray(Image.fromarray(region).resize(size, method, box))
        planes = (Image.fromarray(plane) for plane in region.transpose(2, 0, 1).astype(np.float32))
        resized = np.dstack([np.asarray(plane.resize(size, method, box)) for plane in planes])
        if region.dtype.kind == "f":
            return resized
        # The bicubic and Lanczos filters overshoot at edges.
        limits = np.iinfo(np.uint8 if region.dtype == bool else region.dtype)
        return np.rint(resized, dtype=float).clip(limits.min, limits.max).astype(region.dtype)


def from_high_depth(
    array: NDArray[Any], alpha: bool, mode: str | None, dtype: str | None
) -> DecodedImage:
    """Converts pixels to `mode` without the clipping to 8 bits that Pillow would apply."""
    is_float = array.dtype.kind == "f"
    if mode or dtype not in (None, "float32" if is_float else None):
        _check_scale(array)
    if mode is None:
        return DecodedImage(array, alpha)
    colour = array[:, :, :-1] if alpha else array
    if mode == "L":
        if colour.shape[2] == 3:
            grey = colour @ [[0.299], [0.587], [0.114]]  # The BT.601 weights, as in Pillow.
            colour = (grey if is_float else np.rint(grey)).astype(array.dtype)
        return DecodedImage(colour)
    colour = np.broadcast_to(colour, (*colour.shape[:2], 3))
    if mode == "RGB":
        return DecodedImage(colour)
    opaque = np.full(array.shape[:2], 1 if is_float else np.iinfo(array.dtype).max, array.dtype)
    return DecodedImage(np.dstack([colour, array[:, :, -1] if alpha else opaque]), alpha)


def _check_scale(array: NDArray[Any]) -> None:
    """Raises `DataError` if the values for black and white are unknown."""
    if array.dtype.kind != "f":
        if array.dtype not in (np.uint8, np.uint16):
            raise DataError(f"its pixels are {array.dtype}, which has no usual scale. {_REMEDY}")
    elif not -_FLOAT_TOLERANCE <= array.min() <= array.max() <= 1 + _FLOAT_TOLERANCE:
        raise DataError(
            f"its pixels are floats from {array.min():g} to {array.max():g}, "
            f"not within 0 to 1. {_REMEDY}"
        )
