"""A feature that measures audio without decoding its samples, from which a loader plans batches."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import fields

import numpy as np

from stoker.columns import Column
from stoker.features import media
from stoker.features.audio.feature import Audio
from stoker.features.audio.tracks import Track
from stoker.features.base import Context
from stoker.features.containers import ffmpeg_errors


class Microseconds(Audio):
    """The most time that each value of an `Audio` with the same options takes, with its padding."""

    @classmethod
    def of(cls, audio: Audio) -> Microseconds:
        return cls(**{field.name: getattr(audio, field.name) for field in fields(Audio)})

    @property
    def reads_whole_tracks(self) -> bool:
        return False

    def decode_tracks(
        self, count: int, open_track: Callable[[int], Track], context: Context
    ) -> Column:
        fixed = self.clips * self.clip_duration if self.clips else self.pad_to

        def seconds(index: int) -> float:
            with ffmpeg_errors():
                track = open_track(index)
            rate, length = max(track.rate, 1), track.length
            if track.segment is not None:
                _, length = track.segment.samples(rate, length)
            return length / rate / self.policy.slowest_speed

        times = [fixed] * count if fixed else media.decode_each(count, seconds, context)
        return np.array([math.ceil(round((time or 0) * 1e6, 3)) for time in times], np.int64)
