"""A decoded picture of any depth: its change of mode, its resize, and its way into a batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.errors import DataError
from stoker.features.image import pixels
from stoker.transforms.geometry import Plan

# Floats may lie this far outside 0 to 1, which is what rounding leaves.
_ROUNDING = 1 / 512
_AS_STORED = "Read it as stored with stoker.Image(mode=None), and scale it with map"


@dataclass(frozen=True, slots=True, eq=False)
class Picture:
    """Upright pixels (height, width, channels), and what their channels mean."""

    array: NDArray[Any]
    alpha: bool = False
    indexed: bool = False

    def write(self, plan: Plan, output: pixels.Output, out: NDArray[Any]) -> None:
        """Carries out a plan of one row."""
        plain = self.array.shape[2] in (1, 3, 4) and not (self.alpha or self.indexed)
        if plain and self.array.dtype == np.uint8:
            pixels.resize([self.array], plan, output, out)
            return
        left, top, width, height = plan.bounds[0].tolist()
        part = self.array[top : top + height, left : left + width]
        x, y, across, down = (plan.crops[0] - (left, top, 0, 0)).tolist()
        size = (int(plan.sizes[0, 1]), int(plan.sizes[0, 0]))
        if (x, y, across, down) != (0, 0, *size) or size != (width, height):
            box = (x, y, min(x + across, width), min(y + down, height))
            part = self._resized(part, size, box)
        out[...] = output.convert(part[:, ::-1] if plan.flips[0] else part)

    def _resized(self, part: NDArray[Any], size: tuple[int, int], box: Any) -> NDArray[Any]:
        """Palette indices are never blended, and colours count by their opacity."""
        method = Image.Resampling.NEAREST if self.indexed else Image.Resampling.BILINEAR
        if part.dtype == np.uint8 and self.alpha and part.shape[2] in (2, 4):
            return np.asarray(Image.fromarray(part).resize(size, method, box))
        planes = (Image.fromarray(plane) for plane in part.transpose(2, 0, 1).astype(np.float32))
        resized = np.dstack([np.asarray(plane.resize(size, method, box)) for plane in planes])
        return resized if part.dtype.kind == "f" else np.rint(resized).astype(part.dtype)


def deep_picture(array: NDArray[Any], alpha: bool, mode: str | None, dtype: str | None) -> Picture:
    """Changes the channels of pixels that Pillow would clip. `alpha` is about the last channel."""
    floats = array.dtype.kind == "f"
    if mode or dtype not in (None, "float32" if floats else None):
        _check_scale(array)
    if mode is None:
        return Picture(array, alpha)
    colour = array[:, :, :-1] if alpha else array
    if mode == "L":
        if colour.shape[2] == 3:
            grey = colour @ [[0.299], [0.587], [0.114]]
            colour = (grey if floats else np.rint(grey)).astype(array.dtype)
        return Picture(colour)
    colour = np.broadcast_to(colour, (*colour.shape[:2], 3))
    if mode == "RGB":
        return Picture(colour)
    opaque = np.full(array.shape[:2], 1 if floats else np.iinfo(array.dtype).max, array.dtype)
    return Picture(np.dstack([colour, array[:, :, -1] if alpha else opaque]), alpha)


def _check_scale(array: NDArray[Any]) -> None:
    """Refuses numbers of which it is unknown which is black and which is white."""
    if array.dtype.kind != "f":
        if array.dtype not in (np.uint8, np.uint16):
            raise DataError(f"its pixels are {array.dtype}, which has no usual scale. {_AS_STORED}")
    elif not -_ROUNDING <= array.min() <= array.max() <= 1 + _ROUNDING:
        raise DataError(
            f"its pixels are floats from {array.min():g} to {array.max():g}, "
            f"not within 0 to 1. {_AS_STORED}"
        )
