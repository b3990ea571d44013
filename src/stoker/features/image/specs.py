"""WebDataset's image specs. They give the same shapes and types, and ignore EXIF orientation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from stoker.columns import Blobs, Column
from stoker.errors import check_choice, require
from stoker.features.base import Context, Feature, Kind
from stoker.features.image.feature import MAX_PIXELS, Image

_MODES: dict[str, Any] = {"l": "L", "rgb": "RGB", "rgba": "RGBA"}
_SPECS = {
    f"{library}{name}{bits}": (library, mode, "uint8" if bits else "float32")
    for library in ("", "torch", "pil")
    for name, mode in _MODES.items()
    for bits in (("",) if library == "pil" else ("8", ""))
}
_SPECS |= {"torch": _SPECS["torchrgb"], "pil": _SPECS["pilrgb"]}


def from_spec(spec: str) -> Feature:
    """Returns the feature for a spec such as "rgb8", "torchrgb" or "pil"."""
    name = spec.lower() if isinstance(spec, str) else spec
    check_choice("image_decode", name, _SPECS)
    library, mode, dtype = _SPECS[name]
    if library == "pil":
        return PillowImage(mode)
    return SpecImage(Image(mode, dtype=dtype, orient=False), torch=library == "torch")


@dataclass(frozen=True)
class SpecImage(Feature):
    """Images in the spec's layout, whatever the dataset's format. Grey has no channel axis."""

    image: Image
    torch: bool

    @property
    def kind(self) -> Kind:
        return "exact"

    def decode(self, column: Column, context: Context) -> Column:
        images = self.image.decode(column, replace(context, channels_first=self.torch))
        if isinstance(images, list):
            return [self._convert(image) if image.size else None for image in images]
        return self._convert(images)

    def encoded_images(self, column: Column) -> Iterator[Blobs]:
        return self.image.encoded_images(column)

    def _convert(self, array: Any) -> Any:
        if self.image.mode == "L":
            array = array.squeeze(-3 if self.torch else -1)
        return require("torch", "torch").from_numpy(array) if self.torch else array


@dataclass(frozen=True)
class PillowImage(Feature):
    """Images as `PIL.Image.Image` objects, in `mode` or as stored."""

    mode: str | None = "RGB"

    @property
    def kind(self) -> Kind:
        return "objects"

    def decode(self, column: Column, context: Context) -> Column:
        from stoker.features.image import pillow

        read = partial(pillow.load, mode=self.mode, max_pixels=MAX_PIXELS)
        return context.parse_each(Blobs.of(column), read)

    def encoded_images(self, column: Column) -> Iterator[Blobs]:
        return Image().encoded_images(column)
