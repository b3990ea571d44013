"""Every picture that the native decoder does not take, read by Pillow."""

from __future__ import annotations

import io
import re
import struct
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from stoker.errors import DataError
from stoker.features.base import is_data_error
from stoker.features.image import pixels, png, tiff
from stoker.features.image.picture import Picture, deep_picture
from stoker.transforms.geometry import too_large

# Raster formats only: Pillow would hand EPS to Ghostscript, which runs the file as a program.
_COMMON = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_RARE = ("AVIF", "JPEG2000", "HEIF", "JXL", "QOI", "PSD", "DDS", "PCX", "SGI", "SUN", "ICO", "TGA")

_TIFF = (b"II*\0", b"MM\0*", b"II+\0")

# These parsers use a header's values unchecked, so damage makes them raise Python's own errors.
# Raised anywhere else, such an error is a mistake in a program.
_TRUSTING = re.compile(r"tifffile|PIL\.(?!Jpeg|Png)\w+ImagePlugin|stoker.*\.tiff$")
_TRIPS = TypeError, LookupError, ZeroDivisionError, RuntimeError

_REPEATED_PREFIX = re.compile(b"(?:Exif\0\0){2,}")
_ORIENTATION = 0x0112
_INVERSE = {6: 8, 8: 6}  # Every other turn undoes itself.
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


def load(data: bytes, mode: str | None, max_pixels: int) -> Image.Image:
    """The first frame of an image file, as a Pillow image in `mode` or as stored."""
    image, _ = _decoded(data, max_pixels)
    if mode is None or not image.mode.startswith(("I", "F")):
        return convert(image, mode or image.mode)
    array = read(data, mode, "uint8", False, max_pixels).array
    levels = pixels.Output.of().convert(array).astype(np.uint8)
    return Image.fromarray(levels[:, :, 0] if mode == "L" else levels)


def read(
    data: bytes, mode: str | None, dtype: str | None, orient: bool, max_pixels: int
) -> Picture:
    """An image file in `mode`, or as stored, for an output of `dtype`."""
    turn = 1
    if data.startswith(_TIFF):
        with _damage():
            page = tiff.Tiff(data)
            array = None if page.suits_pillow(mode is None) else page.read(max_pixels)
        if array is not None:
            return _tiff_picture(page, array, mode, dtype, orient)
        turn = page.orientation  # Pillow turns a TIFF upright unasked.
    image, rawmode = _decoded(data, max_pixels)
    image = _upright(image) if orient else _turned(image, _INVERSE.get(turn, turn))
    if dtype != "uint8" and rawmode in _LOW_BYTES:
        low, _ = _decoded(data, max_pixels, _LOW_BYTES[rawmode])
        array = np.asarray(_upright(low) if orient else _turned(low, _INVERSE.get(turn, turn)))
        if rawmode == "LA;16B":
            array = array.view(">u2").astype(np.uint16)
        else:
            array = np.asarray(image).astype(np.uint16) << 8 | array
        return deep_picture(array, array.shape[2] in (2, 4), mode, dtype)
    if image.mode.startswith(("I", "F")):
        array = np.asarray(image)[:, :, None]
        if image.mode.startswith("I;16") or (image.mode == "I" and data.startswith(b"P")):
            array = array.astype(np.uint16)  # Pillow widens a 16-bit PGM to 32 bits.
        return deep_picture(array, False, mode, dtype)
    image = convert(image, mode or ("L" if image.mode == "1" else image.mode))
    array = np.asarray(image).reshape(image.height, image.width, -1)
    return Picture(array, alpha=image.mode in ("LA", "RGBA"), indexed=image.mode == "P")


def may_be_filled(picture: Picture) -> bool:
    """Whether a corner has the grey with which Pillow fills a JPEG that ends early.

    Never true for a program that has told Pillow to accept such files.
    """
    corners = picture.array[[0, 0, -1, -1], [0, -1, 0, -1], :3]
    return bool((corners == 128).all(axis=1).any()) and not ImageFile.LOAD_TRUNCATED_IMAGES


def convert(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == mode:
        return image
    if mode != "RGBA":
        image.info.pop("transparency", None)  # Pillow warns that it is lost.
    with _damage():
        return image.convert(mode)


@contextmanager
def _damage() -> Iterator[None]:
    """Turns what a decoding library says of a damaged file into a `DataError`."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        module = frame.f_globals.get("__name__", "")
        trips = isinstance(error, _TRIPS) and _TRUSTING.match(module)
        if not (trips or is_data_error(error)):
            raise
        raise DataError(str(error) or type(error).__name__) from error


def _decoded(data: bytes, max_pixels: int, rawmode: str = "") -> tuple[Image.Image, str]:
    """The first frame, and how the file stores a pixel. `rawmode` reads it as if it were so."""

    def decode(data: bytes) -> tuple[Image.Image, str]:
        image = _open(data, max_pixels)
        stored = _rawmode(image)
        if rawmode:
            _set_rawmode(image, rawmode)
        image.load()
        return image, stored

    with _damage():
        try:
            return decode(data)
        except ValueError as error:
            if "MAX_TEXT" not in str(error):
                raise
        return decode(png.without_metadata(data))


def _tiff_picture(
    page: tiff.Tiff, array: NDArray[Any], mode: str | None, dtype: str | None, orient: bool
) -> Picture:
    meant = page.colours + page.alpha
    if array.shape[2] < meant or (mode and page.colours == 1 and array.shape[2] > meant):
        raise DataError(
            f"the TIFF has {array.shape[2]} bands, and does not say which are colours. "
            "Read them all with stoker.Image(mode=None)"
        )
    if (mode or dtype) and array.dtype == np.uint16 and page.bits < 16:
        array = np.rint(array * (65535 / ((1 << page.bits) - 1))).astype(np.uint16)
    if orient and page.orientation in _TURNS:
        array = array[:: -1 if page.orientation in (3, 4, 6, 7) else 1]
        array = array[:, :: -1 if page.orientation in (2, 3, 7, 8) else 1]
        array = array.swapaxes(0, 1) if page.orientation >= 5 else array
    array = array[:, :, :meant] if mode else array
    if mode and page.premultiplied and array.dtype.kind in "uf":
        white = 1 if array.dtype.kind == "f" else np.iinfo(array.dtype).max
        colour, opacity = array[:, :, :-1], array[:, :, -1:] / white
        colour = np.divide(colour, opacity, out=np.zeros(colour.shape), where=opacity > 0)
        colour = colour if white == 1 else np.rint(colour).clip(0, white)
        array = np.dstack([colour.astype(array.dtype), array[:, :, -1]])
    return deep_picture(array, page.alpha and array.shape[2] == meant, mode, dtype)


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


def _upright(image: Image.Image) -> Image.Image:
    if not image.info:
        return image
    try:
        with _damage():
            # Pillow's releases differ in how many repeats of the prefix they drop.
            stored = image.info.get("exif")
            if isinstance(stored, bytes) and (repeats := _REPEATED_PREFIX.match(stored)):
                exif = Image.Exif()
                exif.load(stored[repeats.end() :])
            else:
                exif = image.getexif()
            orientation = exif.get(_ORIENTATION, 1)
    except DataError:  # The pixels are sound, whatever the EXIF is.
        return image
    return _turned(image, orientation)


def _turned(image: Image.Image, orientation: Any) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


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
