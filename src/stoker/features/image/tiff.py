"""Reads TIFF files that Pillow refuses or misreads: those with many bands or unusual dtypes."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import TiffImagePlugin as Tags

from stoker.errors import DataError, require
from stoker.features.containers import truncated_error
from stoker.features.image.pixels import MAX_CHANNELS
from stoker.transforms.geometry import too_large_message

# Photometric interpretations.
_GREY, _RGB = 1, 2
# The ExtraSamples values for premultiplied and straight alpha.
_PREMULTIPLIED, _STRAIGHT = (1,), (2,)
# The SampleFormat values.
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
# Besides uint8 and uint16, Pillow reads these (format, bits) correctly if there is one band.
_PILLOW_GREY_TYPES = ((_SIGNED, 16), (_SIGNED, 32), (_FLOAT, 32))
_ORIENTATION_TAG = 0x0112
# Compressions that tifffile decodes without imagecodecs: none, Deflate (two codes) and LZMA.
_BUILT_IN_COMPRESSIONS = (1, 8, 32946, 34925)


class TiffPage:
    """The first page of a TIFF file."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        # A "+" marks BigTIFF, whose header has 16 bytes instead of 8.
        self._tags = tags = Tags.ImageFileDirectory_v2(data[: 16 if data[2:3] == b"+" else 8])
        file = io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        offsets = tags.get(Tags.STRIPOFFSETS) or tags.get(Tags.TILEOFFSETS, ())
        if not all(isinstance(offset, int) for offset in offsets):
            raise DataError("the TIFF header is damaged: its offsets are not whole numbers")
        self.bands: int = tags.get(Tags.SAMPLESPERPIXEL, 1)
        self.bits: int = max(tags.get(Tags.BITSPERSAMPLE, (1,)))
        self.orientation = tags.get(_ORIENTATION_TAG, 1)
        self.has_xmp = Tags.XMP in tags
        # How many of the first bands are known to be grey or colour, and whether opacity follows.
        self.colours = {_GREY: 1, _RGB: 3}.get(tags.get(Tags.PHOTOMETRIC_INTERPRETATION, 0), 0)
        extra_sample = tags.get(Tags.EXTRASAMPLES, ())[:1]
        self.alpha, self.premultiplied = (
            extra_sample in (_PREMULTIPLIED, _STRAIGHT),
            extra_sample == _PREMULTIPLIED,
        )

    def size(self, max_pixels: int) -> tuple[int, int]:
        """Returns the stored width and height."""
        width, height = (self._tags.get(tag) for tag in (Tags.IMAGEWIDTH, Tags.IMAGELENGTH))
        if not (isinstance(width, int) and isinstance(height, int) and min(width, height) > 0):
            raise DataError("the TIFF header is damaged: it has no valid size")
        if width * height > max_pixels:
            raise DataError(too_large_message(width, height, max_pixels))
        return width, height

    def pillow_can_read(self, all_bands: bool) -> bool:
        """Whether Pillow reads the page correctly.

        Pages that are neither grey nor RGB are always left to Pillow. With `all_bands`, it must
        also keep a fourth band that is not alpha.
        """
        tags, extra_bands = self._tags, self.bands - self.colours
        if not self.colours or self.bits < 8:
            return True
        number_type = max(tags.get(Tags.SAMPLEFORMAT, (_UNSIGNED,))), self.bits
        if number_type not in ((_UNSIGNED, 8), (_UNSIGNED, 16)):
            return self.bands == 1 and number_type in _PILLOW_GREY_TYPES and tags.prefix == b"II"
        if self.premultiplied and self.bits == 16:
            return False
        if self.bands > 1 and tags.get(Tags.PLANAR_CONFIGURATION, 1) != 1:
            return self.bits == 8 and not extra_bands
        if self.colours == 1:
            return not extra_bands or (
                extra_bands == 1 and self.bits == 8 and tags.get(Tags.EXTRASAMPLES) == _STRAIGHT
            )
        # Pillow treats a fourth band as alpha unless the file says that it is something else.
        return not extra_bands or (
            extra_bands == 1 and (self.alpha or Tags.EXTRASAMPLES not in tags or not all_bands)
        )

    def read(self, max_pixels: int) -> NDArray[Any]:
        """Returns (height, width, bands), with the stored dtype and orientation."""
        import tifffile

        with tifffile.TiffFile(io.BytesIO(self._data)) as file:
            page = file.pages.first
            planes, depth, height, width, samples = page.shaped
            if width * height > max_pixels:
                raise DataError(too_large_message(width, height, max_pixels))
            tile_values = page.tilelength * page.tilewidth * page.tiledepth * samples
            if max(page.size, tile_values) > MAX_CHANNELS * max(max_pixels, 1 << 24):
                raise DataError(f"its {planes * samples} bands are too large. Raise max_pixels")
            if page.dtype is None or page.dtype.kind not in "uif" or depth != 1 or not page.size:
                raise DataError("the TIFF is not a 2-D image of integers or floats")
            segment_ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
            if len(page.dataoffsets) < np.prod(page.chunked) or max(segment_ends) > len(self._data):
                raise truncated_error()
            if (
                page.compression not in _BUILT_IN_COMPRESSIONS
                or page.predictor > 2  # The floating-point predictors.
                or self.bits % 8
            ):
                require("imagecodecs", "tiff")
            array: NDArray[Any] = page.asarray(squeeze=False, maxworkers=1)
        return np.moveaxis(array[:, 0], 0, 2).reshape(height, width, -1)
