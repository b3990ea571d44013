"""Selects the frames to take from a video."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints
from stoker.features.containers import check_bytes

# Matroska rounds timestamps to milliseconds, so one may be this many seconds too late.
TOLERANCE = 6e-4


# Where each clip lies in its part of the video, or a random number from 0 up to 1 for each clip.
Positions: TypeAlias = Literal["start", "center"] | Sequence[float]


class Selection(NamedTuple):
    """Frame numbers, and the intervals of the video that they cover, in seconds."""

    numbers: Ints
    starts: list[float]  # One for each clip.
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


def frames_within(
    times: NDArray[np.float64], start: float, duration: float | None
) -> tuple[int, int]:
    """Returns the range of frames that appear in an interval, or else the one on the screen."""
    bounds = np.array([start, start + (duration or math.inf)]) - TOLERANCE
    first, stop = np.searchsorted(times, bounds).tolist()
    return (first, stop) if first < stop else (max(first - 1, 0), max(first, 1))


def sample_times(start: float, duration: float, fps: float, max_bytes: int) -> NDArray[np.float64]:
    """Returns `fps` evenly spaced times per second, from `start` for `duration` seconds."""
    count = max(math.ceil((duration - 2 * TOLERANCE) * fps), 1)
    # Refuse an absurd `fps` before anything is allocated, by assuming 64 bytes per frame.
    check_bytes(64 * count, max_bytes)
    return start + np.arange(count) / fps


def whole_video(
    times: NDArray[np.float64],
    end: float,
    frames: int | None,
    fps: float | None,
    stride: int,
    max_bytes: int,
) -> Selection:
    """Selects `fps` frames per second, `frames` evenly spaced ones, or every `stride`-th one."""
    start = float(times[0])
    if fps is not None:
        numbers = frames_at(times, sample_times(start, end - start, fps, max_bytes))
    elif frames is not None:
        numbers = np.linspace(0, len(times) - 1, frames).astype(np.int64)
    else:
        numbers = np.arange(0, len(times), stride)
    return Selection(numbers, [start], end - start)


def strided_clips(
    times: NDArray[np.float64],
    end: float,
    frames: int,
    stride: int,
    count: int,
    positions: Positions,
) -> Selection:
    """Selects (count, frames) frames, `stride` apart. A short video's last frame repeats."""
    length = (frames - 1) * stride + 1
    firsts = _first_frames(len(times), max(len(times) - length, 0) + 1, count, positions)
    numbers = np.minimum(firsts[:, None] + stride * np.arange(frames), len(times) - 1)
    # Use the average rate, so that rounded timestamps do not make the audio's length vary.
    duration = length * (end - float(times[0])) / len(times)
    frame_durations = np.diff(times)
    if len(frame_durations) and np.ptp(frame_durations) > 2 * TOLERANCE:
        duration = (np.append(times, end)[numbers[:, -1] + 1] - times[firsts]).max()
    return Selection(numbers, times[firsts].tolist(), float(duration))


def timed_clips(
    times: NDArray[np.float64],
    end: float,
    frames: int,
    fps: float,
    count: int,
    positions: Positions,
) -> Selection:
    """Selects (count, frames) frames, at `fps` per second. A short video's last frame repeats."""
    choices = max(int(np.searchsorted(times, end - frames / fps + 2 * TOLERANCE, "right")), 1)
    starts = times[_first_frames(len(times), choices, count, positions)]
    numbers = frames_at(times, starts[:, None] + np.arange(frames) / fps)
    return Selection(numbers, starts.tolist(), frames / fps)


def _first_frames(total: int, choices: int, count: int, positions: Positions) -> Ints:
    """Returns the first frames of `count` clips, in order. Only the first `choices` leave room."""
    if not isinstance(positions, str):
        return (np.sort(positions) * choices).astype(np.int64)
    part, length = total // count, total - choices + 1
    if length > part:  # The clips overlap, and together reach from the start to the end.
        return np.arange(count) * (choices - 1) // (count - 1)
    return np.arange(count) * part + ((part - length + 1) // 2 if positions == "center" else 0)
