"""Measures the frames of videos, so that a loader can plan batches of one shape."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from stoker.columns import Column
from stoker.features import media
from stoker.features.base import Context, Feature
from stoker.features.containers import ffmpeg_errors
from stoker.features.image.measure import packed
from stoker.features.on_demand import data_of, reporting
from stoker.features.segments import Segment, files_of
from stoker.features.video.convert import upright_size
from stoker.features.video.feature import Video
from stoker.features.video.reader import FrameReader

_HEAD = Segment(0, 0.01)


@dataclass(frozen=True)
class UprightFrameSize(Feature):
    """Decodes each video to the `packed` size of its first frame, or to -1 if it is bad."""

    stream: int | None
    max_pixels: int
    max_duration: float
    is_segment: bool  # The files may then be long, so only their beginnings are read.

    @classmethod
    def of(cls, video: Video) -> UprightFrameSize:
        return cls(video.stream, video.max_pixels, video.max_duration, video.bounds.is_set)

    @property
    def reads_on_demand(self) -> bool:
        return self.is_segment

    def decode(self, column: Column, context: Context) -> Column:
        files, head = files_of(column), _HEAD if self.is_segment else None

        def measure(row: int) -> int:
            with reporting(data := data_of(files[row])), ffmpeg_errors():
                reader = FrameReader(data, self.max_pixels, self.max_duration, self.stream, head)
                return int(packed(np.array([upright_size(reader.first_frame)]))[0])

        # A bad file is reported when its batch is decoded.
        quiet = replace(context, reject=lambda row, reason: None)
        sizes = media.decode_each(len(files), measure, quiet)
        return np.array([size or -1 for size in sizes], np.int64)
