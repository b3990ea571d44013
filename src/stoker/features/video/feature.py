"""`stoker.Video`: its options, and the decoding of a column."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from stoker.columns import Blobs, Column
from stoker.errors import OptionError, check_choice, check_count
from stoker.features import media
from stoker.features.audio import Audio
from stoker.features.base import Context, Feature, Kind
from stoker.features.containers import ffmpeg_errors
from stoker.features.media import Allocate, BatchBuffer
from stoker.features.video import selection
from stoker.features.video.convert import FrameOptions
from stoker.features.video.lazy import LazyVideo
from stoker.features.video.reader import FrameReader
from stoker.order.keys import Keys, key_of, salted, uniform
from stoker.transforms.geometry import Crop, Geometry, Size

MAX_PIXELS = 1 << 26


@dataclass(frozen=True, repr=False)
class Video(Feature):
    r"""Decodes video to uint8 RGB frames, and crops, resizes and flips them.

    It needs the `media` extra. NumPy and JAX get (frames, height, width, 3), and torch gets
    (frames, 3, height, width). Frame k is always the k-th frame of a decode from the start,
    although common formats decode only the packets that are needed. Frames repeat if a video is too
    short. An empty, truncated or damaged file is a bad sample.

    Args:
        frames: The number of frames to take. They are evenly spaced over the whole video unless
            `clip` or `fps` is given. None takes all frames.
        size: The output size, as one number or (height, width).
        audio: True, or a `stoker.Audio`, adds the audio that goes with the frames. Each value is
            then a dict of "video", "timestamps", "audio" and "sample_rate".
        lazy: Whether each value is a `LazyVideo`, which has the metadata and decodes frames on
            demand.
        fps: Takes this many frames per second of video.
        clip: Takes the `frames` from one continuous clip, whose position is "start", "center" or
            "random".
        resize: Scales the shorter edge to this length, before the crop.
        crop: As for `stoker.Image`. All frames of a video get the same crop and flip.
        flip: The probability of mirroring a video from left to right.
        return_timestamps: Whether each value is a dict of "video" and "timestamps", in seconds.
        stream: The index of the stream among all those in the file. None takes the one that a
            player would choose.
        max_pixels: A video with larger frames is a bad sample, and is not decoded.
        max_duration: A video that is longer than this many seconds is a bad sample.
        max_bytes: A file that would decode to more bytes than this is a bad sample.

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

    def __post_init__(self) -> None:
        if self.frames is not None:
            check_count("frames", self.frames)
        if self.fps is not None:
            media.check_positive("fps", self.fps)
        check_choice("clip", self.clip, [None, "start", "center", "random"])
        if self.clip and self.frames is None:
            raise OptionError("clip needs the number of its frames, such as frames=16.")
        if not isinstance(self.audio, Audio | bool | None):
            raise OptionError(f"audio is True or a stoker.Audio(...), not {self.audio!r}.")
        if self.lazy and (self.frames or self.fps or self.return_timestamps):
            raise OptionError(
                "With lazy=True, ask the object for frames and timestamps. "
                "Leave out frames, fps, clip and return_timestamps."
            )
        if self.stream is not None:
            check_count("stream", self.stream, 0)
        check_count("max_pixels", self.max_pixels)
        check_count("max_bytes", self.max_bytes)
        media.check_positive("max_duration", self.max_duration)
        geometry = self.geometry
        if np.ndim(self.size):  # type: ignore[arg-type]
            object.__setattr__(self, "size", geometry.size)
        if isinstance(geometry.crop, tuple):
            object.__setattr__(self, "crop", geometry.crop)

    def __repr__(self) -> str:
        return media.short_repr(self)

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.size, self.resize, self.crop, self.flip)

    @cached_property
    def audio_feature(self) -> Audio | None:
        """The feature that decodes the video's audio, or None if no audio is wanted."""
        return Audio() if self.audio is True else self.audio or None

    @property
    def kind(self) -> Kind:
        return "objects" if self.lazy else "pixels"

    def child(self, name: str) -> Feature:
        return self if name == "video" else Audio().child(name)

    def open(self, data: memoryview) -> FrameReader:
        return FrameReader(data, self.max_pixels, self.max_duration, self.stream)

    @property
    def is_random(self) -> bool:
        return self.geometry.random or self.clip == "random"

    def decode(self, column: Column, context: Context) -> Column:
        files = Blobs.of(column)
        keys = context.keys()
        positions = self.clip_positions(keys)
        buffer = BatchBuffer(len(files), context, same_shape=bool(self.frames and self.size))

        def decode_row(index: int) -> Any:
            options = FrameOptions(
                self.geometry, int(keys[index]), context.channels_first, self.max_bytes
            )
            if self.lazy:
                video = LazyVideo(files[index], self.open, self.audio_feature or Audio(), options)
                len(video)  # Open the file now, so that damage is reported as a bad sample.
                return video
            with ffmpeg_errors():
                return self._decode_file(
                    files.view(index).data, positions[index], options, buffer.allocator(index)
                )

        decoded = media.decode_each(len(files), decode_row, context)
        if self.lazy:
            return decoded
        values = media.to_columns(decoded, ["video", "timestamps", *self._audio_keys])
        values["video"] = buffer.column(values["video"])
        return values if self.audio_feature or self.return_timestamps else values["video"]

    def clip_positions(self, keys: Keys) -> list[float]:
        """Returns each clip's position in its video, as a fraction from 0 up to 1."""
        if self.clip == "random":
            return uniform(salted(keys, "clip")).tolist()
        return [0.5 if self.clip == "center" else 0.0] * len(keys)

    def select_frames(self, times: Any, end: float, position: float) -> selection.Selection:
        """Selects the frames to decode, given all frames' times and the clip's position."""
        if self.frames and (self.clip or self.fps):
            return selection.clip(times, end, self.frames, self.fps, position)
        return selection.whole_video(times, end, self.frames, self.fps, self.max_bytes)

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
        self, data: memoryview, position: float, options: FrameOptions, allocate: Allocate
    ) -> dict[str, Any]:
        reader = self.open(data)
        numbers, start, duration = self.select_frames(reader.times, reader.end, position)
        value = {
            "video": options.read(reader, numbers, allocate),
            "timestamps": reader.times[numbers],
        }
        if self.audio_feature is None:
            return value
        read_all = self.audio_feature.clips is None and duration == reader.end - reader.times[0]
        if (track := self.audio_feature.open(data, read_all, use_timestamps=True)) is None:
            return value | dict.fromkeys(self._audio_keys)
        return value | self.audio_feature.decode_track(
            track, key_of("audio", options.key), (start, duration)
        )
