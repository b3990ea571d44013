"""Turns each value of a row into a thumbnail, a waveform or a line of text."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
from numpy.typing import NDArray

from stoker.columns import is_tensor
from stoker.features.audio import Audio
from stoker.features.base import Feature
from stoker.features.image import Image
from stoker.features.labels import ClassLabel

THUMBNAIL_SIZE = 256
_MAX_FRAMES = 9
_MAX_CHARACTERS = 400


@dataclass(frozen=True)
class Cell:
    """One field of a sample, ready to be drawn."""

    name: str
    text: str
    thumbnail: PIL.Image.Image | None = None


@dataclass(frozen=True)
class Sample:
    """One row: the file and record that it came from, and its cells or its decoding error."""

    record: str
    cells: list[Cell] = field(default_factory=list)
    error: str | None = None


def cells_of(row: Mapping[str, Any], features: Mapping[str, Feature]) -> list[Cell]:
    return [cell for name, value in row.items() for cell in _cells(name, value, features[name])]


def _cells(name: str, value: Any, feature: Feature, is_audio: bool = False) -> Iterator[Cell]:
    is_audio = is_audio or (feature.kind != "pixels" and _find_feature(feature, Audio) is not None)
    if is_tensor(value) and not value.is_sparse:
        value = value.cpu().numpy()
    if isinstance(value, dict) and feature.kind != "objects":
        for key, item in value.items():
            yield from _cells(f"{name}.{key}", item, feature.child(key), key == "audio")
    elif (
        isinstance(value, list)
        and value
        and isinstance(value[0], dict)
        and feature.kind != "objects"
    ):
        yield from _cells(
            name, {key: [item and item.get(key) for item in value] for key in value[0]}, feature
        )
    elif frames := _frames(value, feature):
        yield Cell(name, summary(value), _montage(frames, _find_feature(feature, Image)))
    elif is_audio and isinstance(value, np.ndarray) and value.ndim and value.size:
        yield Cell(name, summary(value), _waveform(value))
    else:
        yield Cell(name, _text(value, _find_feature(feature, ClassLabel)))


def _find_feature(feature: Any, kind: type[Any]) -> Any:
    """Returns the first instance of `kind` among the feature and those it wraps, or None."""
    while feature is not None and not isinstance(feature, kind):
        inner = (part for part in vars(feature).values() if isinstance(part, Feature))
        feature = next(inner, None)
    return feature


def summary(value: Any) -> str:
    """Describes a value's type and shape."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape) if value.shape else ''}"
    if isinstance(value, list):
        return f"list of {len(value)}" + (f" {summary(value[0])}" if value else "")
    return "None" if value is None else type(value).__name__


def _text(value: Any, label: ClassLabel | None) -> str:
    if label and isinstance(value, np.integer) and 0 <= value < len(label.names):
        text = f"{value} ({label.names[value]})"
    elif isinstance(value, np.ndarray):
        shown = np.array2string(value.ravel(), 10**6, precision=4, threshold=12, separator=", ")
        text = f"{summary(value)} {shown}"
    elif isinstance(value, bytes):
        text = f"{len(value):,} bytes {value[:24]!r}"
    else:
        text = reprlib.repr(value) if isinstance(value, list | dict) else str(value)
    text = text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + "..."
    return text.encode(errors="replace").decode()


def _frames(value: Any, feature: Feature) -> list[NDArray[Any]]:
    """Returns the image in a value, or a few evenly spaced frames of a video or a list."""
    if isinstance(value, PIL.Image.Image):
        return [np.asarray(value.convert("RGBA"))]
    if not isinstance(value, np.ndarray | list) or not getattr(value, "size", value):
        return []
    if isinstance(value, list) or value.ndim > 3:
        indices = np.unique(np.linspace(0, len(value) - 1, _MAX_FRAMES).astype(int))
        return [frame for index in indices for frame in _frames(value[index], feature)[:1]]
    if feature.kind != "pixels" and not (value.ndim == 3 and value.dtype == np.uint8):
        return []
    if value.ndim == 3 and value.shape[2] > 4:
        value = np.moveaxis(value, 0, -1)
    return [np.atleast_3d(value)] if value.ndim >= 2 and np.atleast_3d(value).shape[2] <= 4 else []


def _montage(frames: list[NDArray[Any]], feature: Image | None) -> PIL.Image.Image:
    columns = int(np.ceil(np.sqrt(len(frames))))
    tiles = [_to_tile(frame, feature, THUMBNAIL_SIZE // columns) for frame in frames]
    width, height = (max(tile.size[axis] for tile in tiles) for axis in (0, 1))
    sheet = PIL.Image.new("RGB", (columns * width, -(-len(tiles) // columns) * height), "white")
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (number % columns * width, number // columns * height), tile)
    return sheet


def _to_tile(array: NDArray[Any], feature: Image | None, side: int) -> PIL.Image.Image:
    """Undoes the feature's normalization, and scales the pixels to fit a square of `side`."""
    if array.dtype.kind == "f":
        array = array.astype(np.float32)
        if feature is not None:
            array = array * (feature.std or 1) + (feature.mean or 0)
        low, high = np.nanmin(array), np.nanmax(array)
        if low < -0.05 or high > 1.05:  # A `map` function has rescaled the values.
            array = (array - low) / (high - low or 1)
        array = np.nan_to_num(array).clip(0, 1) * 255 + 0.5
    elif array.dtype != np.uint8:
        # Dividing by 257 maps the 16-bit range onto 8 bits.
        array = array.clip(0, 65535) // (
            257 if array.dtype == np.uint16 or array.max() > 255 else 1
        )
    array = array.astype(np.uint8)
    tile = PIL.Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array).convert("RGBA")
    if (zoom := side // 2 // max(tile.size)) > 1:
        return tile.resize((tile.width * zoom, tile.height * zoom), PIL.Image.Resampling.NEAREST)
    tile.thumbnail((side, side))
    return tile


def _waveform(samples: NDArray[Any]) -> PIL.Image.Image:
    """Draws the first few channels or clips one above another, scaled to the loudest sample."""
    channels = np.nan_to_num(samples.reshape(-1, samples.shape[-1])[:4].astype(np.float32))
    channels /= np.abs(channels).max() or 1
    starts = np.arange(THUMBNAIL_SIZE) * channels.shape[1] // THUMBNAIL_SIZE
    band_height = 56
    thumbnail = PIL.Image.new("RGB", (THUMBNAIL_SIZE, band_height * len(channels)), "#f3f4f6")
    draw = PIL.ImageDraw.Draw(thumbnail)
    for number, channel in enumerate(channels):
        # Each channel is centred in its own band, and a gap is left between the bands.
        levels = (number + 0.5 - 0.46 * channel) * band_height
        spans = zip(
            np.minimum.reduceat(levels, starts), np.maximum.reduceat(levels, starts), strict=True
        )
        for x, (top, bottom) in enumerate(spans):
            draw.line([(x, float(top)), (x, float(bottom))], "#1d4ed8")
    return thumbnail
