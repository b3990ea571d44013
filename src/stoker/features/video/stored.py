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
from stoker.features.nested import Sequence
from stoker.features.video.feature import Video
from stoker.features.wrapper import Wrapper


@dataclass(frozen=True)
class FrameSequence(Sequence):
    """A sequence of images that a `stoker.Video` can override."""

    def override(self, new: Any) -> Feature:
        return ChosenFrames(new, self) if isinstance(new, Video) else super().override(new)


@dataclass(frozen=True)
class ChosenFrames(Wrapper):
    """Decodes only the images that `video` selects, all with the same crop and flip."""

    video: Video
    stored: FrameSequence

    def __post_init__(self) -> None:
        video = self.video
        if video.fps or video.audio_feature or video.lazy or video.return_timestamps:
            raise OptionError(
                "This video is stored as images, with no timestamps or audio. "
                "Leave out fps, audio, lazy and return_timestamps."
            )

    @property
    def output_feature(self) -> Feature:
        return Sequence(Image())

    def decode(self, column: Column, context: Context) -> Column:
        video, lists, keys = self.video, Ragged.of(column), context.keys()
        chosen_frames = [np.empty(0, np.int64)] * len(lists)
        for row, position in enumerate(video.clip_positions(keys)):
            first, stop = lists.offsets[row : row + 2].tolist()
            if first < stop:
                chosen_frames[row] = video.select_frames(
                    np.arange(stop - first), stop - first, position
                ).numbers
                chosen_frames[row] += first
            elif video.frames:
                context.reject(row, "it holds no frames. Leave it out")
        indices = np.concatenate([np.empty(0, np.int64), *chosen_frames])
        lengths = [len(numbers) for numbers in chosen_frames]
        frame_context = context.items(lists.offsets).subset(indices)
        frame_context = replace(frame_context, keys=lambda: np.repeat(keys, lengths))
        image = Image(
            "RGB", video.size, video.resize, video.crop, video.flip, max_pixels=video.max_pixels
        )
        images = image.decode(columns.take(lists.values, indices), frame_context)
        return Ragged(images, columns.offsets_of(lengths))

    def override(self, new: Any) -> Feature:
        return self.stored.override(new)
