"""A whole track from FFmpeg's frames, whose rate and channels may change on the way."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.features.audio.clips import Converted
from stoker.features.audio.frames import drain
from stoker.features.audio.tracks import ArrayTrack
from stoker.features.containers import check_bytes, check_duration, pyav

# A timestamp that is off by up to this many seconds was only rounded or estimated.
_JITTER = 0.05


@dataclass(frozen=True)
class Limits:
    max_duration: float
    max_bytes: int

    def check(self, seconds: float, rate: int, channels: int) -> None:
        check_duration(seconds, self.max_duration)
        check_bytes(4 * channels * round(seconds * rate), self.max_bytes)


def lateness(frame: Any, expected: float) -> float:
    """The seconds by which a frame's timestamp is after the expected time, or 0 if it is close."""
    time = frame.time
    return 0.0 if time is None or abs(time - expected) <= _JITTER else time - expected


def decode_whole(frames: Iterable[Any], on_clock: bool, limits: Limits) -> ArrayTrack:
    """With `on_clock`, a gap in the timestamps becomes silence, and an overlap is left out."""
    # Each stretch has one rate and layout, and comes after some seconds of silence.
    stretches: list[tuple[float, Any]] = []
    start, seconds, count, rate, channels = 0.0, 0.0, 0, 1, 0
    for frame in frames:
        if not stretches:
            start = frame.time or 0.0
        gap = lateness(frame, start + seconds + count / rate) if on_clock else 0.0
        if gap < 0:
            continue
        if gap or not stretches or not _appended(stretches[-1][1], frame):
            seconds, count = seconds + count / rate + gap, 0
            rate, channels = frame.sample_rate, frame.layout.nb_channels
            stretches.append((gap, queue := pyav().AudioFifo()))
            if rate <= 0 or not _appended(queue, frame):
                raise DataError("it states no rate or no channels. Encode it again")
        count += frame.samples
        limits.check(seconds + count / rate, rate, channels)
    tracks = [(gap, ArrayTrack(drain(q), q.sample_rate)) for gap, q in stretches if q.samples]
    if not tracks:
        raise DataError("it holds no samples. Leave it out")
    track = tracks[0][1] if len(tracks) == 1 else _joined(tracks, limits)
    track.start = start
    return track


def _appended(queue: Any, frame: Any) -> bool:
    """False if the frame has another rate, layout or number type than those in the queue."""
    frame.pts = None  # The queue would refuse a gap in the timestamps.
    try:
        queue.write(frame)
    except ValueError:
        return False
    return True


def _joined(tracks: list[tuple[float, ArrayTrack]], limits: Limits) -> ArrayTrack:
    """One track with the highest rate and the most channels, so that nothing is lost."""
    rate = max(track.rate for _, track in tracks)
    channels = max(track.channels for _, track in tracks)
    parts = [(round(gap * rate), Converted(track, rate, mono=False)) for gap, track in tracks]
    length = sum(gap + part.length for gap, part in parts)
    limits.check(length / rate, rate, channels)
    samples, at = np.zeros((channels, length), np.float32), 0
    for gap, part in parts:
        place = samples[:, at + gap : at + gap + part.length]
        part.write([0], place[None, : part.channels])
        if part.channels == 1:
            place[1:] = place[0]
        at += gap + part.length
    return ArrayTrack(samples, rate)
