"""The two halves of `normalize_on_device`: decode to uint8, then convert on the device."""

from __future__ import annotations

from dataclasses import fields
from typing import Any, TypeGuard

from stoker.errors import OptionError
from stoker.features.base import Feature
from stoker.features.image.device_convert import convert_on_device
from stoker.features.image.feature import Image
from stoker.features.image.views import Views


class Uint8Image(Image):
    """Decodes to uint8 in place of a float `Image`. `convert` later computes the floats."""

    _requires_8_bits = True

    @classmethod
    def of(cls, image: Image) -> Uint8Image:
        if image.policy.has_erase:
            raise OptionError(
                "normalize_on_device sends 8 bits per channel, but Erase writes normalised values, "
                "which 8 bits cannot hold. Leave one of the two out."
            )
        options = {field.name: getattr(image, field.name) for field in fields(Image)}
        options.update(dtype="uint8", mean=None, std=None, augment=image.policy.resolved)
        return cls(**options)


def is_float(feature: Feature) -> TypeGuard[Image | Views]:
    """Whether the feature decodes images to floats, in one view at least."""
    if isinstance(feature, Views):
        return any(map(is_float, feature.images))
    return isinstance(feature, Image) and str(feature.dtype).startswith("float")


def as_uint8(feature: Image | Views) -> Image | Views:
    """Returns the feature with uint8 in place of floats."""
    if isinstance(feature, Image):
        return Uint8Image.of(feature)
    return Views([Uint8Image.of(image) if is_float(image) else image for image in feature.images])


def convert(value: Any, feature: Image | Views) -> Any:
    """Converts a batch of `as_uint8(feature)`, as torch tensors, to the values of `feature`."""
    if value is None or not is_float(feature):
        return value
    if isinstance(feature, Views):
        return [convert(view, image) for view, image in zip(value, feature.images, strict=True)]
    if isinstance(value, list):
        return [convert(item, feature) for item in value]
    if isinstance(value, dict):
        return {**value, "image": convert(value["image"], feature)}
    return convert_on_device(value, feature.output(channels_first=True))
