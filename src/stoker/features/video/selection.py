"""Selects the frames to take from a video."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints
from stoker.features.containers import check_bytes

# Matroska rounds timestamps to milliseconds, so one may be this many seconds too late.
TOLERANCE = 6e-4


class Selection(NamedTuple):
    """Frame numbers, and the interval of the video that they cover, in seconds."""

    numbers: Ints
    start: float
    duration: float


def frames_at(times: NDArray[np.float64], seconds: NDArray[np.float64]) -> Ints:
    """Returns the number of the frame that is on the screen at each of `seconds`."""
    next_frames = np.searchsorted(times, seconds, "right")
    exact_match = (next_frames > 0) & (times[next_frames - 1] == seconds)
    return (
        np.where(
            exact_match, next_frames, np.searchsorted(times, seconds + TOLERANCE, "right")
        ).clip(1)
        - 1
    )


def sample_times(start: float, duration: float, fps: float, max_bytes: int) -> NDArray[np.float64]:
    """Returns `fps` evenly spaced times per second, from `start` for `duration` seconds."""
    count = max(math.ceil((duration - 2 * TOLERANCE) * fps), 1)
    # Refuse an absurd `fps` before anything is allocated, by assuming 64 bytes per frame.
    check_bytes(64 * count, max_bytes)
    return start + np.arange(count) / fps


def whole_video(
    times: NDArray[np.float64], end: float, frames: int | None, fps: float | None, max_bytes: int
) -> Selection:
    """Selects from the whole video: `fps` per second, `frames` evenly spaced ones, or all."""
    start = float(times[0])
    if fps is not None:
        numbers = frames_at(times, sample_times(start, end - start, fps, max_bytes))
    elif frames is not None:
        numbers = np.linspace(0, len(times) - 1, frames).astype(np.int64)
    else:
        numbers = np.arange(len(times))
    return Selection(numbers, start, end - start)


def clip(
    times: NDArray[np.float64], end: float, frames: int, fps: float | None, position: float
) -> Selection:
    """Selects `frames` consecutive frames, or that many at `fps` per second.

    `position`, from 0 up to 1, chooses among the possible starts. If the video is too short, its
    last frame repeats.
    """
    if fps is None:
        first = int(position * (max(len(times) - frames, 0) + 1))
        numbers = np.minimum(first + np.arange(frames), len(times) - 1)
        # Use the average rate, so that rounded timestamps do not make the audio's length vary.
        duration = frames * (end - float(times[0])) / len(times)
        frame_durations = np.diff(times)
        if len(frame_durations) and np.ptp(frame_durations) > 2 * TOLERANCE:
            duration = np.append(times, end)[numbers[-1] + 1] - times[first]
        return Selection(numbers, float(times[first]), float(duration))
    start_count = max(int(np.searchsorted(times, end - frames / fps + 2 * TOLERANCE, "right")), 1)
    start = float(times[int(position * start_count)])
    return Selection(frames_at(times, start + np.arange(frames) / fps), start, frames / fps)
