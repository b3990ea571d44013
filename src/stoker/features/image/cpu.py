"""Decoding on the CPU."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.columns import Blobs, Column
from stoker.errors import DataError
from stoker.features.base import Context, blames_data
from stoker.features.image.geometry import Plan
from stoker.order.keys import Keys

if TYPE_CHECKING:
    from stoker.features.image.feature import Image


def decode(files: Blobs, image: Image, keys: Keys | None, context: Context) -> tuple[Column, Plan]:
    from stoker.features.image import pillow

    geometry, first = image.geometry, context.channels_first
    plan = Plan(np.zeros((len(files), 11)))
    out: Any = [None] * len(files)
    if geometry.size and image.channels:
        output = image.output(first)
        shape = output.shape(*geometry.size, image.channels)
        out = context.runtime.empty((len(files), *shape), output.dtype)
    reasons = {}

    def read(row: int) -> None:
        deep = image.dtype != "uint8"
        picture = pillow.read(files[row], image.mode, deep, image.orient, image.max_pixels)
        size = np.array([picture.array.shape[:2]])
        for reason in geometry.misfits(size, image.max_pixels).values():
            raise DataError(reason)
        own = geometry.plan(size, None if keys is None else keys[row : row + 1])
        plan.table[row] = own.table[0]
        output = image.output(first, picture.array.dtype.name)
        if isinstance(out, list):
            height, width = own.sizes[0].tolist()
            out[row] = np.empty(output.shape(height, width, picture.array.shape[2]), output.dtype)
        picture.write(own, output, out[row])

    def work(start: int, stop: int) -> None:
        for row in range(start, stop):
            try:
                read(row)
            except Exception as error:
                if not blames_data(error):
                    raise
                reasons[row] = str(error) or type(error).__name__

    context.runtime.spread(len(files), work, 4)
    for row in sorted(reasons):
        context.reject(row, reasons[row])
    return out, plan
