"""Checks the geometric options of `stoker.Image` and `stoker.Video`, alone and together."""

from __future__ import annotations

from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np

from stoker.errors import OptionError, check_choice, check_count
from stoker.transforms.crops import FixedCrop, RandomCrop, ScaleJitter
from stoker.transforms.sizes import AspectSizes, NativeSize

CheckedCrop: TypeAlias = (
    Literal["center"] | RandomCrop | FixedCrop | ScaleJitter | tuple[int, ...] | None
)


def check_probability(option: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise OptionError(f"{option} is a probability, from 0 to 1, not {value!r}.")
    return float(value)


def check_crop(crop: Any) -> CheckedCrop:
    if crop is None or isinstance(crop, RandomCrop | FixedCrop | ScaleJitter):
        return crop
    if isinstance(crop, str):
        check_choice("crop", crop, ["random", "center"])
        return RandomCrop() if crop == "random" else "center"
    if np.shape(crop) != (4,):
        raise OptionError(
            "crop is 'random', 'center', a stoker.RandomCrop(...), FixedCrop(...) or "
            f"ScaleJitter(...), or a box (left, top, width, height), not {crop!r}."
        )
    parts = zip(("left", "top", "width", "height"), crop, (0, 0, 1, 1), strict=True)
    return tuple(
        check_count(f"The crop's {name}", value, minimum) for name, value, minimum in parts
    )


def check_fill(fill: Any, channels: int | None) -> tuple[int, ...]:
    """Returns four levels. `channels` is 0 if each file keeps its own, and None if not known."""
    levels = np.ravel(fill)
    counts = (1, 3, 4) if channels is None else (1, channels or 1)
    if levels.dtype.kind not in "iu" or len(levels) not in counts or (levels >> 8).any():
        raise OptionError(
            "fill is a whole number from 0 to 255, or one for each channel of a given mode, "
            f"not {fill!r}. It is normalised like any other pixel."
        )
    return tuple(np.resize(levels, 4).tolist())


def check_combination(
    size: tuple[int, int] | AspectSizes | NativeSize | None,
    resize: int | None,
    crop: CheckedCrop,
    pad: bool,
) -> None:
    """Raises unless the options have one obvious meaning together."""
    name = type(crop).__name__
    if size is None:
        if crop == "center" or isinstance(crop, FixedCrop | ScaleJitter):
            shown = "'center'" if crop == "center" else f"{name}(...)"
            raise OptionError(f"crop={shown} needs a size, such as size=224.")
        if pad:
            raise OptionError("fit='pad' needs a size, such as size=640.")
        return
    for scaling in (size, crop):
        if resize is not None and isinstance(scaling, AspectSizes | NativeSize | ScaleJitter):
            raise OptionError(f"{type(scaling).__name__} sets the scale, so leave resize out.")
    if resize is not None and crop is None:
        raise OptionError(
            "With both resize and size, say how to get from one to the other: add crop='center' "
            f"or crop=stoker.FixedCrop(), or leave resize out to {'fit' if pad else 'stretch'} "
            "the whole image."
        )
    if pad and isinstance(crop, FixedCrop | ScaleJitter):
        raise OptionError(f"{name} has its own way of padding, so leave fit='pad' out.")
    if isinstance(size, NativeSize) and not (crop is None or isinstance(crop, tuple)):
        raise OptionError("NativeSize keeps the whole image. Leave crop out, or give a box.")
    if isinstance(size, AspectSizes) and crop is not None:
        if pad:
            raise OptionError("With AspectSizes, fit='pad' keeps the whole image. Leave crop out.")
        if not (crop == "center" or isinstance(crop, FixedCrop)):
            raise OptionError(
                "AspectSizes scales each image to cover its size, so crop only says which part to "
                "keep. Pass crop='center', or crop=stoker.FixedCrop() for a random part."
            )
    if isinstance(crop, FixedCrop):
        shortest = np.min(size.choices if isinstance(size, AspectSizes) else np.array(size))
        if crop.padding >= shortest:
            raise OptionError(
                f"With a padding of {crop.padding}, a crop of {shortest} pixels could miss the "
                "image. Make the padding less than the size."
            )
