"""Opens the audio track of a file, with the reader that suits its format."""

from __future__ import annotations

from typing import Protocol

from stoker.columns import UnreadFile
from stoker.errors import DataError
from stoker.features.audio import ffmpeg
from stoker.features.audio.flac import FlacTrack
from stoker.features.audio.full_decode import Limits
from stoker.features.audio.tracks import PcmTrack, Track
from stoker.features.segments import Excerpt


class Options(Protocol):
    """The options of `stoker.Audio` that say how a file is opened."""

    @property
    def stream(self) -> int | None: ...
    @property
    def exact(self) -> bool: ...
    @property
    def max_duration(self) -> float: ...
    @property
    def max_bytes(self) -> int: ...


def open_segment(excerpt: Excerpt, options: Options) -> Track:
    """Opens a recording, and sets the track's `segment`."""
    segment, data = excerpt.segment, excerpt.file
    if isinstance(data, UnreadFile):
        data = data.read(0, data.size).data
    track = None if options.stream else PcmTrack.open(data) or FlacTrack.open(data)
    track = track or ffmpeg.open_track(
        data,
        options.stream,
        read_all=False,
        exact=options.exact,
        use_timestamps=False,
        limits=Limits(options.max_duration, options.max_bytes),
    )
    if track is None:
        raise DataError("it has no sound. Leave it out")
    segment.check(track.length / track.rate)
    track.segment = segment
    return track
