"""Every picture that the native decoder does not take, read by Pillow."""

from __future__ import annotations

import io
import struct
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.errors import DataError
from stoker.features.image import pixels
from stoker.features.image.geometry import Plan, too_large

# Raster formats only: Pillow would hand EPS to Ghostscript, which runs the file as a program.
_COMMON = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_RARE = ("AVIF", "JPEG2000", "HEIF", "JXL", "QOI", "PSD", "DDS", "PCX", "SGI", "SUN", "ICO", "TGA")

_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow keeps only the high bytes of 16-bit colour. Read with the other byte order, it keeps the
# low ones. Grey with alpha has no such mode, but its four bytes pass as 8-bit RGBA.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTES = {"LA;16B": "RGBA"} | {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _OTHER_ORDER.items()
}


@dataclass(frozen=True, slots=True, eq=False)
class Picture:
    """Upright pixels (height, width, channels), and what their channels mean."""

    array: NDArray[Any]
    alpha: bool = False
    indexed: bool = False

    def write(self, plan: Plan, output: pixels.Output, out: NDArray[Any]) -> None:
        """Carries out a plan of one row."""
        if self.array.dtype == np.uint8 and not (self.alpha or self.indexed):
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
        if part.dtype == np.uint8 and self.alpha:
            return np.asarray(Image.fromarray(part).resize(size, method, box))
        planes = (Image.fromarray(plane) for plane in part.transpose(2, 0, 1).astype(np.float32))
        resized = np.dstack([np.asarray(plane.resize(size, method, box)) for plane in planes])
        return resized if part.dtype.kind == "f" else np.rint(resized).astype(part.dtype)


def load(data: bytes, max_pixels: int) -> Image.Image:
    """The first frame of an image file, decoded."""
    image = _open(data, max_pixels)
    image.load()
    return image


def read(data: bytes, mode: str | None, deep: bool, orient: bool, max_pixels: int) -> Picture:
    """An image file in `mode`, or as stored. `deep` asks for every bit of 16-bit colour."""
    image = _open(data, max_pixels)
    rawmode = _rawmode(image)
    image = _upright(image, orient)
    if deep and rawmode in _LOW_BYTES:
        low = _open(data, max_pixels)
        _set_rawmode(low, _LOW_BYTES[rawmode])
        array = np.asarray(_upright(low, orient))
        if rawmode == "LA;16B":
            array = array.view(">u2").astype(np.uint16)
        else:
            array = np.asarray(image).astype(np.uint16) << 8 | array
        return _deep_picture(array, mode)
    if image.mode.startswith("I") or (image.mode == "F" and mode is None):
        array = np.asarray(image)[:, :, None]
        if image.mode != "F" and (image.mode != "I" or image.format == "PPM" or mode):
            array = array.clip(0, 65535).astype(np.uint16)
        return _deep_picture(array, mode)
    image = convert(image, mode or ("L" if image.mode == "1" else image.mode))
    array = np.asarray(image).reshape(image.height, image.width, -1)
    return Picture(array, alpha=image.mode in ("LA", "RGBA"), indexed=image.mode == "P")


def convert(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == mode:
        return image
    if mode != "RGBA":
        image.info.pop("transparency", None)  # Pillow warns that it is lost.
    return image.convert(mode)


def _deep_picture(array: NDArray[Any], mode: str | None) -> Picture:
    """Changes the channels of 16-bit pixels, which Pillow would clip to white."""
    alpha = array.shape[2] in (2, 4)
    if mode is None:
        return Picture(array, alpha)
    colour = array[:, :, :-1] if alpha else array
    if mode == "L":
        if colour.shape[2] == 3:
            colour = np.rint(colour @ [[0.299], [0.587], [0.114]]).astype(np.uint16)
        return Picture(colour)
    colour = np.broadcast_to(colour, (*colour.shape[:2], 3))
    if mode == "RGB":
        return Picture(colour)
    opacity = array[:, :, -1] if alpha else np.full(array.shape[:2], 65535, np.uint16)
    return Picture(np.dstack([colour, opacity]), alpha)


def _open(data: bytes, max_pixels: int) -> Image.Image:
    """Reads the header. `Image.open` would apply Pillow's process-wide size limit, not ours."""
    if not data:
        raise DataError("the image file is empty")
    for names in (_COMMON, _RARE):
        for name in names:
            factory, accept = _readers(names).get(name, (None, None))
            if factory is None or (accept and accept(data[:16]) is not True):
                continue
            try:
                image = factory(io.BytesIO(data), "")
            except (SyntaxError, IndexError, TypeError, struct.error) as error:
                if names is _RARE:  # Their signatures are weak, so this may be another format.
                    continue
                raise DataError(f"the {name} header is damaged or unsupported ({error})") from error
            if image.width * image.height > max_pixels:
                raise DataError(too_large(image.width, image.height, max_pixels))
            return image
    raise DataError(f"not an image in a known format; it starts with {data[:12]!r}")


def _readers(names: tuple[str, ...]) -> dict[str, Any]:
    _register(names)
    return Image.OPEN


@cache
def _register(names: tuple[str, ...]) -> None:
    if names is _RARE:
        Image.init()
    else:
        Image.preinit()
        from PIL import TiffImagePlugin, WebPImagePlugin  # noqa: F401


def _upright(image: Image.Image, orient: bool) -> Image.Image:
    image.load()
    if not (orient and image.info):
        return image
    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except (SyntaxError, ValueError, struct.error):  # The pixels are sound, whatever the EXIF is.
        return image
    return image if turn is None else image.transpose(turn)


def _rawmode(image: Any) -> str:
    """How the file stores a pixel, in Pillow's notation."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def _set_rawmode(image: Any, rawmode: str) -> None:
    image.tile = [
        tile._replace(args=rawmode if isinstance(tile.args, str) else (rawmode, *tile.args[1:]))
        for tile in image.tile
    ]
