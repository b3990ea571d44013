"""Turns each value of a row into a thumbnail, a waveform or a line of text."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
from numpy.typing import NDArray

from stoker.columns import is_tensor
from stoker.features.audio import Audio
from stoker.features.base import Feature
from stoker.features.follow import Mask
from stoker.features.image import Image
from stoker.features.image.views import ViewLists
from stoker.features.labels import ClassLabel
from stoker.preview import overlays
from stoker.preview.overlays import find_feature

THUMBNAIL_SIZE = 256
_MAX_FRAMES = 9
_MAX_VIEWS, _VIEW_GAP = 16, 4
_MAX_CHARACTERS = 400


@dataclass(frozen=True)
class Cell:
    """One field of a sample, ready to be drawn."""

    name: str
    text: str
    thumbnail: PIL.Image.Image | None = None
    size: tuple[int, int] | None = None  # The (width, height) of a thumbnail's single picture.


@dataclass(frozen=True)
class Sample:
    """One row: the file and record that it came from, and its cells or its decoding error."""

    record: str
    cells: list[Cell] = field(default_factory=list)
    error: str | None = None


def cells_of(row: Mapping[str, Any], features: Mapping[str, Feature]) -> list[Cell]:
    cells = (cell for name, value in row.items() for cell in _cells(name, value, features[name]))
    found = list(overlays.find(row, features))
    return [_annotated(cell, found) for cell in cells]


def _annotated(cell: Cell, found: list[overlays.Annotation]) -> Cell:
    """Draws, on a picture's thumbnail, the annotations that follow it."""
    # With `return_crop`, the picture is the entry "image" of its field.
    own = [item for item in found if cell.name in (item.picture, f"{item.picture}.image")]
    if not (own and cell.thumbnail and cell.size):
        return cell
    return replace(cell, thumbnail=overlays.draw(cell.thumbnail, cell.size, own))


def _cells(name: str, value: Any, feature: Feature, audio: Audio | None = None) -> Iterator[Cell]:
    audio = audio or (None if feature.kind == "pixels" else find_feature(feature, Audio))
    value = _to_numpy(value)
    if isinstance(feature, ViewLists) and (views := _view_tiles(value, feature)):
        yield Cell(name, _views_summary(value), _in_rows(views))
    elif isinstance(value, dict) and feature.kind != "objects":
        for key, item in value.items():
            inner = {"values": audio, "audio": audio or Audio()}.get(key)
            yield from _cells(f"{name}.{key}", item, feature.child(key), inner)
    elif (
        isinstance(value, list)
        and value
        and isinstance(value[0], dict)
        and feature.kind != "objects"
    ):
        yield from _cells(
            name, {key: [item and item.get(key) for item in value] for key in value[0]}, feature
        )
    elif (mask := overlays.follower_of(feature)) and isinstance(mask, Mask):
        colours = overlays.mask_colours(value, mask)
        thumbnail = None if colours is None else _mask_thumbnail(colours)
        yield Cell(name, summary(value) + overlays.list_ids(value, mask), thumbnail)
    elif frames := _frames(value, feature):
        image, side = find_feature(feature, Image), _tile_side(len(frames))
        size = (frames[0].shape[1], frames[0].shape[0]) if len(frames) == 1 else None
        tiles = [_to_tile(frame, image, side) for frame in frames]
        yield Cell(name, summary(value), _montage(tiles), size)
    elif audio and isinstance(value, np.ndarray) and value.ndim and value.size:
        is_spectrogram = audio.spectrogram and value.ndim > 1
        yield Cell(name, summary(value), (_spectrogram if is_spectrogram else _waveform)(value))
    else:
        yield Cell(name, _text(value, find_feature(feature, ClassLabel)))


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


def _view_tiles(views: Any, feature: ViewLists) -> list[PIL.Image.Image]:
    """Returns a tile for each view, all at one scale and each with its own normalisation undone."""
    views = views[:_MAX_VIEWS] if isinstance(views, list) else []
    pictures = (view.get("image") if isinstance(view, dict) else view for view in views)
    frames = [frame for view in pictures for frame in _frames(_to_numpy(view), feature)[:1]]
    images = getattr(feature, "images", None) or [find_feature(feature, Image)] * len(frames)
    sides = [max(frame.shape[:2]) for frame in frames]
    scale = (THUMBNAIL_SIZE - _VIEW_GAP) // 2 / max(sides, default=1)
    return [
        _scaled(_to_pillow(frame, image), scale)
        for frame, image in zip(frames, images, strict=False)
    ]


def _views_summary(views: list[Any]) -> str:
    return ", ".join(f"{len(list(run))} of {text}" for text, run in groupby(views, summary))


def _in_rows(tiles: list[PIL.Image.Image]) -> PIL.Image.Image:
    """Sets tiles of any size from left to right, in as many rows as they need."""
    places, left, top, bottom = [], 0, 0, 0
    for tile in tiles:
        if left + tile.width > THUMBNAIL_SIZE:
            left, top = 0, bottom + _VIEW_GAP
        places.append((left, top))
        left, bottom = left + tile.width + _VIEW_GAP, max(bottom, top + tile.height)
    sheet = PIL.Image.new("RGB", (THUMBNAIL_SIZE, bottom), "white")
    for tile, place in zip(tiles, places, strict=True):
        sheet.paste(tile, place, tile)
    return sheet


def _mask_thumbnail(colours: NDArray[np.uint8]) -> PIL.Image.Image:
    tile = PIL.Image.fromarray(colours[:, :, :3])
    side = min(max(*tile.size, THUMBNAIL_SIZE // 2), THUMBNAIL_SIZE)
    return _scaled(tile, side / max(tile.size), PIL.Image.Resampling.NEAREST)


def _scaled(tile: PIL.Image.Image, scale: float, method: int | None = None) -> PIL.Image.Image:
    return tile.resize(
        (max(round(tile.width * scale), 1), max(round(tile.height * scale), 1)), method
    )


def _to_numpy(value: Any) -> Any:
    return value.cpu().numpy() if is_tensor(value) and not value.is_sparse else value


def _tile_side(count: int) -> int:
    return THUMBNAIL_SIZE // math.ceil(math.sqrt(count))


def _montage(tiles: list[PIL.Image.Image]) -> PIL.Image.Image:
    columns = math.ceil(math.sqrt(len(tiles)))
    width, height = (max(tile.size[axis] for tile in tiles) for axis in (0, 1))
    sheet = PIL.Image.new("RGB", (columns * width, -(-len(tiles) // columns) * height), "white")
    for number, tile in enumerate(tiles):
        sheet.paste(tile, (number % columns * width, number // columns * height), tile)
    return sheet


def _to_tile(array: NDArray[Any], feature: Image | None, side: int) -> PIL.Image.Image:
    """Scales the pixels to fit a square of `side`."""
    tile = _to_pillow(array, feature)
    if (zoom := side // 2 // max(tile.size)) > 1:
        return tile.resize((tile.width * zoom, tile.height * zoom), PIL.Image.Resampling.NEAREST)
    tile.thumbnail((side, side))
    return tile


def _to_pillow(array: NDArray[Any], feature: Image | None) -> PIL.Image.Image:
    """Undoes the feature's normalization."""
    if array.dtype.kind == "f":
        array = array.astype(np.float32)
        if feature is not None:
            array = array * (feature.std or 1) + (feature.mean or 0)
        low, high = np.nanmin(array), np.nanmax(array)
        # A `map` function may have rescaled the values. `Erase` may also write any value.
        if (low < -0.05 or high > 1.05) and not (feature and feature.policy.has_erase):
            array = (array - low) / (high - low or 1)
        array = np.nan_to_num(array).clip(0, 1) * 255 + 0.5
    elif array.dtype != np.uint8:
        # Dividing by 257 maps the 16-bit range onto 8 bits.
        array = array.clip(0, 65535) // (
            257 if array.dtype == np.uint16 or array.max() > 255 else 1
        )
    array = array.astype(np.uint8)
    return PIL.Image.fromarray(array[:, :, 0] if array.shape[2] == 1 else array).convert("RGBA")


def _spectrogram(values: NDArray[Any]) -> PIL.Image.Image:
    """Draws the first channel or clip in grey, with its lowest band at the bottom."""
    levels = np.nan_to_num(values.reshape(-1, *values.shape[-2:])[0, ::-1].astype(np.float32))
    levels = (levels - levels.min()) * 255 / (np.ptp(levels) or 1)
    tile = PIL.Image.fromarray(levels.astype(np.uint8))
    return tile.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE // 2)).convert("RGB")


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
