"""Draws the masks of objects from their outlines: polygons, or COCO's run-length encodings."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker import _native, memory
from stoker.columns import Blobs, take
from stoker.errors import DataError
from stoker.features.follow.base import Declared
from stoker.features.follow.transform import Transform, turn
from stoker.features.media import MAX_BYTES

# This many masks share one canvas, a bit each, and are moved together.
_BITS = 8


def masks(
    texts: Blobs, declared: Declared, transform: Transform, row: int, dtype: Any, fill: Any
) -> NDArray[Any]:
    """Returns the masks of one picture's objects, moved as the picture is.

    They are drawn at the picture's own size, so that they equal stored masks after any transform.
    """
    width, height = transform.extents(declared.frame)[row].tolist()
    shape = len(texts), *transform.plan.sizes[row].tolist()
    if shape[0] * shape[1] * shape[2] * dtype.itemsize > MAX_BYTES:
        raise DataError(
            f"its masks, of the shape {shape}, exceed the limit of 4 GiB. Give the picture a "
            "smaller size, or pass masks=False to stoker.open"
        )
    orientation = int(transform.orientation[row]) if declared.frame == "stored" else 1
    out, moved = memory.empty(shape, np.uint8), np.empty(shape[1:], np.uint8)
    for first in range(0, len(texts), _BITS):
        group, canvas = slice(first, first + _BITS), np.zeros((height, width), np.uint8)
        if bad := _native.draw_outlines(take(texts, group), declared.normalized, canvas):
            raise DataError(f"the outline of object {first + bad[0]} {bad[1]}")
        transform.sample(turn(canvas, orientation), row, 0, moved)
        _native.unpack_bits(moved, out[group])
    result = out.view(dtype) if dtype.itemsize == 1 else out.astype(dtype)
    if fill:
        transform.sample(np.zeros(transform.sizes[row], np.uint8), row, 1, moved)
        result[:, moved.view(bool)] = fill
    return result
