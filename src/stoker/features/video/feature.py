"""`stoker.Video`: its options, and the decoding of a column."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from stoker.columns import Column
from stoker.errors import OptionError, check_choice, check_count
from stoker.features import media, segments
from stoker.features.audio import Audio, opening
from stoker.features.audio.tracks import Track
from stoker.features.base import Context, Feature, Kind
from stoker.features.containers import check_bytes, ffmpeg_errors, open_container, select_stream
from stoker.features.image import Image
from stoker.features.media import Allocate, BatchBuffer
from stoker.features.on_demand import Data, LazyBytes, data_of, reporting
from stoker.features.segments import Bound, Bounds, Segment
from stoker.features.video import selection
from stoker.features.video.convert import FrameOptions
from stoker.features.video.lazy import LazyVideo
from stoker.features.video.reader import FrameReader
from stoker.features.video.window import read_window
from stoker.order.keys import Keys, key_of, salted, uniform
from stoker.transforms.geometry import Crop, Fit, Geometry, Interpolation, Size
from stoker.transforms.plan import COLUMNS, Plan

MAX_PIXELS = 1 << 26
_IF_SET = {"config_if_set": True}
# The options that mean what they do in `Image`.
_FRAME_OPTIONS = (
    *("size", "resize", "crop", "flip", "vflip", "fit", "fill", "interpolation"),
    *("augment", "mean", "std", "dtype", "max_pixels"),
)


@dataclass(frozen=True, repr=False)
class Video(Feature):
    r"""Decodes video to RGB frames, and crops, resizes, flips, augments and normalises them.

    It needs the `media` extra. NumPy and JAX get (frames, height, width, 3), and torch gets
    (frames, 3, height, width). All frames of a video get the same random crop, flips and
    augmentation. Frame k is always the k-th frame of a decode from the start, although common
    formats decode only the packets that are needed. Frames repeat if a video is too short. An
    empty, truncated or damaged file is a bad sample.

    Args:
        frames: The number of frames to take. They are evenly spaced over the whole video unless
            `clip`, `clips`, `fps` or `stride` is given. None takes all frames.
        size: The output size, as for `stoker.Image`.
        audio: True, or a `stoker.Audio`, adds the audio that goes with the frames. Each value is
            then a dict of "video", "timestamps", "audio" and "sample_rate".
        lazy: Whether each value is a `LazyVideo`, which has the metadata and decodes frames on
            demand.
        fps: Takes this many frames per second of video.
        clip: Takes the `frames` from one continuous clip, whose position is "start", "center" or
            "random".
        resize: Scales the shorter edge to this length, before the crop.
        crop: As for `stoker.Image`.
        flip: The probability of mirroring a video from left to right.
        return_timestamps: Whether each value is a dict of "video" and "timestamps", in seconds.
        stream: The index of the stream among all those in the file. None takes the one that a
            player would choose.
        max_pixels: A video with larger frames is a bad sample, and is not decoded.
        max_duration: A video that is longer than this many seconds is a bad sample.
        max_bytes: A file that would decode to more bytes than this is a bad sample.
        stride: Takes every `stride`-th frame.
        clips: The number of clips to take, which adds a leading axis. They are evenly spaced, or
            random with `clip="random"`.
        interpolation: The resize filter: "bilinear", "bicubic", "lanczos" or "nearest".
        vflip: The probability of mirroring a video from top to bottom.
        fit: "stretch" fills `size`. "pad" keeps the aspect ratio, and pads the rest.
        fill: The level of padding, from 0 to 255. It is one number, or one for each channel.
        augment: Operations from `stoker.augment`, or your own functions, which are applied in order
            to each resized frame.
        mean: Subtracted from the floats. It is one number, or one for each channel.
        std: The floats are then divided by this. It is one number, or one for each channel.
        dtype: "uint8", "uint16", "float16" or "float32". Floats run from 0 to 1. The default is
            uint8, or float32 with `mean` or `std`.
        return_crop: Whether each value is a dict of "video" and the entries that `stoker.Image`
            adds with this option, such as "crop" and "flip".
        start: Where the segment to decode starts: seconds from the first frame, or the name of a
            field that holds them. The other options then treat the segment as the whole video.
        duration: The segment's length, in the same forms. None, or a null, means up to the end.
        end: Where the segment ends, in place of `duration`.

    Raises:
        OptionError: An option is invalid, or two options conflict.

    Example:
        >>> with open("clip.y4m", "wb") as file:  # 50 uncompressed frames of 64 x 48 pixels.
        ...     _ = file.write(b"YUV4MPEG2 W64 H48 F25:1\n" + (b"FRAME\n" + bytes(4608)) * 50)
        >>> data = stoker.open("clip.y4m")
        >>> data[0]["video"].shape
        (50, 48, 64, 3)
        >>> video = stoker.Video(frames=8, fps=10, clip="random", size=32, crop="random")
        >>> data.decode(video=video)[0]["video"].shape
        (8, 32, 32, 3)
        >>> video = stoker.Video(frames=4, stride=2, clips=3, size=32, mean=0.45, std=0.225)
        >>> data.decode(video=video)[0]["video"].shape
        (3, 4, 32, 32, 3)
        >>> data.decode(video=stoker.Video(start=0.4, end=1.2))[0]["video"].shape
        (20, 48, 64, 3)
    """

    frames: int | None = None
    size: Size | None = None
    audio: Audio | bool | None = None
    lazy: bool = False
    _: KW_ONLY
    fps: float | None = None
    clip: Literal["start", "center", "random"] | None = None
    resize: int | None = None
    crop: Crop = None
    flip: float = 0.0
    return_timestamps: bool = False
    stream: int | None = None
    max_pixels: int = MAX_PIXELS
    max_duration: float = media.MAX_DURATION
    max_bytes: int = media.MAX_BYTES
    stride: int | None = field(default=None, metadata=_IF_SET)
    clips: int | None = field(default=None, metadata=_IF_SET)
    interpolation: Interpolation = field(default="bilinear", metadata=_IF_SET)
    vflip: float = field(default=0.0, metadata=_IF_SET)
    fit: Fit = field(default="stretch", metadata=_IF_SET)
    fill: int | Sequence[int] = field(default=0, metadata=_IF_SET)
    augment: Sequence[Any] = field(default=(), metadata=_IF_SET)
    mean: float | Sequence[float] | None = field(default=None, metadata=_IF_SET)
    std: float | Sequence[float] | None = field(default=None, metadata=_IF_SET)
    dtype: Any = field(default=None, metadata=_IF_SET)
    return_crop: bool = field(default=False, metadata=_IF_SET)
    start: Bound = field(default=None, metadata=_IF_SET)
    duration: Bound = field(default=None, metadata=_IF_SET)
    end: Bound = field(default=None, metadata=_IF_SET)

    def __post_init__(self) -> None:
        for option in ("frames", "stride", "clips"):
            if getattr(self, option) is not None:
                check_count(option, getattr(self, option))
        if self.fps is not None:
            media.check_positive("fps", self.fps)
            if self.stride:
                raise OptionError("stride and fps both set the distance between frames. Give one.")
        check_choice("clip", self.clip, [None, "start", "center", "random"])
        if (self.clip or self.clips) and self.frames is None:
            option = "clips" if self.clips else "clip"
            raise OptionError(f"{option} needs the number of frames in a clip, such as frames=16.")
        if not isinstance(self.audio, Audio | bool | None):
            raise OptionError(f"audio is True or a stoker.Audio(...), not {self.audio!r}.")
        chooses_frames = self.frames or self.fps or self.stride
        if self.lazy and (chooses_frames or self.return_timestamps or self.return_crop):
            raise OptionError(
                "With lazy=True, each value is an object that you ask for frames and timestamps. "
                "Leave out frames, fps, stride, clip, clips, return_timestamps and return_crop."
            )
        self.bounds.check()
        if self.lazy and self.bounds.is_set:
            raise OptionError("lazy=True gives the whole video. Take a segment with its clip().")
        if isinstance(self.audio, Audio) and self.audio.reads_on_demand:
            raise OptionError("The audio follows the frames. Give start and duration to the Video.")
        if self.audio_feature:
            self.audio_feature.check_for_video()
        if self.stream is not None:
            check_count("stream", self.stream, 0)
        check_count("max_bytes", self.max_bytes)
        media.check_positive("max_duration", self.max_duration)
        image = self.frame_feature
        for name in _FRAME_OPTIONS:
            if name != "dtype" or self.dtype is not None:
                object.__setattr__(self, name, getattr(image, name))

    def __repr__(self) -> str:
        return media.short_repr(self)

    @cached_property
    def frame_feature(self) -> Image:
        """The feature that says what is done to each frame."""
        return Image(**{name: getattr(self, name) for name in _FRAME_OPTIONS})

    @property
    def geometry(self) -> Geometry:
        return self.frame_feature.geometry

    @cached_property
    def audio_feature(self) -> Audio | None:
        """The feature that decodes the video's audio, or None if no audio is wanted."""
        return Audio() if self.audio is True else self.audio or None

    @property
    def kind(self) -> Kind:
        return "objects" if self.lazy else "pixels"

    def child(self, name: str) -> Feature:
        if name == "video":
            return self
        return Audio().child(name) if name in ("timestamps", *self._audio_keys) else Feature()

    def open(self, data: Data, segment: Segment | None = None) -> FrameReader:
        return FrameReader(data, self.max_pixels, self.max_duration, self.stream, segment)

    @property
    def bounds(self) -> Bounds:
        """The options that choose a segment."""
        return Bounds(self.start, self.duration, self.end)

    @property
    def reads_on_demand(self) -> bool:
        return self.bounds.is_set

    def fetch_segment(self, data: Data, segment: Segment) -> None:
        """Reads the bytes of a segment, without decoding them."""
        if not isinstance(data, LazyBytes):
            return
        with open_container(data, probe=False) as container:
            stream = select_stream(container, "video", self.stream)
            if stream is not None and read_window(container, stream, segment) is None:
                data.read_through()
            elif self.audio_feature and container.streams.audio:
                opening.fetch(data, segment, self.audio_feature, use_timestamps=True)

    @property
    def is_random(self) -> bool:
        has_random_audio = self.audio_feature is not None and self.audio_feature.is_random
        return self.frame_feature.is_random or self.clip == "random" or has_random_audio

    def decode(self, column: Column, context: Context) -> Column:
        rows = segments.excerpts(column, self.bounds)
        if any(isinstance(row.file, segments.Described) for row in rows):
            raise OptionError("This field holds audio. Decode it with stoker.Audio.")
        segments.download(rows, self.fetch_segment)
        keys = context.keys()
        positions = self.clip_positions(keys)
        buffer = BatchBuffer(
            len(rows), context, same_shape=bool(self.frames and self.geometry.size)
        )

        def decode_row(index: int) -> Any:
            options = FrameOptions(
                self.frame_feature, int(keys[index]), context.channels_first, self.max_bytes
            )
            segment = rows[index].segment if self.bounds.is_set else None
            data = data_of(rows[index].file)
            if self.lazy:
                video = LazyVideo(bytes(data[:]), self.open, self.audio_feature or Audio(), options)
                len(video)  # Open the file now, so that damage is reported as a bad sample.
                return video
            with reporting(data), ffmpeg_errors():
                return self._decode_file(
                    data, segment, positions[index], options, buffer.allocator(index)
                )

        decoded = media.decode_each(len(rows), decode_row, context)
        if self.lazy:
            return decoded
        timestamps = ["timestamps"] if self.audio_feature or self.return_timestamps else []
        values: dict[str, Any] = media.to_columns(
            decoded, ["video", *timestamps, *self._audio_keys]
        )
        values["video"] = buffer.column(values["video"])
        if self.return_crop:
            plans = [value["plan"].table[0] if value else np.zeros(COLUMNS) for value in decoded]
            values |= self.geometry.report(Plan(np.reshape(plans, (-1, COLUMNS))))
        return values if len(values) > 1 else values["video"]

    def clip_positions(self, keys: Keys) -> Sequence[selection.Positions]:
        """Returns the positions of each video's clips."""
        if self.clip != "random":
            return [self.clip or "start"] * len(keys)
        keys = salted(keys, "clip")
        return np.column_stack([uniform(keys, draw) for draw in range(self.clips or 1)]).tolist()

    def select_frames(
        self, times: Any, end: float, positions: selection.Positions = "start"
    ) -> selection.Selection:
        """Selects the frames to decode, given all frames' times and the clips' positions."""
        frames, stride, count = self.frames, self.stride or 1, self.clips or 1
        if not (frames and (self.clip or self.clips or self.fps or self.stride)):
            return selection.whole_video(times, end, frames, self.fps, stride, self.max_bytes)
        if self.fps:
            clips = selection.timed_clips(times, end, frames, self.fps, count, positions)
        else:
            clips = selection.strided_clips(times, end, frames, stride, count, positions)
        return clips if self.clips else clips._replace(numbers=clips.numbers[0])

    @property
    def _audio_keys(self) -> list[str]:
        if self.audio_feature is None:
            return []
        return (
            self.audio_feature.info_keys
            if self.audio_feature.return_info
            else ["audio", "sample_rate"]
        )

    def _decode_file(
        self,
        data: Data,
        segment: Segment | None,
        positions: selection.Positions,
        options: FrameOptions,
        allocate: Allocate,
    ) -> dict[str, Any]:
        reader = self.open(data, segment)
        chosen = self.select_frames(reader.times, reader.end, positions)
        frames, plan = options.read(reader, chosen.numbers, allocate)
        value = {"video": frames, "plan": plan, "timestamps": reader.times[chosen.numbers]}
        if (audio := self.audio_feature) is None:
            return value
        is_whole = segment is None and chosen.duration == reader.end - reader.times[0]
        read_all = is_whole and audio.clips is None
        if (track := opening.open_track(data, audio, read_all, use_timestamps=True)) is None:
            return value | dict.fromkeys(self._audio_keys)
        end = None if segment is None else reader.end
        if self.clips:
            return value | _audio_of_clips(audio, track, chosen, options.key, end)
        interval = chosen.starts[0], chosen.duration
        return value | audio.decode_track(track, key_of("audio", options.key), interval, end=end)


def _audio_of_clips(
    audio: Audio, track: Track, clips: selection.Selection, key: int, end: float | None
) -> dict[str, Any]:
    """Decodes the audio of each clip of a video, and stacks the results."""
    values = []
    for number, start in enumerate(clips.starts):
        interval = start, clips.duration
        values.append(audio.decode_track(track, key_of("audio", key, number), interval, end=end))
        check_bytes(len(clips.starts) * values[0]["audio"].nbytes, audio.max_bytes)
    return values[0] | {name: np.stack([v[name] for v in values]) for name in ("audio", "starts")}
