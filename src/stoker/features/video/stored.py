"""Video that a dataset stores as one image file per frame, as TFDS does."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker import columns
from stoker.columns import Column, Ragged
from stoker.errors import OptionError
from stoker.features.base import Context, Feature
from stoker.features.image import Image
from stoker.features.nested import Sequence, Struct
from stoker.features.segments import Deferred
from stoker.features.video.feature import Video
from stoker.features.wrapper import Wrapper
from stoker.transforms.plan import COLUMNS, Plan


@dataclass(frozen=True)
class FrameSequence(Sequence):
    """A sequence of images that a `stoker.Video` can override."""

    def override(self, new: Any) -> Feature:
        new = new.feature if isinstance(new, Deferred) else new
        return ChosenFrames(new, self) if isinstance(new, Video) else super().override(new)


@dataclass(frozen=True)
class ChosenFrames(Wrapper):
    """Decodes only the images that `video` selects, all with the same random draws."""

    video: Video
    stored: FrameSequence

    def __post_init__(self) -> None:
        video = self.video
        needs_times = video.fps or video.return_timestamps or video.bounds.is_set
        if needs_times or video.audio_feature or video.lazy:
            raise OptionError(
                "This video is stored as images, with no timestamps or audio. "
                "Leave out fps, audio, lazy, return_timestamps, start, duration and end."
            )

    @property
    def output_feature(self) -> Feature:
        video = self.video
        frames = Sequence(Image(dtype=video.frame_feature.dtype))
        frames = Sequence(frames) if video.clips else frames
        if not video.return_crop:
            return frames
        entries = video.geometry.report(Plan(np.zeros((0, COLUMNS))))
        return Struct({"video": frames, **dict.fromkeys(entries, Feature())})

    def decode(self, column: Column, context: Context) -> Column:
        video, lists, keys = self.video, Ragged.of(column), context.keys()
        chosen_frames = [np.empty(0, np.int64)] * len(lists)
        for row, positions in enumerate(video.clip_positions(keys)):
            first, stop = lists.offsets[row : row + 2].tolist()
            if first < stop:
                chosen = video.select_frames(np.arange(stop - first), stop - first, positions)
                chosen_frames[row] = first + chosen.numbers.ravel()
            elif video.frames or video.return_crop:
                context.reject(row, "it holds no frames. Leave it out")
        indices = np.concatenate([np.empty(0, np.int64), *chosen_frames])
        lengths = np.array([len(numbers) for numbers in chosen_frames], np.int64)
        frame_context = context.items(lists.offsets).subset(indices)
        frame_context = replace(frame_context, keys=lambda: np.repeat(keys, lengths))
        image = replace(video.frame_feature, return_crop=True)
        entries: Any = image.decode(columns.take(lists.values, indices), frame_context)
        images, offsets = entries.pop("image"), columns.offsets_of(lengths)
        frames = Ragged(images, offsets)
        if video.clips and video.frames:
            clips = Ragged(images, np.arange(0, len(indices) + 1, video.frames))
            frames = Ragged(clips, offsets // video.frames)
        if not video.return_crop:
            return frames
        # A video has the entries of its first frame. The added zeros serve a rejected last row.
        for name, entry in entries.items():
            zeros = np.zeros((1, *entry.shape[1:]), entry.dtype)
            entries[name] = np.concatenate([entry, zeros])[offsets[:-1]]
        return {"video": frames, **entries}

    def override(self, new: Any) -> Feature:
        return self.stored.override(new)
