"""The crops of `stoker.Image`. Each chooses a box (left, top, width, height) for every image."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from stoker.columns import Ints
from stoker.errors import OptionError, check_count
from stoker.order.keys import Keys, mix, uniform
from stoker.transforms.plan import Floats


@dataclass(frozen=True)
class RandomCrop:
    """A crop with a random area, aspect ratio and position, for `Image` or `Video`.

    The defaults are those of torchvision's `RandomResizedCrop`, and are what `crop="random"` means.
    In a `Loader`, the crop depends only on the seed, the epoch and the sample's position.

    Args:
        area: The minimum and maximum fraction of the image's area.
        aspect: The minimum and maximum ratio of width to height. It is drawn on a log scale.
        attempts: The number of boxes to try. If none fits, the largest box within both ranges is
            taken, at a random position.

    Raises:
        OptionError: A range is not (min, max) above 0, `area` exceeds 1, or `attempts` is below 1.

    Example:
        >>> crop = stoker.RandomCrop(area=(0.25, 0.25), aspect=(4 / 3, 4 / 3))
        >>> stoker.open("photos").decode(image=stoker.Image(crop=crop))[0]["image"].shape
        (120, 160, 3)
    """

    area: tuple[float, float] = (0.08, 1.0)
    aspect: tuple[float, float] = (3 / 4, 4 / 3)
    attempts: int = 10

    def __post_init__(self) -> None:
        object.__setattr__(self, "area", _check_range("area", self.area, 1))
        object.__setattr__(self, "aspect", _check_range("aspect", self.aspect, 1e6))
        check_count("attempts", self.attempts)

    def boxes(self, sizes: Ints, keys: Keys) -> Floats:
        """Draws a box (left, top, width, height) of whole pixels for each (height, width)."""
        # Each image draws two numbers for the position, then an area and an aspect per attempt.
        draws = 2 * self.attempts + 2
        uniforms = uniform(mix(np.repeat(keys, draws), np.arange(len(keys) * draws) % draws))
        uniforms = uniforms.reshape(len(keys), draws)
        height, width = sizes[:, :1], sizes[:, 1:]
        (min_area, max_area), (min_aspect, max_aspect) = self.area, self.aspect
        area = (min_area + (max_area - min_area) * uniforms[:, 2::2]) * (width * height)
        aspect = min_aspect * (max_aspect / min_aspect) ** uniforms[:, 3::2]
        # The fallback is one more attempt, which always fits.
        fallback_aspect = np.clip(width / height, min_aspect, max_aspect)
        fallback_area = np.minimum(
            width * width / fallback_aspect, height * height * fallback_aspect
        )
        area = np.hstack([area, np.minimum(fallback_area, max_area * width * height)])
        aspect = np.hstack([aspect, fallback_aspect])
        widths = np.maximum(np.rint(np.sqrt(area * aspect)), 1)
        heights = np.maximum(np.rint(np.sqrt(area / aspect)), 1)
        first_fit = np.arange(len(keys)), ((widths <= width) & (heights <= height)).argmax(axis=1)
        extents = np.column_stack([widths[first_fit], heights[first_fit]])
        return np.hstack([np.floor(uniforms[:, :2] * (sizes[:, ::-1] - extents + 1)), extents])


@dataclass(frozen=True)
class FixedCrop:
    """A crop of exactly `size` at a random position, for `Image` or `Video`. It does not scale.

    This is torchvision's `RandomCrop` with `pad_if_needed=True`: an image that is smaller than the
    crop lies at a random position in it, and the rest is `fill`. The crop is taken after `resize`,
    or with `AspectSizes` after the image has been scaled to cover its size.

    Args:
        padding: The number of pixels of `fill` to add on every side before the crop. It must be
            less than the crop's height and width, so that every crop holds some of the image.

    Raises:
        OptionError: `padding` is not a whole number of at least 0.

    Example:
        >>> image = stoker.Image(resize=32, size=32, crop=stoker.FixedCrop(padding=4), flip=0.5)
        >>> stoker.open("photos").decode(image=image)[0]["image"].shape
        (32, 32, 3)
    """

    padding: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "padding", check_count("padding", self.padding, 0))

    def boxes(self, sizes: Ints, outputs: Ints, keys: Keys) -> Floats:
        """Draws boxes of the outputs' (height, width), which can reach outside the images."""
        spare = sizes + 2 * self.padding - outputs
        corners = _draw_offsets(np.abs(spare), keys) + np.minimum(spare, 0) - self.padding
        return _boxes(corners, outputs)


@dataclass(frozen=True)
class ScaleJitter:
    """Large-scale jitter, as in Simple Copy-Paste and ViTDet, for `Image` or `Video`.

    The image is scaled, without distortion, to fit in `size` times a random factor. Where it is
    then larger than `size`, it is cropped at a random position. Where it is smaller, it is padded
    with `fill` on the right and at the bottom, whether or not it is flipped.

    Args:
        scale: The minimum and maximum of the factor, which is drawn uniformly. `(1, 1)` gives the
            whole image in the top left corner, for evaluation.

    Raises:
        OptionError: `scale` is not (min, max), above 0 and at most 100.

    Example:
        >>> image = stoker.Image(size=256, crop=stoker.ScaleJitter((0.1, 2)), flip=0.5)
        >>> stoker.open("photos").decode(image=image)[0]["image"].shape
        (256, 256, 3)
    """

    scale: tuple[float, float] = (0.1, 2.0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", _check_range("scale", self.scale, 100))

    @property
    def random(self) -> bool:
        return self.scale[0] < self.scale[1] or self.scale[1] > 1

    def scaled(self, sizes: Ints, outputs: Ints, keys: Keys) -> Ints:
        """Draws the (height, width) to which each image is scaled before the crop."""
        low, high = self.scale
        return fitted(sizes, outputs * (low + (high - low) * uniform(keys, 2))[:, None])

    def boxes(self, sizes: Ints, outputs: Ints, keys: Keys) -> Floats:
        """Draws boxes of the outputs' (height, width) on the scaled images."""
        return _boxes(_draw_offsets(np.maximum(sizes - outputs, 0), keys), outputs)


def center_boxes(sizes: Ints, outputs: Ints) -> Floats:
    """Returns centred boxes of the outputs' size, or the largest of that shape in a small image."""
    scale = np.minimum((sizes / outputs).min(axis=1, keepdims=True), 1)
    extents = np.maximum(np.rint(scale * outputs), 1)
    return _boxes(np.rint((sizes - extents) / 2), extents)


def padded_center_boxes(sizes: Ints, outputs: Ints) -> Floats:
    """Returns centred boxes that reach outside a small image, rounded as in torchvision."""
    margins = (sizes - outputs) / 2
    return _boxes(np.where(margins < 0, np.ceil(margins), np.rint(margins)), outputs)


def fitted(sizes: Any, limits: Any) -> Ints:
    """Scales each (height, width) to the largest of its shape that fits in its limits."""
    scale = (limits / sizes).min(axis=1, keepdims=True)
    return np.maximum(np.rint(sizes * scale), 1).astype(np.int64)


def covering(sizes: Ints, outputs: Ints) -> Ints:
    """Scales each (height, width) to the smallest of its shape that covers its output."""
    return np.rint(sizes * (outputs / sizes).max(axis=1, keepdims=True)).astype(np.int64)


def _draw_offsets(largest: Ints, keys: Keys) -> Floats:
    """Draws a pair of whole numbers for each key, from 0 up to and including `largest`."""
    return np.floor(np.column_stack([uniform(keys, 0), uniform(keys, 1)]) * (largest + 1))


def _boxes(corners: Any, extents: Any) -> Floats:
    """Joins pairs of (top, left) and of (height, width) into boxes."""
    return np.hstack([corners[:, ::-1], extents[:, ::-1]])


def _check_range(option: str, pair: Any, maximum: float) -> tuple[float, float]:
    is_numeric = np.shape(pair) == (2,) and all(isinstance(value, Real) for value in pair)
    if not (is_numeric and 0 < pair[0] <= pair[1] <= maximum):
        raise OptionError(f"{option} is (min, max), above 0 and at most {maximum:g}, not {pair!r}.")
    return float(pair[0]), float(pair[1])
