"""Converts uint8 images to their output dtype, with normalisation, on any torch device."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from stoker.features.image import pixels
from stoker.features.image.device_resize import upload
from stoker.transforms.geometry import Geometry


def convert_on_device(images: Any, output: pixels.Output) -> Any:
    """Converts uint8 (..., channels, height, width) to exactly the values that the CPU writes."""
    if output.dtype == np.uint8:
        return images
    import torch

    channels = images.shape[-3]
    channel_offsets = torch.arange(0, 256 * channels, 256, dtype=torch.int16, device=images.device)
    indices = (images + channel_offsets[:, None, None]).int().reshape(-1)
    table = upload(_lookup_table(output), images.device)
    dtype = getattr(torch, output.dtype.name)
    return table.index_select(0, indices).view(dtype).reshape(images.shape)


@lru_cache(maxsize=64)
def _lookup_table(output: pixels.Output) -> np.ndarray[Any, Any]:
    """Returns the native code's output for each of the 256 values of each channel.

    The table is viewed as signed integers, because torch can index few unsigned dtypes.
    """
    ramp = np.repeat(np.arange(256, dtype=np.uint8), pixels.MAX_CHANNELS).reshape(1, 256, -1)
    table = np.empty(pixels.MAX_CHANNELS * 256, output.dtype)
    pixels.resize([ramp], Geometry().plan(np.array([[1, 256]]), None), output, table)
    return table.view(f"i{table.itemsize}")
