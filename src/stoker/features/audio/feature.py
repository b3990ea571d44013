"""`stoker.Audio`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from stoker.columns import Blobs, Column
from stoker.errors import DataError, OptionError, check_count
from stoker.features import media
from stoker.features.audio import ffmpeg
from stoker.features.audio.clips import MAX_RATE, MOST_SPEAKERS, Converted, even_starts
from stoker.features.audio.flac import FlacTrack
from stoker.features.audio.tracks import PcmTrack, Track
from stoker.features.audio.whole import Limits
from stoker.features.base import Context, Feature
from stoker.features.containers import check_bytes, check_duration, ffmpeg_errors
from stoker.features.media import Allocate, Stack
from stoker.features.values import Exact
from stoker.order.keys import mix, uniform


@dataclass(frozen=True, repr=False)
class Audio(Feature):
    """Decodes sound to float32: (channels, samples), or (clips, channels, samples).

    Args:
        sample_rate: Resamples to this rate. None keeps each file's own.
        mono: Whether to average the channels into one.
        clips: How many clips to take. None gives the whole track.
        clip_duration: The length of a clip in seconds. A shorter track is filled with silence.
        random: Whether each clip starts at a random sample. Otherwise they are evenly spaced.
        exact: False lets clips skip what comes before them even in AAC that codes bands as noise
            and in Opus speech. They are in the right place, but not equal to the last bit.
        return_info: Makes each value a dict: "audio", its "sample_rate", the "duration" of the
            whole track, and with clips their "starts", in seconds.
        channels: Mixes up or down to this many channels, with FFmpeg's weights.
        stream: The stream's index among all those of the file. None takes a player's choice.
        max_duration: Longer tracks are refused.
        max_bytes: The most that one file may decode to.
    """

    sample_rate: int | None = None
    mono: bool = False
    clips: int | None = None
    clip_duration: float = 1.0
    _: KW_ONLY
    random: bool = False
    exact: bool = True
    return_info: bool = False
    channels: int | None = None
    stream: int | None = None
    max_duration: float = media.MAX_DURATION
    max_bytes: int = media.MAX_BYTES

    def __post_init__(self) -> None:
        if self.sample_rate is not None and check_count("sample_rate", self.sample_rate) > MAX_RATE:
            raise OptionError(f"sample_rate is at most {MAX_RATE:,}, not {self.sample_rate:,}.")
        channels = 0 if self.channels is None else check_count("channels", self.channels)
        if channels > MOST_SPEAKERS or (channels and self.mono):
            raise OptionError(f"channels is at most {MOST_SPEAKERS}, and excludes mono=True.")
        if self.stream is not None:
            check_count("stream", self.stream, 0)
        if self.clips is not None:
            check_count("clips", self.clips)
        elif self.random or self.clip_duration != 1:
            raise OptionError("random and clip_duration apply to clips. Add clips=1, or more.")
        media.check_positive("clip_duration", self.clip_duration)
        media.check_positive("max_duration", self.max_duration)
        check_count("max_bytes", self.max_bytes)

    def __repr__(self) -> str:
        return media.short_repr(self)

    @property
    def is_random(self) -> bool:
        return self.random

    def decode(self, column: Column, context: Context) -> Column:
        files = Blobs.of(column)

        def track(index: int) -> Track:
            found = self.open(files.view(index).data, whole=self.clips is None)
            if found is None:
                raise DataError("it has no sound. Leave it out")
            return found

        return self.decode_tracks(len(files), track, context)

    def decode_tracks(self, count: int, track: Callable[[int], Track], context: Context) -> Column:
        """The column for the tracks `track(0)` and on."""
        keys = context.keys() if self.random else np.zeros(count, np.uint64)
        stack = Stack(count, context, likely=self.clips is not None)

        def work(index: int) -> dict[str, Any]:
            with ffmpeg_errors():
                return self.take(track(index), int(keys[index]), allocate=stack.place(index))

        values = media.by_name(media.decode_each(count, work, context), self.names)
        values["audio"] = stack.column(values["audio"])
        return values if self.return_info else values["audio"]

    def child(self, name: str) -> Feature:
        # float32 cannot tell a long track's samples apart, and float16 has no 44,100.
        return Feature() if name == "audio" else Exact()

    @property
    def names(self) -> list[str]:
        return ["audio", "sample_rate", "duration", *(["starts"] if self.clips else [])]

    def open(self, data: memoryview, whole: bool, on_clock: bool = False) -> Track | None:
        """The file's sound, if it has any. See `ffmpeg.open_track` for the arguments."""
        limits = Limits(self.max_duration, self.max_bytes)
        direct = None if self.stream else PcmTrack.open(data) or FlacTrack.open(data)
        return direct or ffmpeg.open_track(
            data, self.stream, whole=whole, exact=self.exact, on_clock=on_clock, limits=limits
        )

    def take(
        self,
        track: Track,
        key: int = 0,
        window: tuple[float, float] | None = None,
        allocate: Allocate = np.empty,
    ) -> dict[str, Any]:
        """One value, from all of a track or from a (start, duration) on its file's clock."""
        sound = Converted(track, self.sample_rate, self.mono, self.channels)
        rate, duration = sound.rate, track.length / track.rate
        check_duration(duration, self.max_duration)
        origin, total = 0, sound.length
        if window is not None:
            origin, total = round((window[0] - track.start) * rate), round(window[1] * rate)
        length = total if self.clips is None else max(round(self.clip_duration * rate), 1)
        shape = (self.clips or 1, sound.channels, length)
        stored = shape[0] * track.channels * min(length * track.rate // rate, track.length)
        check_bytes(4 * max(shape[0] * shape[1] * length, stored), self.max_bytes)
        starts = [origin + start for start in self._starts(total, length, key)]
        out = allocate(shape if self.clips else shape[1:], np.float32)
        sound.write(starts, out.reshape(shape))
        seconds = np.array(starts) / rate + (0 if window is None else track.start)
        return {"audio": out, "sample_rate": rate, "duration": duration, "starts": seconds}

    def _starts(self, total: int, length: int, key: int) -> list[int]:
        if not self.random:
            return even_starts(total, length, self.clips or 1)
        draws = uniform(mix(key, np.arange(self.clips or 1)))
        return np.sort(draws * (max(total - length, 0) + 1)).astype(np.int64).tolist()
