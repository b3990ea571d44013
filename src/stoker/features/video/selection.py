"""Which frames to take."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints
from stoker.features.containers import check_bytes

# Matroska rounds timestamps to milliseconds, so a frame may be stated this much too late.
SLACK = 6e-4


class Choice(NamedTuple):
    numbers: Ints
    # The stretch of the file's clock that they stand for, in seconds.
    start: float
    duration: float


def shown_at(times: NDArray[np.float64], seconds: NDArray[np.float64]) -> Ints:
    """The frame on the screen at each moment."""
    later = np.searchsorted(times, seconds, "right")
    on_time = (later > 0) & (times[later - 1] == seconds)
    return np.where(on_time, later, np.searchsorted(times, seconds + SLACK, "right")).clip(1) - 1


def ticks(start: float, duration: float, fps: float, max_bytes: int) -> NDArray[np.float64]:
    """The moments of a stretch, `fps` to the second."""
    count = max(math.ceil((duration - 2 * SLACK) * fps), 1)
    check_bytes(64 * count, max_bytes)
    return start + np.arange(count) / fps


def whole(
    times: NDArray[np.float64], end: float, frames: int | None, fps: float | None, max_bytes: int
) -> Choice:
    """All frames, `frames` evenly spaced ones, or `fps` a second, from the first to the last."""
    start = float(times[0])
    if fps is not None:
        numbers = shown_at(times, ticks(start, end - start, fps, max_bytes))
    elif frames is not None:
        numbers = np.linspace(0, len(times) - 1, frames).astype(np.int64)
    else:
        numbers = np.arange(len(times))
    return Choice(numbers, start, end - start)


def clip(
    times: NDArray[np.float64], end: float, frames: int, fps: float | None, place: float
) -> Choice:
    """Neighbouring frames, or `fps` a second. `place` in [0, 1) picks among the starts that fit.

    In a video that is too short, the last frame repeats.
    """
    if fps is None:
        first = int(place * (max(len(times) - frames, 0) + 1))
        numbers = np.minimum(first + np.arange(frames), len(times) - 1)
        # By the average rate, so that rounded timestamps do not make the sound's length vary.
        duration = frames * (end - float(times[0])) / len(times)
        steps = np.diff(times)
        if len(steps) and np.ptp(steps) > 2 * SLACK:
            duration = np.append(times, end)[numbers[-1] + 1] - times[first]
        return Choice(numbers, float(times[first]), float(duration))
    starts = max(int(np.searchsorted(times, end - frames / fps + 2 * SLACK, "right")), 1)
    start = float(times[int(place * starts)])
    return Choice(shown_at(times, start + np.arange(frames) / fps), start, frames / fps)
