"""`stoker.Video`."""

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
from stoker.features.media import Allocate, Stack
from stoker.features.video import selection
from stoker.features.video.convert import Look
from stoker.features.video.lazy import LazyVideo
from stoker.features.video.reader import Reel
from stoker.order.keys import Keys, key_of, salted, uniform
from stoker.transforms.geometry import Crop, Geometry, Size

MAX_PIXELS = 1 << 26


@dataclass(frozen=True, repr=False)
class Video(Feature):
    """Decodes video to uint8 RGB: (frames, height, width, 3), or channels first under torch.

    Args:
        frames: How many frames to take, evenly spaced unless `clip` or `fps` is given. None takes
            all of them.
        size: The output's size, one number or (height, width).
        audio: True or a `stoker.Audio` adds the sound that goes with the frames. Each value is
            then a dict of "video", "timestamps", "audio" and "sample_rate".
        lazy: Gives an object that has the metadata, and decodes frames or clips when asked.
        fps: Takes this many frames a second.
        clip: Makes the `frames` one stretch, at the "start", in the "center" or at "random".
        resize: Scales the shorter edge to this length, before the crop.
        crop: As for `stoker.Image`. All frames of a video get the same crop and flip.
        flip: The probability of mirroring a video from left to right.
        return_timestamps: Makes each value a dict of "video" and "timestamps", in seconds.
        stream: The stream's index among all those of the file. None takes a player's choice.
        max_pixels: Larger frames are refused before they are decoded.
        max_duration: Longer videos are refused.
        max_bytes: The most that one file may decode to.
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
    def sound(self) -> Audio | None:
        return Audio() if self.audio is True else self.audio or None

    @property
    def kind(self) -> Kind:
        return "objects" if self.lazy else "pixels"

    def child(self, name: str) -> Feature:
        return self if name == "video" else Audio().child(name)

    def open(self, data: memoryview) -> Reel:
        return Reel(data, self.max_pixels, self.max_duration, self.stream)

    @property
    def is_random(self) -> bool:
        return self.geometry.random or self.clip == "random"

    def decode(self, column: Column, context: Context) -> Column:
        files = Blobs.of(column)
        keys = context.keys()
        places = self.places(keys)
        stack = Stack(len(files), context, likely=bool(self.frames and self.size))

        def work(index: int) -> Any:
            look = Look(self.geometry, int(keys[index]), context.channels_first, self.max_bytes)
            if self.lazy:
                video = LazyVideo(files[index], self, look)
                len(video)  # A damaged file is to fail here, where it costs one sample.
                return video
            with ffmpeg_errors():
                return self._take(files.view(index).data, places[index], look, stack.place(index))

        decoded = media.decode_each(len(files), work, context)
        if self.lazy:
            return decoded
        values = media.by_name(decoded, ["video", "timestamps", *self._sound_names])
        values["video"] = stack.column(values["video"])
        return values if self.sound or self.return_timestamps else values["video"]

    def places(self, keys: Keys) -> list[float]:
        """Where each video's clip lies, from 0 up to 1."""
        if self.clip == "random":
            return uniform(salted(keys, "clip")).tolist()
        return [0.5 if self.clip == "center" else 0.0] * len(keys)

    def choose(self, times: Any, end: float, place: float) -> selection.Choice:
        if self.frames and (self.clip or self.fps):
            return selection.clip(times, end, self.frames, self.fps, place)
        return selection.whole(times, end, self.frames, self.fps, self.max_bytes)

    @property
    def _sound_names(self) -> list[str]:
        if self.sound is None:
            return []
        return self.sound.names if self.sound.return_info else ["audio", "sample_rate"]

    def _take(
        self, data: memoryview, place: float, look: Look, allocate: Allocate
    ) -> dict[str, Any]:
        reel = self.open(data)
        numbers, start, duration = self.choose(reel.times, reel.end, place)
        value = {"video": look.render(reel, numbers, allocate), "timestamps": reel.times[numbers]}
        if self.sound is None:
            return value
        whole = self.sound.clips is None and duration == reel.end - reel.times[0]
        if (track := self.sound.open(data, whole, on_clock=True)) is None:
            return value | dict.fromkeys(self._sound_names)
        return value | self.sound.take(track, key_of("audio", look.key), (start, duration))
