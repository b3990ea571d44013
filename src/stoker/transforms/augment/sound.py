"""The operations of `stoker.augment` that change audio and its spectrograms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.errors import OptionError, check_count
from stoker.order.keys import key_of, mix, uniform
from stoker.transforms.augment.base import Operation
from stoker.transforms.augment.checks import Range, as_numbers, check_number, check_range

_MAX_MASKS = 1000


class SoundOperation(Operation):
    """An operation for `stoker.Audio`."""

    @property
    def _draw_count(self) -> int:
        """The number of uniform draws that the operation needs for one row."""
        return 1


@dataclass(frozen=True)
class Speed(SoundOperation):
    """Plays audio faster or slower, which also changes its pitch, as `sox speed` does.

    The change is part of resampling, so it adds no second pass. It is left out for a row that it
    would make too long for `pad_to`, or too short for a frame of the spectrogram.

    Args:
        factors: The speeds, from 0.25 to 4. Each row gets one of them, and all are equally likely.
            A factor of 1.1 makes audio 1.1 times as fast, and so shorter.
        p: The probability that a row gets the operation.

    Raises:
        OptionError: An option is out of range.

    Example:
        >>> import soundfile
        >>> soundfile.write("second.wav", np.zeros(16000), 16000)
        >>> audio = stoker.Audio(augment=[stoker.augment.Speed(2)])
        >>> stoker.open("second.wav").decode(audio=audio)[0]["audio"].shape
        (1, 8000)
    """

    factors: float | Sequence[float] = (0.9, 1.0, 1.1)
    _: KW_ONLY
    p: float = 1.0

    def __post_init__(self) -> None:
        factors = as_numbers(self.factors)
        if not (factors and all(0.25 <= factor <= 4 for factor in factors)):
            raise OptionError(
                f"factors are one or more speeds from 0.25 to 4, not {self.factors!r}."
            )
        self._set(factors=factors)

    def _varies(self) -> bool:
        return len(set(as_numbers(self.factors))) > 1


@dataclass(frozen=True)
class Gain(SoundOperation):
    """Makes audio louder or quieter. Samples are not clipped, so they may leave the range -1 to 1.

    Args:
        decibels: The most by which the level changes in either direction, or the (min, max) of the
            change. It is drawn uniformly for each row.
        p: The probability that a row gets the operation.

    Raises:
        OptionError: An option is out of range.

    Example:
        >>> import soundfile
        >>> soundfile.write("half.wav", np.full(100, 0.5), 16000)
        >>> audio = stoker.Audio(augment=[stoker.augment.Gain((-20, -20))])
        >>> stoker.open("half.wav").decode(audio=audio)[0]["audio"][0, :2]
        array([0.05, 0.05], dtype=float32)
    """

    decibels: Range = 6.0
    _: KW_ONLY
    p: float = 1.0

    def __post_init__(self) -> None:
        self._set(decibels=check_range("decibels", self.decibels, -100, 100, centre=0))

    def _varies(self) -> bool:
        return len(set(as_numbers(self.decibels))) > 1


@dataclass(frozen=True, kw_only=True)
class SpecAugment(SoundOperation):
    """Hides random bands and frames of a spectrogram, after warping its time axis if asked to.

    Each mask has a uniform width from 0 to its limit, and lies at a uniform place. Padding is never
    changed. All clips and channels of a row get the same masks.

    Args:
        frequency_masks: The number of masks across bands.
        frequency_width: The most bands that one mask hides.
        time_masks: The number of masks across frames.
        time_width: The most frames that one mask hides. None leaves only `time_share`.
        time_share: The largest share of a row's frames that one mask hides.
        time_warp: The most frames by which a random point in time is moved, stretching one side and
            squeezing the other. Rows of at most twice as many frames, plus two, are not warped.
        fill: The value of hidden cells. None takes the mean of the row's spectrogram.
        p: The probability that a row gets the operation.

    Raises:
        OptionError: An option is out of range.

    Example:
        >>> import soundfile
        >>> soundfile.write("tone.wav", np.sin(np.arange(16000)), 16000)
        >>> masks = stoker.augment.SpecAugment(time_masks=10, time_share=0.05, fill=0)
        >>> audio = stoker.Audio(16000, mono=True, spectrogram=stoker.LogMel(), augment=[masks])
        >>> levels = stoker.open("tone.wav").decode(audio=audio)[0]["audio"]
        >>> bool((levels == 0).all(axis=0).any())
        True
    """

    frequency_masks: int = 2
    frequency_width: int = 27
    time_masks: int = 2
    time_width: int | None = 100
    time_share: float = 0.2
    time_warp: int = 0
    fill: float | None = None
    p: float = 1.0

    def __post_init__(self) -> None:
        for option in ("frequency_masks", "time_masks"):
            if check_count(option, getattr(self, option), 0) > _MAX_MASKS:
                raise OptionError(f"{option} is at most {_MAX_MASKS:,}.")
        check_count("frequency_width", self.frequency_width, 0)
        check_count("time_warp", self.time_warp, 0)
        if self.time_width is not None:
            check_count("time_width", self.time_width, 0)
        if self.fill is not None:
            check_number("fill", self.fill, -1e9, 1e9)
        self._set(time_share=check_number("time_share", self.time_share, 0, 1))

    @property
    def _draw_count(self) -> int:
        return 2 * (1 + self.frequency_masks + self.time_masks)

    def _apply(self, levels: NDArray[np.float32], draws: list[float]) -> None:
        """Changes `levels`, whose last axes are the bands and the frames without padding."""
        bands, frames = levels.shape[-2:]
        pairs = zip(draws[::2], draws[1::2], strict=True)
        _warp(levels, self.time_warp, *next(pairs))
        fill = levels.mean(dtype=np.float64) if self.fill is None else self.fill
        for _ in range(self.frequency_masks):
            levels[..., _mask(bands, self.frequency_width, *next(pairs)), :] = fill
        widest = int(self.time_share * frames)
        widest = widest if self.time_width is None else min(widest, self.time_width)
        for _ in range(self.time_masks):
            levels[..., _mask(frames, widest, *next(pairs))] = fill


def _mask(length: int, widest: int, width_draw: float, place_draw: float) -> slice:
    width = int(width_draw * (min(widest, length) + 1))
    start = int(place_draw * (length - width + 1))
    return slice(start, start + width)


def _warp(levels: NDArray[np.float32], reach: int, place_draw: float, shift_draw: float) -> None:
    """Moves one frame by up to `reach`, and interpolates the frames on each side linearly."""
    last = levels.shape[-1] - 1
    if not reach or last < 2 * reach + 2:
        return
    source = reach + 1 + int(place_draw * (last - 2 * reach - 1))
    target = source - reach + int(shift_draw * (2 * reach + 1))
    before = np.arange(target) * source / target
    after = source + np.arange(last - target) * (last - source) / (last - target)
    shares, earlier = np.modf(np.concatenate([before, after]))
    low, high = (levels.take(earlier.astype(np.intp) + step, axis=-1) for step in (0, 1))
    levels[..., :last] = low + (high - low) * shares.astype(np.float32)


T = TypeVar("T", bound=SoundOperation)


@dataclass(frozen=True)
class SoundPolicy:
    """The validated `augment` option of `stoker.Audio`. Its methods take the key of one row."""

    operations: tuple[SoundOperation, ...] = ()

    @classmethod
    def of(cls, operations: Any) -> SoundPolicy:
        """Validates a list, one operation or None."""
        if not isinstance(operations, list | tuple):
            operations = [] if operations is None else [operations]
        for item in operations:
            if not isinstance(item, SoundOperation):
                found = f"{item._name} is for pictures" if isinstance(item, Operation) else ""
                raise OptionError(
                    "The augment option of Audio takes Speed(), Gain() and SpecAugment(), but "
                    f"{found or f'got {item!r}'}. For your own code, use map(random=True)."
                )
        policy = cls(tuple(operations))
        if policy.count(Speed) > 1:
            raise OptionError("augment takes one Speed. List all the speeds in its factors.")
        return policy

    @property
    def is_random(self) -> bool:
        return any(item.p and (item.p < 1 or item._varies()) for item in self.operations)

    def count(self, kind: type[SoundOperation]) -> int:
        return sum(isinstance(item, kind) for item in self.operations)

    @property
    def slowest_speed(self) -> float:
        """The speed that makes rows longest, or 1 if none is slower."""
        speeds = (
            as_numbers(op.factors) for op in self.operations if isinstance(op, Speed) and op.p
        )
        return min([1.0, *next(speeds, ())])

    def speed(self, key: int) -> float:
        for operation, (draw,) in self._chosen(Speed, key):
            factors = as_numbers(operation.factors)
            return factors[int(draw * len(factors))]
        return 1.0

    def gain(self, key: int) -> float:
        """Returns the factor by which the samples are multiplied."""
        decibels = 0.0
        for operation, (draw,) in self._chosen(Gain, key):
            low, high = as_numbers(operation.decibels)
            decibels += low + (high - low) * draw
        return 10 ** (decibels / 20)

    def mask(self, levels: NDArray[np.float32], key: int) -> None:
        for operation, draws in self._chosen(SpecAugment, key):
            operation._apply(levels, draws)

    def _chosen(self, kind: type[T], key: int) -> Iterator[tuple[T, list[float]]]:
        """Yields the operations of one class that a row gets, each with its draws.

        The draws do not depend on which operations of other classes the list holds.
        """
        for number, item in enumerate(op for op in self.operations if isinstance(op, kind)):
            keys = mix(key_of(kind.__name__, number, key), np.arange(1 + item._draw_count))
            chance, *draws = uniform(keys).tolist()
            if chance < item.p:
                yield item, draws
