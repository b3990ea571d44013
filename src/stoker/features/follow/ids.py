"""Finds the ids that a mask's file or colours stand for."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Blobs
from stoker.errors import DataError, OptionError
from stoker.features.base import Context
from stoker.features.image import Image, png

# Decoders stretch grey levels of fewer than 8 bits. The keys are a PNG's depth and colour type.
_PNG_STRETCH = {b"\1\0": 255, b"\2\0": 85, b"\4\0": 17}
_MAX_COLORS = 65535


class MaskFile(NamedTuple):
    pixels: NDArray[Any]
    is_turned: bool  # Whether the file has an EXIF orientation, which has been applied.


@lru_cache(maxsize=16)
def reader(as_colors: bool, orient: bool, max_pixels: int) -> Image:
    """Returns the feature that decodes mask files."""
    return Image("RGB" if as_colors else None, orient=orient, max_pixels=max_pixels)


def read_files(values: list[Any], image: Image) -> list[Any]:
    """Replaces each value that is bytes with a `MaskFile`, or with a `DataError` if it is bad."""
    places = [place for place, value in enumerate(values) if isinstance(value, bytes)]
    if not places:
        return values
    files, results = Blobs.of(values[place] for place in places), list(values)
    reasons: dict[int, str] = {}
    context = Context(reasons.__setitem__, lambda: np.zeros(len(files), np.uint64))
    decoded, orientations = image.decode(files, context), image.draws(files, None).orientation
    for index, place in enumerate(places):
        if index in reasons:
            results[place] = DataError(reasons[index])
            continue
        data, pixels = values[place], decoded[index]
        if image.mode is None and data.startswith(png.SIGNATURE) and data[24:26] in _PNG_STRETCH:
            pixels = pixels // _PNG_STRETCH[data[24:26]]
        results[place] = MaskFile(pixels, orientations[index] != 1)
    return results


def check_colors(colors: Any) -> Any:
    """Returns None, "panoptic", or a dict from (red, green, blue) to ids."""
    if colors is None or (isinstance(colors, str) and colors == "panoptic"):
        return colors
    try:
        pairs = (
            colors.items() if isinstance(colors, Mapping) else zip(colors, count(), strict=False)
        )
        table = np.array([(*color, number) for color, number in pairs])
    except (TypeError, ValueError):
        table = np.empty(0)
    if (
        table.shape[1:] != (4,)
        or table.dtype.kind not in "iu"
        or len(table) > _MAX_COLORS
        or not 0 <= table[:, :3].min() <= table[:, :3].max() <= 255
        or len(np.unique(table[:, :3], axis=0)) < len(table)
    ):
        raise OptionError(
            "colors is a list of distinct (red, green, blue) from 0 to 255, a dict from those to "
            f"ids, or 'panoptic', not {colors!r:.80}."
        )
    return {tuple(color): number for *color, number in table.tolist()}


def of_pixels(pixels: NDArray[Any], colors: Any) -> NDArray[Any]:
    """Returns the ids (height, width) of a mask that may have a channel axis."""
    if pixels.ndim == 2:
        return pixels
    first = pixels[:, :, 0]
    if pixels.shape[2] in (2, 4) and _is_flat(pixels[:, :, :-1]) and not _is_flat(pixels):
        raise DataError("the mask is only in the alpha channel. Store that channel as a grey file")
    if pixels.shape[2] < 3:
        return first
    if colors is None:
        if not (np.array_equal(first, pixels[:, :, 1]) and np.array_equal(first, pixels[:, :, 2])):
            raise DataError("the mask is in colour. Say which id each colour has, with colors=")
        return first
    check_fit(pixels, np.dtype(np.uint8))
    packed = _packed(pixels)
    if colors == "panoptic":
        return packed
    places, numbers = _color_table(tuple(colors.items()))
    found = places.take(packed)
    if not found.all():
        color = tuple(pixels[np.unravel_index(found.argmin(), found.shape)][:3].tolist())
        raise DataError(f"the mask has the colour {color}, which is not in colors=")
    return numbers.take(found)


def _is_flat(pixels: NDArray[Any]) -> bool:
    return bool((pixels == pixels[0, 0]).all())


def check_fit(values: NDArray[Any], dtype: np.dtype[Any]) -> None:
    """Raises if a cast would change a value. For "bool", every value but 0 means true."""
    if dtype.kind in "bf" or np.can_cast(values.dtype, dtype):
        return
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        raise DataError("the mask's values are not all whole numbers. Pass dtype='float32'")
    for value in (values.min().item(), values.max().item()):
        if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise DataError(f"the mask has the value {value}, which does not fit {dtype}")


def _packed(colors: NDArray[Any]) -> NDArray[np.int32]:
    red, green, blue = (colors[..., channel].astype(np.int32) for channel in range(3))
    return red | green << 8 | blue << 16


@lru_cache(maxsize=4)
def _color_table(colors: tuple[Any, ...]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns the place of every packed colour in a list of ids, and that list. 0 is unknown."""
    table = np.array([(*color, number) for color, number in colors])
    places = np.zeros(1 << 24, np.uint16)  # Only the pages that are written take memory.
    places[_packed(table)] = np.arange(1, len(table) + 1)
    numbers = np.append(table[:1, 3], table[:, 3])
    return places, numbers.astype(np.result_type(*map(np.min_scalar_type, numbers)))
