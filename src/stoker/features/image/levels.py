"""From 8-bit levels to an image's number type, on any torch device."""

from __future__ import annotations

from dataclasses import fields
from functools import lru_cache
from typing import Any

import numpy as np

from stoker.features.image import pixels
from stoker.features.image.device_resize import upload
from stoker.features.image.feature import Image
from stoker.transforms.geometry import Geometry


class Levels(Image):
    """The 8-bit levels of a float image, for `convert` to finish."""

    refuses_depth = True

    @classmethod
    def of(cls, image: Image) -> Levels:
        options = {field.name: getattr(image, field.name) for field in fields(image)}
        options.update(dtype="uint8", mean=None, std=None)
        return cls(**options)


def convert(levels: Any, image: Image) -> Any:
    """uint8 (..., channels, height, width) as the very numbers that the CPU path writes."""
    if image.dtype in (None, "uint8"):
        return levels
    import torch

    channels = levels.shape[-3]
    bases = torch.arange(0, 256 * channels, 256, dtype=torch.int16, device=levels.device)
    places = (levels + bases[:, None, None]).int().reshape(-1)
    # Looked up as signed integers, since torch indexes few unsigned types.
    table = upload(_table(image.output(channels_first=True)), levels.device)
    return table.index_select(0, places).view(getattr(torch, image.dtype)).reshape(levels.shape)


@lru_cache(maxsize=64)
def _table(output: pixels.Output) -> np.ndarray[Any, Any]:
    """What the native code makes of a picture with every level in every channel."""
    ramp = np.repeat(np.arange(256, dtype=np.uint8), pixels.MOST_CHANNELS).reshape(1, 256, -1)
    table = np.empty(pixels.MOST_CHANNELS * 256, output.dtype)
    pixels.resize([ramp], Geometry().plan(np.array([[1, 256]]), None), output, table)
    return table.view(f"i{table.itemsize}")
