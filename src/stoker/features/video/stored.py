"""Video that a dataset stores as one picture a frame, as TFDS does."""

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
    """A list of pictures, until a `stoker.Video` overrides it."""

    def override(self, new: Any) -> Feature:
        return ChosenFrames(new, self) if isinstance(new, Video) else super().override(new)


@dataclass(frozen=True)
class ChosenFrames(Wrapper):
    """Decodes only the pictures that `video` picks, all with one crop and flip."""

    video: Video
    stored: FrameSequence

    def __post_init__(self) -> None:
        video = self.video
        if video.fps or video.sound or video.lazy or video.return_timestamps:
            raise OptionError(
                "This video is stored as pictures, with no times or sound. "
                "Leave out fps, audio, lazy and return_timestamps."
            )

    @property
    def output_feature(self) -> Feature:
        return Sequence(Image())

    def decode(self, column: Column, context: Context) -> Column:
        video, lists, keys = self.video, Ragged.of(column), context.keys()
        chosen = [np.empty(0, np.int64)] * len(lists)
        for row, place in enumerate(video.places(keys)):
            first, stop = lists.offsets[row : row + 2].tolist()
            if first < stop:
                chosen[row] = video.choose(np.arange(stop - first), stop - first, place).numbers
                chosen[row] += first
            elif video.frames:
                context.reject(row, "it holds no frames. Leave it out")
        places = np.concatenate([np.empty(0, np.int64), *chosen])
        lengths = [len(numbers) for numbers in chosen]
        frames = context.items(lists.offsets).subset(places)
        frames = replace(frames, keys=lambda: np.repeat(keys, lengths))
        image = Image(
            "RGB", video.size, video.resize, video.crop, video.flip, max_pixels=video.max_pixels
        )
        pictures = image.decode(columns.take(lists.values, places), frames)
        return Ragged(pictures, columns.offsets_of(lengths))

    def override(self, new: Any) -> Feature:
        return self.stored.override(new)
