"""Finds the masks, boxes and keypoints of a row, and draws them on their picture."""

from __future__ import annotations

import colorsys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
from numpy.typing import NDArray

from stoker.features.base import Feature
from stoker.features.follow import Boxes, Keypoints, Mask
from stoker.features.follow.base import Follower, has_followers
from stoker.features.follow.boxes import to_corners
from stoker.features.labels import ClassLabel
from stoker.features.nested import Struct

_MASK_OPACITY = 110
_IGNORED_COLOUR = (160, 160, 160, 0)
_MAX_LISTED_IDS = 12
# The colours of keypoints that have no partner, come first in a pair, and come second.
_POINT_COLOURS = ("#ffffff", "#22d3ee", "#fb923c")


class Annotation(NamedTuple):
    follower: Follower
    value: Any
    labels: list[str]  # For boxes, the text of each one's first label, if there is any.

    @property
    def picture(self) -> str:
        return self.follower.follow


def find_feature(feature: Any, kind: type[Any]) -> Any:
    """Returns the first instance of `kind` among the feature and those it wraps, or None."""
    while feature is not None and not isinstance(feature, kind):
        inner = (part for part in vars(feature).values() if isinstance(part, Feature))
        feature = next(inner, None)
    return feature


def follower_of(feature: Feature) -> Follower | None:
    """Returns a field's follower, even after `map`."""
    return find_feature(feature, Follower)


def find(row: Mapping[str, Any], features: Mapping[str, Feature]) -> Iterator[Annotation]:
    """Yields the annotations of a row, at any depth."""
    return _find(row, Struct(features))


def _find(value: Any, feature: Feature) -> Iterator[Annotation]:
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = {name: [item.get(name) for item in value] for name in value[0]}
    for name, entry in value.items() if isinstance(value, dict) else ():
        if (follower := follower_of(child := feature.child(name))) is not None:
            yield Annotation(follower, entry, _labels(follower, value, feature))
        elif has_followers(child):
            yield from _find(entry, child)


def _labels(follower: Follower, parent: dict[str, Any], feature: Feature) -> list[str]:
    """Returns the first of the named labels, or else a list of classes beside the boxes."""
    if not isinstance(follower, Boxes):
        return []
    named = [name if name in parent else name.rpartition(".")[2] for name in follower.labels]
    classes = [name for name in parent if find_feature(feature.child(name), ClassLabel)]
    for name in [*named, *classes]:
        labels = parent.get(name)
        if isinstance(labels, list | np.ndarray) and not any(map(np.ndim, labels)):
            names = dict(
                enumerate(getattr(find_feature(feature.child(name), ClassLabel), "names", ()))
            )
            return [str(names.get(label, label) if names else label) for label in labels]
    return []


def _colour(label: int | str) -> tuple[int, ...]:
    """Returns a bright colour. Steps of the golden ratio keep near numbers far apart in hue."""
    number = label if isinstance(label, int) else zlib.crc32(label.encode(errors="replace"))
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.65, 1))


def _numbers(value: Any) -> NDArray[Any] | None:
    """Returns a value as an array, or None if a `map` function has made it something else."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def mask_colours(value: Any, mask: Mask) -> NDArray[np.uint8] | None:
    """Returns a mask as RGBA. The id 0 is black, ignored pixels are grey, and both are clear."""
    if (array := _numbers(value)) is None or array.ndim != (3 if mask.instances else 2):
        return None
    if mask.instances:
        present = (array != 0) & (array != mask.padding)
        array = (
            np.where(present.any(axis=0), present.argmax(axis=0) + 1, 0)
            if len(array)
            else array.sum(0)
        )
    if not array.size:
        return None
    if array.dtype.kind == "f":  # Depths, for example, are shown in grey.
        levels = np.nan_to_num(array, posinf=0, neginf=0)
        levels = (levels - levels.min()) * 255 / (np.ptp(levels) or 1)
        return np.dstack([levels] * 3 + [np.zeros_like(levels)]).astype(np.uint8)
    ids, places = np.unique(array, return_inverse=True)
    palette = np.array([(*_colour(int(number)), _MASK_OPACITY) for number in ids], np.uint8)
    palette[ids == 0] = 0
    if not mask.instances and mask.padding:
        palette[ids == mask.padding] = _IGNORED_COLOUR
    return palette[places.reshape(array.shape)]


def list_ids(value: Any, mask: Mask) -> str:
    """Returns the ids in a mask, as the end of its caption."""
    if mask.instances or (array := _numbers(value)) is None or array.dtype.kind == "f":
        return ""
    ids = np.unique(array).tolist()
    more = ", ..." * (len(ids) > _MAX_LISTED_IDS)
    return f" ids {', '.join(map(str, ids[:_MAX_LISTED_IDS]))}{more}"


def draw(
    thumbnail: PIL.Image.Image, size: tuple[int, int], annotations: list[Annotation]
) -> PIL.Image.Image:
    """Returns the thumbnail of a picture of this (width, height), with annotations drawn on it."""
    canvas = thumbnail.convert("RGBA")
    for follower, value, _ in annotations:
        colours = mask_colours(value, follower) if isinstance(follower, Mask) else None
        if colours is not None and colours.shape[1::-1] == size:
            layer = PIL.Image.fromarray(colours).resize(canvas.size, PIL.Image.Resampling.NEAREST)
            canvas.alpha_composite(layer)
    canvas = canvas.convert("RGB")
    pen, zoom = PIL.ImageDraw.Draw(canvas), np.divide(canvas.size, size)
    for follower, value, labels in annotations:
        if (array := _numbers(value)) is None or not np.isfinite(array).all():
            continue
        if isinstance(follower, Boxes) and array.shape[1:] == (4,):
            format, normalized = follower.output
            low, high = to_corners(array.astype(float), format)
            scale = canvas.size if normalized else zoom
            _draw_boxes(pen, np.hstack([low * scale, high * scale]).tolist(), labels)
        elif isinstance(follower, Keypoints) and array.ndim > 1 and array.shape[-1] == 3:
            scale = canvas.size if follower.gives_fractions else zoom
            _draw_points(pen, array, scale, follower)
    return canvas


def _draw_boxes(pen: PIL.ImageDraw.ImageDraw, boxes: list[Any], labels: list[str]) -> None:
    font = PIL.ImageFont.load_default(10)
    labels = labels if len(labels) == len(boxes) else [""] * len(boxes)
    for (left, top, right, bottom), label in zip(boxes, labels, strict=True):
        if right <= left or bottom <= top:
            continue
        colour = _colour(int(label) if label.isdecimal() else label)
        left, top = round(left), round(top)
        corner = max(round(right) - 1, left), max(round(bottom) - 1, top)
        pen.rectangle([(left, top), corner], outline=colour, width=2)
        if text := " ".join(label.encode(errors="replace").decode().split())[:20]:
            top = top - 11 if top >= 11 else top
            pen.rectangle([left, top, left + pen.textlength(text, font) + 3, top + 11], colour)
            pen.text((left + 2, top - 1), text, "black", font)


def _draw_points(
    pen: PIL.ImageDraw.ImageDraw, points: NDArray[Any], scale: Any, keypoints: Keypoints
) -> None:
    sides = {index: side for pair in keypoints.flip_pairs for side, index in enumerate(pair, 1)}
    for place in np.argwhere(points[..., 2] > 0).tolist():
        x, y = ((points[tuple(place)][:2] + 0.5 * keypoints.pixel_indices) * scale).tolist()
        colour = _POINT_COLOURS[sides.get(place[-1], 0)]
        pen.ellipse([x - 3, y - 3, x + 3, y + 3], colour, "black")
