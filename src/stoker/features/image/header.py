"""Reads the size of a picture from its file's header, without decoding any pixel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from stoker.columns import Blobs, Column
from stoker.features.base import Context, Feature, Kind
from stoker.features.image.feature import Image
from stoker.features.nested import Sequence, Struct


class ImageSize(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class ImageHeader(Feature):
    """Decodes each file to its `ImageSize`, before any crop or resize."""

    orient: bool
    max_pixels: int

    @property
    def kind(self) -> Kind:
        return "objects"

    def decode(self, column: Column, context: Context) -> Column:
        from stoker.features.image import pillow

        def size(data: bytes) -> ImageSize:
            return ImageSize(*pillow.read_size(data, self.orient, self.max_pixels))

        return context.parse_each(Blobs.of(column), size)


def with_image_headers(feature: Feature) -> Feature:
    """Returns the feature with an `ImageHeader` in place of each `Image`, at any depth."""
    if isinstance(feature, Image):
        return ImageHeader(feature.orient, feature.max_pixels)
    if isinstance(feature, Sequence):
        return replace(feature, feature=with_image_headers(feature.feature))
    if isinstance(feature, Struct):
        parts = feature.fields.items()
        return replace(feature, fields={name: with_image_headers(part) for name, part in parts})
    return feature
