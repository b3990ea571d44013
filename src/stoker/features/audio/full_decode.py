"""Decodes a whole track from FFmpeg's frames, whose rate and channels may change midway."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.features.audio.frames import drain, try_append
from stoker.features.audio.resample import ResampledTrack
from stoker.features.audio.tracks import ArrayTrack
from stoker.features.containers import check_bytes, check_duration, pyav

# A timestamp error of up to this many seconds is treated as rounding, not as a gap.
_TIMESTAMP_TOLERANCE = 0.05


@dataclass(frozen=True)
class Limits:
    """The limits of a `stoker.Audio`, which are checked while a track is decoded."""

    max_duration: float
    max_bytes: int

    def check(self, seconds: float, rate: int, channels: int) -> None:
        check_duration(seconds, self.max_duration)
        check_bytes(4 * channels * round(seconds * rate), self.max_bytes)  # 4 bytes per float32.


def timestamp_gap(frame: Any, expected: float) -> float:
    """Returns how late a frame is, in seconds, or 0 if that is within the tolerance."""
    time = frame.time
    return 0.0 if time is None or abs(time - expected) <= _TIMESTAMP_TOLERANCE else time - expected


def decode_all(frames: Iterable[Any], use_timestamps: bool, limits: Limits) -> ArrayTrack:
    """Joins all frames. With `use_timestamps`, gaps become silence and overlaps are dropped."""
    # Each segment has one rate and layout. It is kept with the seconds of silence before it.
    segments: list[tuple[float, Any]] = []
    start_time, segment_start, segment_samples, rate, channels = 0.0, 0.0, 0, 1, 0
    for frame in frames:
        if not segments:
            start_time = frame.time or 0.0
        gap = (
            timestamp_gap(frame, start_time + segment_start + segment_samples / rate)
            if use_timestamps
            else 0.0
        )
        if gap < 0:
            continue
        if gap or not segments or not try_append(segments[-1][1], frame):
            segment_start, segment_samples = segment_start + segment_samples / rate + gap, 0
            rate, channels = frame.sample_rate, frame.layout.nb_channels
            segments.append((gap, queue := pyav().AudioFifo()))
            if rate <= 0 or not try_append(queue, frame):
                raise DataError("it states no rate or no channels. Encode it again")
        segment_samples += frame.samples
        limits.check(segment_start + segment_samples / rate, rate, channels)
    tracks = [
        (gap, ArrayTrack(drain(fifo), fifo.sample_rate)) for gap, fifo in segments if fifo.samples
    ]
    if not tracks:
        raise DataError("it holds no samples. Leave it out")
    track = tracks[0][1] if len(tracks) == 1 else _concatenate(tracks, limits)
    track.start = start_time
    return track


def _concatenate(tracks: list[tuple[float, ArrayTrack]], limits: Limits) -> ArrayTrack:
    """Joins segments at the highest rate and channel count among them, so nothing is lost."""
    rate = max(track.rate for _, track in tracks)
    channels = max(track.channels for _, track in tracks)
    parts = [(round(gap * rate), ResampledTrack(track, rate, mono=False)) for gap, track in tracks]
    length = sum(gap + part.length for gap, part in parts)
    limits.check(length / rate, rate, channels)
    samples, position = np.zeros((channels, length), np.float32), 0
    for gap, part in parts:
        destination = samples[:, position + gap : position + gap + part.length]
        part.write([0], destination[None, : part.channels])
        if part.channels == 1:
            destination[1:] = destination[0]
        position += gap + part.length
    return ArrayTrack(samples, rate)
