"""Gets the pixels of a Pillow image with as little copying as possible.

`np.asarray` repacks an image into pieces and joins them, holding the GIL. For two megapixels, that
and the page faults of the new memory take 19 ms, which is longer than many files take to decode.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from PIL import Image

from stoker.columns import Bytes
from stoker.features.image.decoded import DecodedImage

# A smaller image is copied quickly, so it is not worth importing pyarrow.
_MIN_SHARED_PIXELS = 1 << 18
# The bytes of a pixel in Pillow's memory, for the modes that are shared.
_PIXEL_BYTES = {"L": 1, "P": 1, "RGB": 4, "RGBA": 4}
# A strip of this many pixels stays in the cache, and malloc reuses its memory.
_STRIP_PIXELS = 1 << 14


def decoded(image: Image.Image) -> DecodedImage:
    """Returns the pixels of an image with 8 bits per channel. The image must not change later."""
    alpha, indexed = image.mode in ("LA", "RGBA"), image.mode == "P"
    if image.width * image.height < _MIN_SHARED_PIXELS or image.mode not in _PIXEL_BYTES:
        array = np.asarray(image).reshape(image.height, image.width, -1)
        return DecodedImage(array, alpha, indexed)
    array = _memory(image).reshape(image.height, image.width, -1)
    if image.mode == "RGB":
        return DecodedImage(array[:, :, :3], padded=array)
    return DecodedImage(array, alpha, indexed)


def _memory(image: Image.Image) -> Bytes:
    """Returns the image's own memory, or a copy if that is not one block without gaps."""
    import pyarrow as pa

    pixel_bytes = _PIXEL_BYTES[image.mode]
    # Pillow splits an image into blocks of 16 MiB, and refuses to share one that has several.
    with suppress(ValueError):
        if Image.core.get_alignment() == 1:  # type: ignore[attr-defined]
            shared = pa.array(image)
            memory: Bytes = (shared.values if pixel_bytes > 1 else shared).to_numpy()
            return memory
    return _copy(image, pixel_bytes)


def _copy(image: Image.Image, pixel_bytes: int) -> Bytes:
    (width, height), rawmode = image.size, "RGBX" if image.mode == "RGB" else image.mode
    memory = np.empty((height, width * pixel_bytes), np.uint8)
    rows = -(-_STRIP_PIXELS // width)
    for top in range(0, height, rows):
        strip = image.crop((0, top, width, min(top + rows, height))).tobytes("raw", rawmode)
        memory[top : top + rows] = np.frombuffer(strip, np.uint8).reshape(-1, memory.shape[1])
    return memory
