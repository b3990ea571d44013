"""The operations that can move pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self, TypeAlias

from stoker.errors import OptionError, check_choice, check_count
from stoker.transforms.augment.base import Defaults, Operation
from stoker.transforms.augment.checks import Range, as_numbers, check_number, check_range
from stoker.transforms.plan import FILTERS

Interpolation: TypeAlias = Literal["nearest", "bilinear", "bicubic"] | None
Fill: TypeAlias = int | Sequence[int] | None

# In the order of `Named::ALL` in the native code.
_NAMES = (
    *("auto_contrast", "equalize", "posterize", "solarize"),
    *("saturation", "contrast", "brightness", "sharpness"),
    *("rotate", "shear_x", "shear_y", "translate_x", "translate_y"),
    *("invert", "solarize_add"),
)
_MAX_COUNT = 100
_MAX_SHEAR = 89


class Warping(Operation):
    """An operation that reads between pixels, and fills what comes from outside the picture."""

    interpolation: Interpolation
    fill: Fill

    def _set(self, **validated: Any) -> None:
        check_choice("interpolation", self.interpolation, [None, "nearest", "bilinear", "bicubic"])
        if self.fill is not None:
            levels = as_numbers(self.fill)
            if len(levels) not in (1, 3, 4) or not all(level in range(256) for level in levels):
                raise OptionError(
                    f"fill is a level from 0 to 255, or one for each channel, not {self.fill!r}."
                )
            validated["fill"] = tuple(map(int, levels)) if len(levels) > 1 else int(levels[0])
        super()._set(**validated)

    def _default_fill(self, defaults: Defaults) -> tuple[int, ...]:
        return defaults.fill

    def _with_defaults(self, defaults: Defaults) -> Self:
        return replace(  # type: ignore[type-var]
            self,
            interpolation=self.interpolation or defaults.interpolation,
            fill=self._default_fill(defaults) if self.fill is None else self.fill,
        )

    def _numbers(self) -> Sequence[float]:
        levels = as_numbers(self.fill)
        # A colour without an alpha value is opaque.
        fill = levels * 4 if len(levels) == 1 else (*levels, 255)[:4]
        return FILTERS.index(self.interpolation or "bilinear"), *fill


@dataclass(frozen=True)
class RandAugment(Warping):
    """Applies a few operations that are chosen at random, as timm's RandAugment does.

    The defaults are timm's "rand-m9-mstd0.5-inc1". The operations are chosen with replacement, and
    all get stronger as the magnitude increases.

    Args:
        count: The number of operations to choose.
        magnitude: Their strength, from 0 to 10.
        std: Each operation's magnitude gets normal noise of this standard deviation, and is then
            clipped to the range from 0 to 10. With `math.inf`, it is uniform from 0 to `magnitude`.
        p: The probability of applying each of the chosen operations.
        operations: The names to choose from. The default is all 15: "auto_contrast", "equalize",
            "invert", "posterize", "solarize", "solarize_add", "saturation", "contrast",
            "brightness", "sharpness", "rotate", "shear_x", "shear_y", "translate_x" and
            "translate_y". A name that is repeated is chosen more often.
        interpolation: "nearest", "bilinear" or "bicubic". The default is the feature's.
        fill: The level, or one for each channel, of what comes from outside the picture. The
            default is the colour of the feature's `mean`, or 128 without one.

    Raises:
        OptionError: A number is out of range, or a name is unknown.

    Example:
        >>> image = stoker.Image(size=64, augment=[stoker.augment.RandAugment(2, 9)])
        >>> stoker.open("photos").decode(image=image)[:4]["image"].shape
        (4, 64, 64, 3)
    """

    count: int = 2
    magnitude: float = 9
    std: float = 0.5
    _: KW_ONLY
    p: float = 0.5
    operations: Sequence[str] | None = None
    interpolation: Interpolation = None
    fill: Fill = None

    def __post_init__(self) -> None:
        check_number("count", self.count, 0, _MAX_COUNT)
        if (names := self.operations) is not None:
            if not isinstance(names, list | tuple) or not names:
                raise OptionError(f"operations is a list such as ['rotate'], not {names!r}.")
            for name in names:
                check_choice("operation", name, _NAMES)
        self._set(
            count=check_count("count", self.count, 0),
            magnitude=check_number("magnitude", self.magnitude, 0, 10),
            std=check_number("std", self.std, 0, math.inf),
            operations=names and tuple(names),
        )

    def _default_fill(self, defaults: Defaults) -> tuple[int, ...]:
        return defaults.mean_colour

    def _numbers(self) -> Sequence[float]:
        codes = map(_NAMES.index, self.operations or _NAMES)
        return *super()._numbers(), self.count, self.magnitude, self.std, self.p, *codes


@dataclass(frozen=True, kw_only=True)
class TrivialAugment(Warping):
    """Applies one of 14 operations at a random strength, as torchvision's `TrivialAugmentWide`.

    Args:
        p: The probability of applying the operation.
        interpolation: "nearest", "bilinear" or "bicubic". The default is the feature's.
        fill: The level, or one for each channel, of what comes from outside the picture. The
            default is the feature's `fill`.

    Raises:
        OptionError: An option is invalid.

    Example:
        >>> image = stoker.Image(size=64, augment=[stoker.augment.TrivialAugment()])
        >>> stoker.open("photos").decode(image=image)[:4]["image"].shape
        (4, 64, 64, 3)
    """

    p: float = 1.0
    interpolation: Interpolation = None
    fill: Fill = None

    def __post_init__(self) -> None:
        self._set()


@dataclass(frozen=True)
class Affine(Warping):
    """Shears, scales and turns a picture about its centre, and moves it, keeping its size.

    The draws are those of torchvision's `RandomAffine`. Each is uniform in a range (min, max).

    Args:
        degrees: The range of the clockwise turn. One number x means the range from -x to x.
        translate: The largest move, as a fraction of the width and of the height, or one for both.
            The move is rounded to whole pixels.
        scale: The range of the factor by which the picture is enlarged, or one fixed factor.
        shear: The range of the shear along x, in degrees, or one number x for the range from -x to
            x. Four numbers are the range along x and the range along y.
        p: The probability of applying the operation.
        interpolation: "nearest", "bilinear" or "bicubic". The default is the feature's.
        fill: The level, or one for each channel, of what comes from outside the picture. The
            default is the feature's `fill`.

    Raises:
        OptionError: A number is out of range, or a range is not (min, max).

    Example:
        >>> affine = stoker.augment.Affine(15, translate=0.1, scale=(0.9, 1.1), p=0.5)
        >>> affine.degrees
        (-15.0, 15.0)
    """

    degrees: Range = 0
    translate: Range = 0
    scale: Range = 1
    shear: Range = 0
    _: KW_ONLY
    p: float = 1.0
    interpolation: Interpolation = None
    fill: Fill = None

    def __post_init__(self) -> None:
        moves = as_numbers(self.translate)
        if len(moves) not in (1, 2) or not all(0 <= move <= 1 for move in moves):
            raise OptionError(
                "translate is a fraction from 0 to 1, or one of the width and one of the height, "
                f"not {self.translate!r}."
            )
        shears = as_numbers(self.shear)
        x, y = (
            check_range("shear", shear, -_MAX_SHEAR, _MAX_SHEAR, centre=0)
            for shear in ((shears[:2], shears[2:]) if len(shears) == 4 else (self.shear, 0))
        )
        self._set(
            degrees=check_range("degrees", self.degrees, -360, 360, centre=0),
            translate=(moves[0], moves[-1]),
            scale=check_range("scale", self.scale, 0.01, 100),
            shear=x + y,
        )

    def _numbers(self) -> Sequence[float]:
        ranges = map(as_numbers, (self.degrees, self.translate, self.scale, self.shear))
        return sum(ranges, tuple(super()._numbers()))
