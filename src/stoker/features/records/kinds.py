"""Features that only TFDS declares."""

from __future__ import annotations

import io
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Blobs, Column
from stoker.errors import require
from stoker.features.audio import Audio
from stoker.features.base import Context, Feature, Kind
from stoker.features.image import Image


class _ImageList(list[Any]):
    """A list of images whose empty slices are arrays with the declared rank, dtype and channels."""

    def __init__(self, images: Iterable[Any], empty: Any) -> None:
        super().__init__(images)
        self.empty = empty

    def __getitem__(self, key: Any) -> Any:
        selected = super().__getitem__(key)
        if not isinstance(key, slice):
            return selected
        return _ImageList(selected, self.empty) if selected else self.empty


def _with_declared_shape(
    images: Column, shape: tuple[int | None, ...], dtype: str, channels_first: bool
) -> Column:
    """Returns the images in a column whose empty slices have the declared shape."""
    height, width, channels = (size or 0 for size in shape)
    image_shape = (channels, height, width) if channels_first else (height, width, channels)
    empty = np.empty((0, *image_shape), dtype)
    if not len(images):
        return empty
    # If the size is not declared, images that happen to have equal sizes must not determine the
    # shape of an empty list in the same batch.
    return _ImageList(images, empty) if isinstance(images, list) or None in shape else images


# The integer width that TFDS uses for each sample format. It is 16 bits for all others.
_TFDS_BITS = {"PCM_S8": 8, "PCM_U8": 8, "PCM_24": 32, "PCM_32": 32}


@dataclass(frozen=True, repr=False)
class DeclaredImage(Image):
    """Images with a declared (height, width, channels), which also shapes an empty list."""

    shape: tuple[int | None, ...] = field(default=(None, None, 3), kw_only=True)
    names: tuple[str, ...] = field(default=(), kw_only=True)  # The classes of a labelled image.

    def __repr__(self) -> str:
        return f"Image(mode={self.mode!r}, dtype={self.dtype!r}, shape={self.shape})"

    def decode(self, column: Column, context: Context) -> Column:
        images = super().decode(column, context)
        return _with_declared_shape(images, self.shape, self.dtype, context.channels_first)


@dataclass(frozen=True)
class FloatImage(Feature):
    """A one-channel float32 image, stored with the four bytes of each value as RGBA."""

    shape: tuple[int | None, ...]

    @property
    def kind(self) -> Kind:
        return "pixels"

    def decode(self, column: Column, context: Context) -> Column:
        def floats(rgba: Any) -> Any:
            array = np.ascontiguousarray(rgba).view("<f4")
            return np.moveaxis(array, -1, 0) if context.channels_first else array

        rgba_images = Image("RGBA", orient=False).decode(
            column, replace(context, channels_first=False)
        )
        images = [None if rgba is None else floats(rgba) for rgba in rgba_images]
        return _with_declared_shape(images, self.shape, "float32", context.channels_first)


@dataclass(frozen=True)
class SoundFile(Feature):
    """Audio files decoded to integers as in TFDS, of shape (samples,) or (samples, channels)."""

    dtype: str
    shape: tuple[int | None, ...]
    sample_rate: int | None = None

    def decode(self, column: Column, context: Context) -> Column:
        files, channels = Blobs.of(column), (*self.shape, 1)[1]
        tracks = columns.split(Audio(mono=channels == 1).decode(files, context))
        return [
            None if track is None else self._samples(track, file, channels)
            for file, track in zip(files, tracks, strict=True)
        ]

    def _samples(self, track: Any, file: bytes, channels: int | None) -> Any:
        """Scales a decoded track to the integers that TFDS gives for its sample format."""
        subtype = _subtype(file)
        if subtype == "PCM_32":  # The decoded track is float32, which holds only 24 bits.
            track = require("soundfile", "media").read(io.BytesIO(file), always_2d=True)[0].T
            track = track.mean(axis=0, keepdims=True) if channels == 1 else track
        if len(track) == 1:
            track = np.repeat(track, channels or 1, axis=0)
        scale = 2.0 ** (_TFDS_BITS.get(subtype, 16) - 1)
        samples = np.rint(track.T.astype(np.float64) * scale).clip(-scale, scale - 1)
        return (samples[:, 0] if len(self.shape) == 1 else samples).astype(self.dtype, order="C")


def _subtype(file: bytes) -> str:
    """Returns libsndfile's name for the sample format, or "" if it cannot read the file."""
    soundfile = require("soundfile", "media")
    with suppress(soundfile.SoundFileError):
        return soundfile.info(io.BytesIO(file)).subtype
    return ""
