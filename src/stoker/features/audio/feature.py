"""`stoker.Audio`: its options, and the choice of clips."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from stoker.columns import Blobs, Column
from stoker.errors import DataError, OptionError, check_count
from stoker.features import media, segments
from stoker.features.audio import opening
from stoker.features.audio.resample import MAX_MIXED_CHANNELS, MAX_RATE, ResampledTrack
from stoker.features.audio.tracks import Track
from stoker.features.base import Context, Feature
from stoker.features.containers import check_bytes, check_duration, ffmpeg_errors
from stoker.features.media import Allocate, BatchBuffer
from stoker.features.values import Exact
from stoker.order.keys import mix, uniform

_IF_SET = {"config_if_set": True}


@dataclass(frozen=True, repr=False)
class Audio(Feature):
    """Decodes audio to float32 arrays: (channels, samples) or (clips, channels, samples).

    It needs the `media` extra. A clip equals the same slice of the whole decoded track, although
    most formats decode little more than the clip itself. Applied to a video file, it gives the
    video's audio. An empty, truncated or damaged file is a bad sample.

    Args:
        sample_rate: Resamples to this rate. None keeps each file's own.
        mono: Whether to average the channels into one.
        clips: The number of clips to take. None gives the whole track.
        clip_duration: The length of a clip in seconds. A shorter track is padded with silence.
        random: Whether each clip starts at a random sample, drawn from the loader's seed. Otherwise
            the clips are evenly spaced.
        exact: Whether clips must equal a full decode. In some AAC and Opus streams, a clip depends
            on everything before it, so they are decoded from the start. False seeks in them too: a
            clip is then in the right place, but its samples differ slightly.
        return_info: Whether each value is a dict of the "audio", its "sample_rate", the "duration"
            of the whole track and, with `clips`, their "starts". Times are in seconds.
        channels: Mixes up or down to this many channels, at most 8, with FFmpeg's weights.
        stream: The index of the stream among all those in the file. None takes the one that a
            player would choose.
        max_duration: A track that is longer than this many seconds is a bad sample.
        max_bytes: A file that would decode to more bytes than this is a bad sample.
        start: Where the segment to decode starts: seconds, or the name of a field that holds them.
            Only the bytes that the segment needs are read. None, or a null, means the beginning.
        duration: The segment's length, in the same forms. None, or a null, means up to the end.
        end: Where the segment ends, in place of `duration`.

    Raises:
        OptionError: An option is invalid, or two options conflict.

    Example:
        >>> import soundfile
        >>> soundfile.write("silence.wav", np.zeros((48000, 2)), 16000)
        >>> data = stoker.open("silence.wav")
        >>> data[0]["audio"].shape
        (2, 48000)
        >>> audio = stoker.Audio(sample_rate=8000, mono=True, clips=4, clip_duration=0.5)
        >>> data.decode(audio=audio)[0]["audio"].shape
        (4, 1, 4000)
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
    start: segments.Bound = field(default=None, metadata=_IF_SET)
    duration: segments.Bound = field(default=None, metadata=_IF_SET)
    end: segments.Bound = field(default=None, metadata=_IF_SET)

    def __post_init__(self) -> None:
        if self.sample_rate is not None and check_count("sample_rate", self.sample_rate) > MAX_RATE:
            raise OptionError(f"sample_rate is at most {MAX_RATE:,}, not {self.sample_rate:,}.")
        channels = 0 if self.channels is None else check_count("channels", self.channels)
        if channels > MAX_MIXED_CHANNELS or (channels and self.mono):
            raise OptionError(f"channels is at most {MAX_MIXED_CHANNELS}, and excludes mono=True.")
        if self.stream is not None:
            check_count("stream", self.stream, 0)
        if self.clips is not None:
            check_count("clips", self.clips)
        elif self.random or self.clip_duration != 1:
            raise OptionError("random and clip_duration apply to clips. Add clips=1, or more.")
        media.check_positive("clip_duration", self.clip_duration)
        media.check_positive("max_duration", self.max_duration)
        check_count("max_bytes", self.max_bytes)
        self.bounds.check()

    def __repr__(self) -> str:
        return media.short_repr(self)

    @property
    def is_random(self) -> bool:
        return self.random

    @property
    def bounds(self) -> segments.Bounds:
        """The options that choose a segment."""
        return segments.Bounds(self.start, self.duration, self.end)

    @property
    def reads_on_demand(self) -> bool:
        return self.bounds.is_set

    def decode(self, column: Column, context: Context) -> Column:
        if self.bounds.is_set:
            return self.decode_tracks(*opening.segment_opener(column, self), context)
        files = Blobs.of(column)

        def open_track(index: int) -> Track:
            track = self.open(files.view(index).data, read_all=self.clips is None)
            if track is None:
                raise DataError("it has no sound. Leave it out")
            return track

        return self.decode_tracks(len(files), open_track, context)

    def decode_tracks(
        self, count: int, open_track: Callable[[int], Track], context: Context
    ) -> Column:
        """Decodes a column of `count` rows, where `open_track(index)` returns a row's track."""
        keys = context.keys() if self.random else np.zeros(count, np.uint64)
        buffer = BatchBuffer(count, context, same_shape=self.clips is not None)

        def decode_row(index: int) -> dict[str, Any]:
            with ffmpeg_errors():
                return self.decode_track(
                    open_track(index), int(keys[index]), allocate=buffer.allocator(index)
                )

        values = media.to_columns(media.decode_each(count, decode_row, context), self.info_keys)
        values["audio"] = buffer.column(values["audio"])
        return values if self.return_info else values["audio"]

    def child(self, name: str) -> Feature:
        # Times and rates keep their dtype: float32 is too coarse for a time in a long track, and
        # float16 cannot hold 44,100.
        return Feature() if name == "audio" else Exact()

    @property
    def info_keys(self) -> list[str]:
        """The keys of a value's dict with `return_info`."""
        return ["audio", "sample_rate", "duration", *(["starts"] if self.clips else [])]

    def open(self, data: memoryview, read_all: bool, use_timestamps: bool = False) -> Track | None:
        """Opens the audio track, if there is one. See `ffmpeg.open_track` for the arguments."""
        return opening.open_track(data, self, read_all, use_timestamps)

    def decode_track(
        self,
        track: Track,
        key: int = 0,
        window: tuple[float, float] | None = None,
        allocate: Allocate = np.empty,
    ) -> dict[str, Any]:
        """Decodes one value from a whole track, or from a `window` (start, duration) in seconds."""
        resampled = ResampledTrack(
            track, self.sample_rate or track.output_rate, self.mono, self.channels
        )
        rate, duration = resampled.rate, track.length / track.rate
        window_start, window_length = 0, resampled.length
        if track.segment is not None:
            window_start, window_length = track.segment.samples(rate, resampled.length)
            duration = window_length / rate
        check_duration(duration, self.max_duration)
        if window is not None:
            window_start, window_length = (
                round((window[0] - track.start) * rate),
                round(window[1] * rate),
            )
        clip_length = (
            window_length if self.clips is None else max(round(self.clip_duration * rate), 1)
        )
        shape = (self.clips or 1, resampled.channels, clip_length)
        stored_samples = (
            shape[0] * track.channels * min(clip_length * track.rate // rate, track.length)
        )
        # A float32 sample takes 4 bytes, both before and after resampling.
        check_bytes(4 * max(shape[0] * shape[1] * clip_length, stored_samples), self.max_bytes)
        starts = [window_start + start for start in self._starts(window_length, clip_length, key)]
        out = allocate(shape if self.clips else shape[1:], np.float32)
        resampled.write(starts, out.reshape(shape))
        if track.segment is not None:
            out[..., window_length:] = 0
        start_times = np.array(starts) / rate + (0 if window is None else track.start)
        return {"audio": out, "sample_rate": rate, "duration": duration, "starts": start_times}

    def _starts(self, window_length: int, clip_length: int, key: int) -> list[int]:
        """Returns the first sample of each clip, counted from the start of the window."""
        if not self.random:
            return _even_starts(window_length, clip_length, self.clips or 1)
        uniforms = uniform(mix(key, np.arange(self.clips or 1)))
        return (
            np.sort(uniforms * (max(window_length - clip_length, 0) + 1)).astype(np.int64).tolist()
        )


def _even_starts(window_length: int, clip_length: int, count: int) -> list[int]:
    """Returns the starts of `count` equal parts. If the clips are longer, they overlap evenly."""
    clips_fit = count * clip_length <= window_length or count == 1
    step = (
        window_length // count if clips_fit else max(window_length - clip_length, 0) // (count - 1)
    )
    return [step * number for number in range(count)]
