"""Opens the audio track of a file, with the reader that suits its format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from stoker.columns import Column
from stoker.errors import DataError, OptionError
from stoker.features import media, segments
from stoker.features.audio import ffmpeg
from stoker.features.audio.cuts import Cut, CutTrack, stored_excerpts
from stoker.features.audio.flac import FlacTrack
from stoker.features.audio.full_decode import Limits
from stoker.features.audio.packets import IndexedTrack
from stoker.features.audio.pcm import PcmTrack
from stoker.features.audio.tracks import Samples, Span, Track
from stoker.features.on_demand import Data, LazyBytes, data_of, reporting
from stoker.features.segments import Bounds, Excerpt, Opened, Segment


class Options(Protocol):
    """The options of `stoker.Audio` that say how a file is opened."""

    @property
    def bounds(self) -> Bounds: ...
    @property
    def stream(self) -> int | None: ...
    @property
    def exact(self) -> bool: ...
    @property
    def max_duration(self) -> float: ...
    @property
    def max_bytes(self) -> int: ...


def open_track(
    data: Data,
    options: Options,
    read_all: bool = False,
    use_timestamps: bool = False,
    for_segment: bool = False,
) -> Track | None:
    """Opens the audio track, if there is one. See `ffmpeg.open_track` for the arguments."""
    max_duration = media.file_duration_limit(options.max_duration, for_segment)
    with reporting(data):
        track = _open_without_decoding(data, options, use_timestamps) or ffmpeg.open_track(
            data,
            options.stream,
            read_all=read_all,
            exact=options.exact,
            use_timestamps=use_timestamps,
            limits=Limits(max_duration, options.max_bytes),
        )
    return _Reporting(track, data) if track and isinstance(data, LazyBytes) else track


def _open_without_decoding(data: Data, options: Options, use_timestamps: bool) -> Track | None:
    # Uncompressed files and most FLAC files are read without FFmpeg.
    track = None if options.stream else PcmTrack.open(data) or FlacTrack.open(data)
    if track is None and isinstance(data, LazyBytes):
        return IndexedTrack.open(data, options.stream, options.exact, use_timestamps)
    return track


class _Reporting(Track):
    """A track that raises any failure to read its file, rather than the damage that follows."""

    def __init__(self, track: Track, data: LazyBytes) -> None:
        self._track, self._data = track, data
        self.rate, self.channels = track.rate, track.channels
        self.length, self.start = track.length, track.start

    def read(self, spans: Sequence[Span]) -> list[Samples]:
        with reporting(self._data):
            return self._track.read(spans)


def has_segments(column: Column, options: Options) -> bool:
    """Whether the options, or the column's source, choose a segment of each file."""
    return options.bounds.is_set or (
        isinstance(column, list) and any(isinstance(value, Cut) for value in column)
    )


def segment_opener(column: Column, options: Options) -> tuple[int, Callable[[int], Track]]:
    """Returns the number of rows, and a function that opens a row's track with its `segment`."""
    rows = segments.excerpts(column, options.bounds)
    if options.bounds.is_set and any(isinstance(row.file, Cut) for row in rows):
        raise OptionError("A cut has its own times. Leave out start, duration and end.")
    segments.download(stored_excerpts(rows), partial(fetch, options=options))
    return len(rows), lambda index: _open_segment(rows[index], options)


def _open_segment(row: Excerpt, options: Options) -> Track:
    def open_file(file: Any) -> Track:
        if isinstance(file, Opened):
            track = file.track
        else:
            track = open_track(data_of(file), options, for_segment=True)
        if track is None:
            raise DataError("it has no sound. Leave it out")
        return track

    if isinstance(cut := row.file, Cut):
        return CutTrack(cut, [open_file(part.file) for part in cut.files])
    segment, track = row.segment, open_file(row.file)
    segment.check(track.length / max(track.rate, 1))
    track.segment = segment
    return track


def fetch(data: Data, segment: Segment, options: Options, use_timestamps: bool = False) -> None:
    """Reads the bytes of a segment, without decoding them."""
    if not isinstance(data, LazyBytes):
        return
    if (track := _open_without_decoding(data, options, use_timestamps)) is None:
        data.read_through()
    elif track.rate:
        first, count = segment.samples(track.rate, track.length)
        track.fetch((first, first + count))
