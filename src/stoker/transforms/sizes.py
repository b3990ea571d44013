"""Output sizes that depend on each image's own size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from stoker.columns import Ints
from stoker.errors import OptionError, check_count

_MAX_PIXELS = 1 << 32


@dataclass(frozen=True)
class AspectSizes:
    """Several output sizes, of which each image gets the one nearest to its own aspect ratio.

    This is the aspect-ratio bucketing of SDXL. The image is scaled, without distortion, to cover
    its size, and the centre is kept. `crop=stoker.FixedCrop()` keeps a random part instead, and
    `fit="pad"` the whole image. A `Loader` gives batches in which all images have the same size.

    Args:
        sizes: The sizes, as (height, width). No two may have the same aspect ratio.
        pixels: In place of `sizes`, the most pixels that a size may have. The sizes are then the
            largest square, and for each shorter edge the longest other edge, both ways round.
        multiple: With `pixels`, the number of which every edge is a multiple.
        max_aspect: With `pixels`, the largest ratio of the longer edge to the shorter.

    Attributes:
        choices: The sizes that were given or generated, from the tallest to the widest.

    Raises:
        OptionError: There is not exactly one of `sizes` and `pixels`, or they give no valid sizes.

    Example:
        >>> sizes = stoker.AspectSizes(pixels=256 * 256, multiple=64, max_aspect=2)
        >>> sizes.choices
        ((320, 192), (256, 256), (192, 320))
        >>> stoker.open("photos").decode(image=stoker.Image(size=sizes))[0]["image"].shape
        (192, 320, 3)
    """

    sizes: Sequence[Sequence[int]] | None = None
    _: KW_ONLY
    pixels: int | None = None
    multiple: int = 64
    max_aspect: float = 4.0

    def __post_init__(self) -> None:
        if (self.sizes is None) == (self.pixels is None):
            raise OptionError(
                "AspectSizes takes either a list of (height, width), or a number of pixels from "
                "which to make one, such as pixels=1024 * 1024."
            )
        if self.sizes is None:
            _check_budget("pixels", self.pixels, self.multiple)
            if not (isinstance(self.max_aspect, Real) and self.max_aspect >= 1):
                raise OptionError(f"max_aspect is a number of at least 1, not {self.max_aspect!r}.")
        elif (self.multiple, self.max_aspect) != (AspectSizes.multiple, AspectSizes.max_aspect):
            raise OptionError("multiple and max_aspect go with pixels, not with a list of sizes.")
        else:
            object.__setattr__(self, "sizes", _check_sizes(self.sizes))

    @cached_property
    def choices(self) -> tuple[tuple[int, int], ...]:
        sizes = {(height, width) for height, width in self.sizes or ()}
        if self.pixels:
            step = int(self.multiple)
            for short in range(step, math.isqrt(self.pixels) + 1, step):
                if (long := int(self.pixels) // short // step * step) <= short * self.max_aspect:
                    sizes |= {(short, long), (long, short)}
            sizes.add((short, short))
        return tuple(sorted(sizes, key=lambda size: size[1] / size[0]))

    def outputs(self, sizes: Ints) -> Ints:
        """Returns the choice for each (height, width). Ratios are compared on a log scale."""
        choices = np.array(self.choices)
        ratios = choices[:, 1] / choices[:, 0]
        # Unlike a logarithm, a square root is rounded in the same way on every machine.
        return choices[
            np.searchsorted(np.sqrt(ratios[:-1] * ratios[1:]), sizes[:, 1] / sizes[:, 0])
        ]


@dataclass(frozen=True)
class NativeSize:
    """Keeps each image near its own size, within a budget of pixels and in multiples of a patch.

    This is Qwen2-VL's `smart_resize`. Each edge is rounded to the nearest multiple. If that gives
    too many or too few pixels, the image is first scaled with its aspect ratio kept. A very thin
    image is shortened as far as the budget requires. Sizes differ, so a batch is a list; pass a
    `Budget` to the loader to limit its pixels.

    Args:
        max_pixels: The most pixels that an output may have.
        multiple: The number of which both edges are multiples, such as 28 for Qwen2-VL.
        min_pixels: An image with fewer pixels is enlarged.

    Raises:
        OptionError: `max_pixels` is less than one patch, or less than `min_pixels`.

    Example:
        >>> image = stoker.Image(size=stoker.NativeSize(max_pixels=64 * 28 * 28, multiple=28))
        >>> stoker.open("photos").decode(image=image)[0]["image"].shape
        (168, 252, 3)
    """

    max_pixels: int
    multiple: int
    min_pixels: int = 0

    def __post_init__(self) -> None:
        _check_budget("max_pixels", self.max_pixels, self.multiple)
        if check_count("min_pixels", self.min_pixels, 0) > self.max_pixels:
            raise OptionError(
                f"min_pixels, {self.min_pixels:,}, must be at most max_pixels, {self.max_pixels:,}."
            )

    def outputs(self, sizes: Ints) -> Ints:
        """Returns the output size for each (height, width)."""
        step, pixels = self.multiple, sizes.prod(axis=1, keepdims=True, dtype=float)
        most_patches = self.max_pixels // step**2
        patches = np.rint(sizes / step)
        too_small = patches.prod(axis=1, keepdims=True) * step**2 < self.min_pixels
        enlarged = np.ceil(sizes * np.sqrt(self.min_pixels / pixels) / step)
        patches = np.maximum(np.where(too_small, enlarged, patches), 1)
        reduced = np.floor(sizes / np.sqrt(pixels / self.max_pixels) / step).clip(1, most_patches)
        too_large = patches.prod(axis=1, keepdims=True) > most_patches
        return np.where(too_large, reduced, patches).astype(np.int64) * step


def check_size(size: Any) -> tuple[int, int]:
    """Returns one number or a pair as (height, width)."""
    pair = tuple(size) if np.ndim(size) else (size, size)
    if len(pair) != 2:
        raise OptionError(f"size is a number or (height, width), not {size!r}.")
    return check_count("size", pair[0]), check_count("size", pair[1])


def _check_sizes(sizes: Any) -> tuple[tuple[int, int], ...]:
    if not (np.iterable(sizes) and (pairs := list(sizes)) and all(map(np.ndim, pairs))):
        raise OptionError(
            f"sizes is a list of (height, width), not {sizes!r}. To generate one, pass pixels=."
        )
    by_ratio: dict[Fraction, tuple[int, int]] = {}
    for size in map(check_size, pairs):
        if (other := by_ratio.setdefault(Fraction(*size), size)) != size:
            raise OptionError(f"The sizes {other} and {size} have the same aspect ratio. Keep one.")
    return tuple(by_ratio.values())


def _check_budget(option: str, pixels: Any, multiple: Any) -> None:
    patch = check_count("multiple", multiple) ** 2
    if not patch <= check_count(option, pixels) <= _MAX_PIXELS:
        raise OptionError(
            f"{option} is a height times a width, from {patch:,} (one patch of {multiple} x "
            f"{multiple}) to 2**32, not {pixels:,}."
        )
