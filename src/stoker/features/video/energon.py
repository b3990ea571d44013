"""Decodes audio and video to the layout of Energon 6's `VideoData`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from stoker.columns import Blobs, Column
from stoker.errors import DataError, OptionError, check_count, require
from stoker.features import media
from stoker.features.audio import Audio
from stoker.features.audio.tracks import Track
from stoker.features.base import Context, Feature, Kind
from stoker.features.containers import ffmpeg_errors
from stoker.features.image import Image
from stoker.features.text import Json
from stoker.features.video.convert import FrameOptions
from stoker.features.video.feature import Video
from stoker.features.video.lazy import LazyVideo
from stoker.features.video.reader import NoVideoError

_FIELDS = ["frames", "aframes", "info"]


@dataclass(frozen=True, repr=False)
class VideoData(Feature):
    """A dict of torch tensors "frames" and "aframes", either of which may be None, and "info"."""

    audio_clip_duration: float = 1
    audio_num_clips: int = -1
    video_decode_audio: bool = False
    video_num_frames: int = 64
    video_out_frame_size: Any = (224, 224)  # (width, height)
    lazy: bool = False

    def __post_init__(self) -> None:
        media.check_positive("audio_clip_duration", self.audio_clip_duration)
        for option in ("audio_num_clips", "video_num_frames"):
            if getattr(self, option) != -1:
                check_count(f"{option}, unless it is -1 for all,", getattr(self, option))
        if (size := self.video_out_frame_size) is not None:
            if np.shape(size) != (2,):
                raise OptionError(f"video_out_frame_size is (width, height) or None, not {size!r}.")
            checked = tuple(check_count("video_out_frame_size", edge) for edge in size)
            object.__setattr__(self, "video_out_frame_size", checked)

    def __repr__(self) -> str:
        return media.short_repr(self)

    @cached_property
    def _video(self) -> Video:
        frames, size = self.video_num_frames, self.video_out_frame_size
        return Video(None if frames == -1 else frames, size and size[::-1])

    @property
    def kind(self) -> Kind:
        return "objects" if self.lazy else "exact"

    def child(self, name: str) -> Feature:
        return Json() if name == "info" else self

    def batch(self, column: Column) -> Any:
        if isinstance(column, dict):
            return {name: self.child(name).batch(inner) for name, inner in column.items()}
        return super().batch(column)

    def decode(self, column: Column, context: Context) -> Column:
        files = Blobs.of(column)
        if self.lazy:
            options = FrameOptions(Image(), 0, True, media.MAX_BYTES)
            return [AVData(data, Video().open, Audio(), options) for data in files]
        values = media.decode_each(len(files), lambda i: self.read(files.view(i).data), context)
        return media.to_columns(values, _FIELDS)

    def read(self, data: memoryview) -> dict[str, Any]:
        from_numpy = require("torch", "torch").from_numpy
        value: dict[str, Any] = {"frames": None, "aframes": None, "info": {}}
        with ffmpeg_errors():
            if (frames := self._frames(data, value["info"])) is not None:
                value["frames"] = from_numpy(frames)
            if frames is None or self.video_decode_audio:
                if track := Audio().open(data, read_all=self.audio_num_clips == -1):
                    value["aframes"] = from_numpy(self._clips(track))
                    value["info"]["audio_fps"] = track.rate
                elif frames is None:
                    raise DataError("it has neither video nor sound. Leave it out")
        return value

    def _frames(self, data: memoryview, info: dict[str, Any]) -> Any:
        """Decodes the frames and adds the rates to `info`. Returns None if there is no video."""
        video = self._video
        # FLAC and WAV files have no video, so FFmpeg need not open them.
        if bytes(data[:4]) in (b"fLaC", b"RIFF") and bytes(data[8:12]) != b"AVI ":
            return None
        try:
            reader = video.open(data)
        except NoVideoError:
            return None
        info.update(video_fps=reader.stated_fps or reader.fps, audio_fps=reader.stated_sample_rate)
        options = FrameOptions(video.frame_feature, 0, True, video.max_bytes)
        return options.read(reader, video.select_frames(reader.times, reader.end).numbers)[0]

    def _clips(self, track: Track) -> Any:
        if self.audio_num_clips == -1:
            return Audio().decode_track(track)["audio"][None]
        length = max(min(int(track.rate * self.audio_clip_duration), track.length), 1)
        audio = Audio(clips=self.audio_num_clips, clip_duration=length / track.rate)
        return audio.decode_track(track)["audio"]


class AVData(LazyVideo):
    """A lazily decoded video or audio file that also has Energon's `get_frames` method."""

    def get_frames(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Decodes the file with the `audio_` and `video_` options that `stoker.open` takes."""
        return VideoData(*arguments, **options).read(memoryview(self._data))
