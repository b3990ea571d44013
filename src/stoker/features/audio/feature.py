"""`stoker.Audio`: its options, and the steps from a track to a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from stoker.columns import Blobs, Column, Nullable
from stoker.errors import DataError, OptionError, check_count
from stoker.features import media, segments
from stoker.features.audio import opening, padding
from stoker.features.audio.clips import clip_starts
from stoker.features.audio.output import Output
from stoker.features.audio.resample import MAX_MIXED_CHANNELS, MAX_RATE, ResampledTrack
from stoker.features.audio.spectrogram import LogMel
from stoker.features.audio.tracks import Track
from stoker.features.base import Context, Feature
from stoker.features.containers import check_duration, ffmpeg_errors
from stoker.features.media import Allocate, BatchBuffer
from stoker.features.values import Exact
from stoker.transforms.augment.sound import SoundOperation, SoundPolicy, Speed

_IF_SET = {"config_if_set": True}


@dataclass(frozen=True, repr=False)
class Audio(Feature):
    """Decodes audio to float32 arrays: (channels, samples) or (clips, channels, samples).

    It needs the `media` extra. A clip equals the same slice of the whole decoded track, although
    most formats decode little more than the clip itself. Applied to a video file, it gives the
    video's audio. An empty, truncated or damaged file is a bad sample.

    The steps are: the segment, channels, speed, resampling, gain, the spectrogram, SpecAugment and
    padding.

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
            With a number, a shorter recording gives what it has.
        end: Where the segment ends, in place of `duration`.
        spectrogram: A `stoker.LogMel`, which replaces the axis of samples with (bands, frames).
            With `mono`, the axis of channels is left out. It needs `sample_rate`.
        augment: `Speed`, `Gain` and `SpecAugment` operations from `stoker.augment`. They draw from
            the loader's seed, and each runs at its own step, whatever its place in the list.
        pad: Whether each value is a dict of the "values" and their "lengths", in samples or frames.
            In a batch, zeros pad the values to the longest row. `return_info` adds to this dict.
            It needs `sample_rate`.
        pad_to: As `pad`, but pads every row to this many seconds. A longer row is a bad sample.
            Whisper's spectrogram is padded with that of silence, as its models expect.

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
    spectrogram: LogMel | None = field(default=None, metadata=_IF_SET)
    augment: Sequence[SoundOperation] | SoundOperation | None = field(default=(), metadata=_IF_SET)
    pad: bool = field(default=False, metadata=_IF_SET)
    pad_to: float | None = field(default=None, metadata=_IF_SET)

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
        object.__setattr__(self, "augment", self.policy.operations)
        self._check_padding()
        _ = self.output  # Creating it checks its options.

    def _check_padding(self) -> None:
        if not isinstance(self.pad, bool | np.bool_):
            raise OptionError(f"pad is True or False, not {self.pad!r}. For seconds, use pad_to.")
        if self.pad_to is not None:
            media.check_positive("pad_to", self.pad_to)
            if self.pad_to > self.max_duration:
                raise OptionError(
                    f"pad_to is in seconds, and {self.pad_to:,} exceeds max_duration."
                )
        if self.pads and self.clips:
            raise OptionError("Clips already have one length, so leave out pad and pad_to.")
        if self.pads and self.sample_rate is None:
            raise OptionError(
                "Padded rows share one array, so they need one rate. Add sample_rate, which costs "
                "nothing for files that already have it."
            )

    def check_for_video(self) -> None:
        """Raises `OptionError` unless the options suit the audio of a `stoker.Video`."""
        if self.pads or self.policy.count(Speed):
            raise OptionError(
                "A video's audio keeps the times of its frames. Leave out pad, pad_to and Speed."
            )

    def __repr__(self) -> str:
        return media.short_repr(self)

    @property
    def is_random(self) -> bool:
        return self.random or self.policy.is_random

    @cached_property
    def policy(self) -> SoundPolicy:
        return SoundPolicy.of(self.augment)

    @cached_property
    def output(self) -> Output:
        return Output(**{option.name: getattr(self, option.name) for option in fields(Output)})

    @property
    def pads(self) -> bool:
        """Whether values are dicts of "values" and "lengths"."""
        return bool(self.pad or self.pad_to)

    @property
    def bounds(self) -> segments.Bounds:
        """The options that choose a segment."""
        return segments.Bounds(self.start, self.duration, self.end)

    @property
    def reads_on_demand(self) -> bool:
        return self.bounds.is_set

    @property
    def reads_whole_tracks(self) -> bool:
        return self.clips is None

    def decode(self, column: Column, context: Context) -> Column:
        if opening.has_segments(column, self):
            return self.decode_tracks(*opening.segment_opener(column, self), context)
        files = Blobs.of(column)

        def open_track(index: int) -> Track:
            track = self.open(files.view(index).data, read_all=self.reads_whole_tracks)
            if track is None:
                raise DataError("it has no sound. Leave it out")
            return track

        return self.decode_tracks(len(files), open_track, context)

    def decode_tracks(
        self, count: int, open_track: Callable[[int], Track], context: Context
    ) -> Column:
        """Decodes a column of `count` rows, where `open_track(index)` returns a row's track."""
        keys = context.keys() if self.is_random else np.zeros(count, np.uint64)
        buffer = BatchBuffer(count, context, same_shape=bool(self.clips or self.pad_to))

        def decode_row(index: int) -> dict[str, Any]:
            with ffmpeg_errors():
                return self.decode_track(
                    open_track(index), int(keys[index]), allocate=buffer.allocator(index)
                )

        names = [*(self.info_keys if self.return_info else ["audio"]), "lengths"]
        values = media.to_columns(media.decode_each(count, decode_row, context), names)
        values["audio"] = buffer.column(values["audio"])
        if self.pads:
            return {"values": values.pop("audio"), "lengths": values.pop("lengths"), **values}
        del values["lengths"]
        return values if self.return_info else values["audio"]

    def batch(self, column: Column) -> Any:
        return padding.batch(column, self._null_shape) if self.pads else super().batch(column)

    def batch_with_nulls(self, column: Nullable) -> Any:
        return self.batch(column) if self.pads else super().batch_with_nulls(column)

    @property
    def _null_shape(self) -> tuple[int, ...]:
        samples = round((self.pad_to or 0) * (self.sample_rate or 0))
        return self.output.shape(self.channels or 1, samples)

    def child(self, name: str) -> Feature:
        # Times and rates keep their dtype: float32 is too coarse for a time in a long track, and
        # float16 cannot hold 44,100.
        return Feature() if name in ("audio", "values") else Exact()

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
        end: float | None = None,
    ) -> dict[str, Any]:
        """Decodes a value from a track, its segment or a `window` (start, duration) in seconds.

        The window is silent from the time `end`, at which a video's segment ends.
        """
        resampled = ResampledTrack(
            track, self.sample_rate or track.output_rate, self.mono, self.channels
        )
        rate, duration = resampled.rate, track.length / track.rate
        first, length = 0, resampled.length
        if track.segment is not None:
            first, length = track.segment.samples(rate, length)
            duration = length / rate
        check_duration(duration, self.max_duration)
        if window is not None:
            first, length = round((window[0] - track.start) * rate), round(window[1] * rate)
            if end is not None:
                resampled = replace(resampled, end=first + round((end - window[0]) * rate))
        if (speed := self.policy.speed(key)) != 1:
            changed = replace(resampled, speed=speed)
            speed = changed.played_rate / track.rate
            changed_length = max(round(length / speed), 1)
            # A speed must not decide whether a row is bad.
            if self.clips or not (self.output.misfit(length) or self.output.misfit(changed_length)):
                resampled, first, length = changed, round(first / speed), changed_length
            else:
                speed = 1
        starts, clip_length = [first], length
        if self.clips:
            clip_length = max(round(self.clip_duration * rate), 1)
            draw = key if self.random else None
            starts = [first + start for start in clip_starts(length, clip_length, self.clips, draw)]
            if track.segment is not None:
                resampled = replace(resampled, end=first + length)
        out, lengths = self.output.render(resampled, starts, clip_length, key, allocate)
        times = np.array(starts) * speed / rate + (0 if window is None else track.start)
        return {
            "audio": out,
            "lengths": lengths,
            "sample_rate": rate,
            "duration": duration,
            "starts": times,
        }
