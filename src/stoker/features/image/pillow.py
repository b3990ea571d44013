"""Decodes, with Pillow, every image that the native decoder does not support."""

from __future__ import annotations

import io
import re
import struct
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from stoker.errors import DataError
from stoker.features.bad_rows import is_data_error
from stoker.features.image import pillow_memory, pixels, png, tiff
from stoker.features.image.decoded import DecodedImage, from_high_depth
from stoker.transforms.geometry import too_large_message

T = TypeVar("T")

# Raster formats only: Pillow would hand EPS to Ghostscript, which runs the file as a program.
_COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_RARE_FORMATS = (
    "AVIF",
    "JPEG2000",
    "HEIF",
    "JXL",
    "QOI",
    "PSD",
    "DDS",
    "PCX",
    "SGI",
    "SUN",
    "ICO",
    "TGA",
)

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0")

# These parsers do not validate header values, so a damaged file makes them raise errors such as
# TypeError. From any other module, such an error indicates a bug.
_UNCHECKED_PARSERS = re.compile(r"tifffile|PIL\.(?!Jpeg|Png)\w+ImagePlugin|stoker.*\.tiff$")
_PARSER_ERRORS = TypeError, LookupError, ZeroDivisionError, RuntimeError

_REPEATED_EXIF_PREFIX = re.compile(b"(?:Exif\0\0){2,}")
_ORIENTATION_TAG = 0x0112
_INVERSE_ORIENTATION = {6: 8, 8: 6}  # Every other orientation is its own inverse.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow keeps only the high bytes of 16-bit colour. Decoding again with the opposite byte order
# gives the low bytes. Grey with alpha has no such raw mode, so its four bytes are read as 8-bit
# RGBA.
_SWAPPED_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_RAWMODES = {"LA;16B": "RGBA"} | {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _SWAPPED_BYTE_ORDER.items()
}


def load(data: bytes, mode: str | None, max_pixels: int) -> Image.Image:
    """Returns the first frame of an image file as a Pillow image, in `mode` or as stored."""
    image, _ = _decode(data, max_pixels)
    if mode is None or not image.mode.startswith(("I", "F")):
        return convert(image, mode or image.mode)
    array = read(data, mode, "uint8", False, max_pixels).array
    values = pixels.Output.of().convert(array).astype(np.uint8)
    return Image.fromarray(values[:, :, 0] if mode == "L" else values)


def read(
    data: bytes, mode: str | None, dtype: str | None, orient: bool, max_pixels: int
) -> DecodedImage:
    """Decodes an image file in `mode`, or as stored, with enough bit depth for `dtype`."""
    applied_orientation = 1
    if data.startswith(_TIFF_MAGIC):
        with _as_data_error():
            page = tiff.TiffPage(data)
            array = None if page.pillow_can_read(mode is None) else page.read(max_pixels)
        if array is not None:
            return _from_tiff(page, array, mode, dtype, orient)
        applied_orientation = page.orientation  # Pillow always applies a TIFF's orientation.
    image, rawmode = _decode(data, max_pixels)
    image = (
        _apply_orientation(image)
        if orient
        else _transpose(image, _INVERSE_ORIENTATION.get(applied_orientation, applied_orientation))
    )
    if dtype != "uint8" and rawmode in _LOW_BYTE_RAWMODES:
        low_bytes, _ = _decode(data, max_pixels, _LOW_BYTE_RAWMODES[rawmode])
        array = np.asarray(
            _apply_orientation(low_bytes)
            if orient
            else _transpose(
                low_bytes, _INVERSE_ORIENTATION.get(applied_orientation, applied_orientation)
            )
        )
        if rawmode == "LA;16B":
            array = array.view(">u2").astype(np.uint16)
        else:
            array = np.asarray(image).astype(np.uint16) << 8 | array
        return from_high_depth(array, array.shape[2] in (2, 4), mode, dtype)
    if image.mode.startswith(("I", "F")):
        array = np.asarray(image)[:, :, None]
        if image.mode.startswith("I;16") or (image.mode == "I" and data.startswith(b"P")):
            array = array.astype(np.uint16)  # Pillow widens a 16-bit PGM to 32 bits.
        return from_high_depth(array, False, mode, dtype)
    image = convert(image, mode or ("L" if image.mode == "1" else image.mode))
    return pillow_memory.decoded(image)


def read_header(data: bytes, orient: bool, max_pixels: int) -> tuple[int, int, int]:
    """Returns the height and the width that `read` gives, and the EXIF orientation that it applies.

    No pixel is decoded.
    """
    with _as_data_error():
        if data.startswith(_TIFF_MAGIC):
            page = tiff.TiffPage(data)
            (width, height), orientation = page.size(max_pixels), page.orientation
            if page.has_xmp and page.pillow_can_read(False):
                orientation = _orientation(_open(data, max_pixels), Image.Image.getexif)
        else:
            header = png.without_pixels(data) if data.startswith(png.SIGNATURE) else data
            image = _with_any_metadata(partial(_open, max_pixels=max_pixels), header)
            # A PNG's own `getexif` would decode the pixels, to look for metadata after them.
            (width, height), orientation = image.size, _orientation(image, Image.Image.getexif)
    orientation = int(orientation) if orient and orientation in _TRANSPOSES else 1
    return (width, height, orientation) if orientation >= 5 else (height, width, orientation)


def read_size(data: bytes, orient: bool, max_pixels: int) -> tuple[int, int]:
    """Returns the width and the height that `read` would give, from the header alone."""
    height, width, _ = read_header(data, orient, max_pixels)
    return width, height


def may_be_padded(image: DecodedImage) -> bool:
    """Whether a corner has the grey value 128, with which Pillow pads a truncated JPEG.

    It is always false if the program has told Pillow to accept truncated files.
    """
    corners = image.array[[0, 0, -1, -1], [0, -1, 0, -1], :3]
    return bool((corners == 128).all(axis=1).any()) and not ImageFile.LOAD_TRUNCATED_IMAGES


def convert(image: Image.Image, mode: str) -> Image.Image:
    if image.mode == mode:
        return image
    if mode != "RGBA":
        image.info.pop("transparency", None)  # Pillow warns that it is lost.
    with _as_data_error():
        return image.convert(mode)


@contextmanager
def _as_data_error() -> Iterator[None]:
    """Converts the errors that a decoding library raises for a damaged file to `DataError`."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        module = frame.f_globals.get("__name__", "")
        from_parser = isinstance(error, _PARSER_ERRORS) and _UNCHECKED_PARSERS.match(module)
        if not (from_parser or is_data_error(error)):
            raise
        raise DataError(str(error) or type(error).__name__) from error


def _decode(data: bytes, max_pixels: int, rawmode: str = "") -> tuple[Image.Image, str]:
    """Returns the first frame and the file's raw mode. `rawmode` overrides it for decoding."""

    def decode(data: bytes) -> tuple[Image.Image, str]:
        image = _open(data, max_pixels)
        stored_rawmode = _rawmode(image)
        if rawmode:
            _set_rawmode(image, rawmode)
        image.load()
        return image, stored_rawmode

    with _as_data_error():
        return _with_any_metadata(decode, data)


def _with_any_metadata(read: Callable[[bytes], T], data: bytes) -> T:
    """Calls `read`, again with less metadata if a PNG has more than Pillow's limit."""
    try:
        return read(data)
    except ValueError as error:
        if "MAX_TEXT" not in str(error):
            raise
    return read(png.without_metadata(data))


def _from_tiff(
    page: tiff.TiffPage, array: NDArray[Any], mode: str | None, dtype: str | None, orient: bool
) -> DecodedImage:
    """Converts a page's pixels, as tifffile read them, to `mode` and applies the orientation."""
    known_bands = page.colours + page.alpha
    if array.shape[2] < known_bands or (
        mode and page.colours == 1 and array.shape[2] > known_bands
    ):
        raise DataError(
            f"the TIFF has {array.shape[2]} bands, and does not say which are colours. "
            "Read them all with stoker.Image(mode=None)"
        )
    if (mode or dtype) and array.dtype == np.uint16 and page.bits < 16:
        array = np.rint(array * (65535 / ((1 << page.bits) - 1))).astype(np.uint16)
    if orient and page.orientation in _TRANSPOSES:
        # Apply the EXIF orientation: flip the rows, flip the columns, and swap the axes.
        array = array[:: -1 if page.orientation in (3, 4, 6, 7) else 1]
        array = array[:, :: -1 if page.orientation in (2, 3, 7, 8) else 1]
        array = array.swapaxes(0, 1) if page.orientation >= 5 else array
    array = array[:, :, :known_bands] if mode else array
    if mode and page.premultiplied and array.dtype.kind in "uf":
        white = 1 if array.dtype.kind == "f" else np.iinfo(array.dtype).max
        colour, opacity = array[:, :, :-1], array[:, :, -1:] / white
        colour = np.divide(colour, opacity, out=np.zeros(colour.shape), where=opacity > 0)
        colour = colour if white == 1 else np.rint(colour).clip(0, white)
        array = np.dstack([colour.astype(array.dtype), array[:, :, -1]])
    return from_high_depth(array, page.alpha and array.shape[2] == known_bands, mode, dtype)


def _open(data: bytes, max_pixels: int) -> Image.Image:
    """Reads the header. `Image.open` would apply Pillow's global size limit instead of ours."""
    if not data:
        raise DataError("the image file is empty")
    for names in (_COMMON_FORMATS, _RARE_FORMATS):
        for name in names:
            factory, accept = _readers(names).get(name, (None, None))
            if factory is None or (accept and accept(data[:16]) is not True):
                continue
            try:
                image = factory(io.BytesIO(data), "")
            except (SyntaxError, IndexError, TypeError, struct.error) as error:
                # Rare formats have weak signatures, so the file may be in another format.
                if names is _RARE_FORMATS:
                    continue
                raise DataError(f"the {name} header is damaged or unsupported ({error})") from error
            if image.width * image.height > max_pixels:
                raise DataError(too_large_message(image.width, image.height, max_pixels))
            return image
    raise DataError(f"not an image in a known format; it starts with {data[:12]!r}")


def _readers(names: tuple[str, ...]) -> dict[str, Any]:
    """Returns Pillow's table of readers, after registering those for these formats."""
    _register(names)
    return Image.OPEN


@cache
def _register(names: tuple[str, ...]) -> None:
    if names is _RARE_FORMATS:
        Image.init()
    else:
        Image.preinit()
        from PIL import TiffImagePlugin, WebPImagePlugin  # noqa: F401


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Turns an image upright according to its EXIF or XMP metadata."""
    return _transpose(image, _orientation(image, type(image).getexif))


def _orientation(image: Image.Image, read_exif: Callable[[Image.Image], Image.Exif]) -> Any:
    if not image.info:
        return 1
    try:
        with _as_data_error():
            # Pillow's releases differ in how many repeats of the prefix they drop.
            exif_bytes = image.info.get("exif")
            if isinstance(exif_bytes, bytes) and (
                repeats := _REPEATED_EXIF_PREFIX.match(exif_bytes)
            ):
                exif = Image.Exif()
                exif.load(exif_bytes[repeats.end() :])
            else:
                exif = read_exif(image)
            return exif.get(_ORIENTATION_TAG, 1)
    except DataError:  # Broken EXIF does not affect the pixels.
        return 1


def _transpose(image: Image.Image, orientation: Any) -> Image.Image:
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image


def _rawmode(image: Any) -> str:
    """Returns the layout of a pixel in the file, in Pillow's notation."""
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return arguments if isinstance(arguments, str) else arguments[0]


def _set_rawmode(image: Any, rawmode: str) -> None:
    image.tile = [
        tile._replace(args=rawmode if isinstance(tile.args, str) else (rawmode, *tile.args[1:]))
        for tile in image.tile
    ]
