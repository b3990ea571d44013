"""Audio whose source states its segment and its channels, which may lie in several files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stoker.errors import DataError
from stoker.features.audio.tracks import Samples, Span, Track, write_floats
from stoker.features.segments import Described, Excerpt, Segment, sample_count


class CutFile(NamedTuple):
    """One file of a recording."""

    file: Any  # Its path until that is looked up, and then its bytes or an `UnreadFile`.
    channels: int  # The number that it is said to have.
    chosen: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Cut(Described):
    """A segment of some channels of a recording. Its times are those after the change of speed."""

    files: tuple[CutFile, ...] = ()
    segment: Segment = Segment()  # noqa: RUF009  It is immutable.
    sample_rate: int | None = None
    speed: float = 1.0
    gain: float = 1.0


def stored_excerpts(rows: Sequence[Excerpt]) -> list[Excerpt]:
    """Replaces each cut with its files, and the times in them."""
    stored = []
    for row in rows:
        if isinstance(cut := row.file, Cut):
            times = tuple(seconds and seconds * cut.speed for seconds in cut.segment)
            stored += [Excerpt(part.file, times) for part in cut.files]
        else:
            stored.append(row)
    return stored


class CutTrack(Track):
    """The chosen channels of a cut's tracks.

    As in Lhotse, shorter tracks are padded with silence, and a segment that ends a little past the
    longest one is completed with the reflection of its end.
    """

    def __init__(self, cut: Cut, tracks: Sequence[Track]) -> None:
        for file, track in zip(cut.files, tracks, strict=True):
            if track.channels != file.channels:
                raise DataError(
                    f"its file has {track.channels} channel(s), but the manifest lists "
                    f"{file.channels}. Make the manifest again"
                )
            if track.rate != tracks[0].rate:
                raise DataError("its files have different sample rates. Resample them to one")
        self._cut, self._tracks = cut, tracks
        self.rate = max(round(tracks[0].rate * cut.speed), 1)
        self.channels = sum(len(file.chosen) for file in cut.files)
        self.segment, self.output_rate = cut.segment, cut.sample_rate
        self._stored_length = max(track.length for track in tracks)
        cut.segment.check(self._stored_length / self.rate)
        stop = sum(sample_count(seconds or 0, self.rate) for seconds in cut.segment)
        self.length = max(self._stored_length, stop)

    def read(self, spans: Sequence[Span]) -> list[Samples]:
        return [self._read(*span) for span in spans]

    def _read(self, start: int, stop: int) -> Samples:
        if (missing := stop - self._stored_length) > 0:
            first = max(min(start, self._stored_length - missing - 1), 0)
            stored = self._read(first, self._stored_length)
            return np.pad(stored, ((0, 0), (0, missing)), "reflect")[:, start - first :]
        tracks, cut = self._tracks, self._cut
        if len(tracks) == 1 and self.channels == tracks[0].channels and cut.gain == 1:
            return tracks[0].read([(start, stop)])[0]
        out, row = np.zeros((self.channels, stop - start), np.float32), 0
        for file, track in zip(cut.files, tracks, strict=True):
            if start < (end := min(stop, track.length)):
                samples = track.read([(start, end)])[0][list(file.chosen)]
                write_floats(samples, out[row : row + len(samples), : end - start])
            row += len(file.chosen)
        return out * np.float32(cut.gain)
