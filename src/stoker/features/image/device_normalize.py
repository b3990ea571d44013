"""The two halves of `normalize_on_device`: decode to uint8, then convert on the device."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from stoker.features.image.device_convert import convert_on_device
from stoker.features.image.feature import Image


class Uint8Image(Image):
    """Decodes to uint8 in place of a float `Image`. `convert` later computes the floats."""

    _requires_8_bits = True

    @classmethod
    def of(cls, image: Image) -> Uint8Image:
        options = {field.name: getattr(image, field.name) for field in fields(image)}
        options.update(dtype="uint8", mean=None, std=None)
        return cls(**options)


def convert(images: Any, image: Image) -> Any:
    """Converts a uint8 tensor (..., channels, height, width) to the values that `image` gives."""
    return convert_on_device(images, image.output(channels_first=True))
