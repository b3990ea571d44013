"""The operations that change the values of pixels, and leave them in their places."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from stoker.errors import OptionError, check_count
from stoker.transforms.augment.base import Operation
from stoker.transforms.augment.checks import Range, as_numbers, check_number, check_range

_MAX_FACTOR = 100
# The native blur reaches at most 96 pixels, which is three times this sigma.
_MAX_SIGMA, _MAX_KERNEL_SIZE = 32, 193
_MAX_FLOAT16 = 65504


@dataclass(frozen=True)
class ColorJitter(Operation):
    """Changes the brightness, contrast, saturation and hue, in a random order, as torchvision does.

    Each amount is drawn uniformly from a range (min, max). For the first three, it is a factor, and
    one number x means the range from 1 - x to 1 + x, but not below 0.

    Args:
        brightness: The factor of brightness. A factor of 0 gives black.
        contrast: The factor of contrast. A factor of 0 gives the picture's mean grey.
        saturation: The factor of saturation. A factor of 0 gives a grey picture.
        hue: The turn of the hue, from -0.5 to 0.5. One number x means the range from -x to x.
        p: The probability of applying the operation.

    Raises:
        OptionError: A number is out of range, or a range is not (min, max).

    Example:
        >>> stoker.augment.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8).saturation
        (0.8, 1.2)
    """

    brightness: Range = 0
    contrast: Range = 0
    saturation: Range = 0
    hue: Range = 0
    _: KW_ONLY
    p: float = 1.0

    def __post_init__(self) -> None:
        factors = {
            name: check_range(name, getattr(self, name), 0, _MAX_FACTOR, centre=1)
            for name in ("brightness", "contrast", "saturation")
        }
        self._set(**factors, hue=check_range("hue", self.hue, -0.5, 0.5, centre=0))

    def _numbers(self) -> Sequence[float]:
        return sum(map(as_numbers, (self.brightness, self.contrast, self.saturation, self.hue)), ())


@dataclass(frozen=True, kw_only=True)
class Grayscale(Operation):
    """Replaces each colour with its grey level, and keeps the number of channels.

    Args:
        p: The probability of applying the operation.

    Raises:
        OptionError: `p` is not from 0 to 1.

    Example:
        >>> image = stoker.Image(size=32, augment=[stoker.augment.Grayscale()])
        >>> red, green, blue = stoker.open("photos").decode(image=image)[0]["image"][0, 0]
        >>> bool(red == green == blue)
        True
    """

    p: float = 1.0

    def __post_init__(self) -> None:
        self._set()

    def _varies(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True)
class GaussianBlur(Operation):
    """Blurs with a Gaussian kernel and reflected edges, as torchvision does.

    Args:
        sigma: The standard deviation in pixels of the output, up to 32. It is one number, or a
            range (min, max) to draw from uniformly.
        kernel_size: The width of the kernel, an odd number from 3 to 193. By default, it reaches
            three times the drawn sigma on each side.
        p: The probability of applying the operation.

    Raises:
        OptionError: A number is out of range, or `kernel_size` is even.

    Example:
        >>> stoker.augment.GaussianBlur(sigma=(0.1, 2), p=0.5)
        GaussianBlur(sigma=(0.1, 2.0), kernel_size=None, p=0.5)
    """

    sigma: Range = (0.1, 2.0)
    kernel_size: int | None = None
    p: float = 1.0

    def __post_init__(self) -> None:
        size = None if self.kernel_size is None else check_count("kernel_size", self.kernel_size, 3)
        if size and (size % 2 == 0 or size > _MAX_KERNEL_SIZE):
            raise OptionError(f"kernel_size is an odd number up to {_MAX_KERNEL_SIZE}, not {size}.")
        self._set(sigma=check_range("sigma", self.sigma, 0, _MAX_SIGMA), kernel_size=size)

    def _varies(self) -> bool:
        return len(set(as_numbers(self.sigma))) > 1

    def _numbers(self) -> Sequence[float]:
        return *as_numbers(self.sigma), (self.kernel_size or 0) // 2


@dataclass(frozen=True)
class Solarize(Operation):
    """Inverts every level that is at or above a threshold.

    Args:
        threshold: A level from 0 to 256, whatever the output's dtype. 0 inverts the whole picture.
        p: The probability of applying the operation.

    Raises:
        OptionError: `threshold` is not a whole number from 0 to 256.

    Example:
        >>> image = stoker.Image(augment=[stoker.augment.Solarize(128)])
        >>> bool(stoker.open("photos").decode(image=image)[0]["image"].max() < 128)
        True
    """

    threshold: int = 128
    _: KW_ONLY
    p: float = 1.0

    def __post_init__(self) -> None:
        check_number("threshold", self.threshold, 0, 256)
        self._set(threshold=check_count("threshold", self.threshold, 0))

    def _varies(self) -> bool:
        return False

    def _numbers(self) -> Sequence[float]:
        return [self.threshold]


@dataclass(frozen=True, kw_only=True)
class Erase(Operation):
    """Replaces a random box with noise or a constant, as timm's `RandomErasing` does.

    Put it last in the list, where it acts on the normalised values. Ten boxes are tried, and the
    picture is left as it is if none fits.

    Args:
        area: The minimum and maximum fraction of the picture's area.
        aspect: The minimum and maximum ratio of width to height. It is drawn on a log scale.
        value: "noise" gives standard normal noise, or for uint8 output, noise with a mean of 128
            and a standard deviation of 64. One number, or three for red, green and blue, is
            written to the output as it is, so 0 is the mean colour if the output is normalised.
        p: The probability of applying the operation.

    Raises:
        OptionError: A number is out of range, or a range is not (min, max).

    Example:
        >>> image = stoker.Image(size=64, dtype="float32", augment=[stoker.augment.Erase(value=-1)])
        >>> float(stoker.open("photos").decode(image=image)[0]["image"].min())
        -1.0
    """

    area: Range = (0.02, 1 / 3)
    aspect: Range = (0.3, 1 / 0.3)
    value: Literal["noise"] | float | Sequence[float] = "noise"
    p: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.value, str) and self.value == "noise"):
            numbers = as_numbers(self.value)
            if len(numbers) not in (1, 3) or not all(abs(n) <= _MAX_FLOAT16 for n in numbers):
                raise OptionError(
                    f"value is 'noise', a number, or three for the channels, not {self.value!r}."
                )
            self._set(value=numbers if len(numbers) == 3 else numbers[0])
        self._set(
            area=check_range("area", self.area, 0, 1),
            aspect=check_range("aspect", self.aspect, 1e-6, 1e6),
        )

    def _numbers(self) -> Sequence[float]:
        return *as_numbers(self.area), *as_numbers(self.aspect), *(as_numbers(self.value) * 3)[:3]
