"""Segments of recordings: the `start`, `duration` and `end` options of `Audio` and `Video`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from stoker import columns
from stoker.columns import Blobs, Column, UnreadFile
from stoker.errors import DataError, OptionError, StokerError
from stoker.features.base import Context, Feature, Kind
from stoker.features.containers import ffmpeg_errors
from stoker.features.on_demand import Data, LazyBytes, data_of, reporting
from stoker.runtime import WAKE_SECONDS, check_stopped, stopping_pool

# A time in seconds, or the name of the field that holds one for each row.
Bound: TypeAlias = float | str | None

# Manifests round their times, and take the lengths of compressed files from estimates. So a
# segment may reach this many seconds past the end, where it is cut.
_MAX_OVERSHOOT = 0.5
# A start that was computed by subtraction may be this many seconds below zero.
_MAX_UNDERSHOOT = 1e-3
_MAX_DOWNLOADS = 64
# Objects are downloaded in whole chunks, which adds about this much to a segment.
_DOWNLOAD_OVERHEAD_BYTES = 1 << 20
_MAX_RECENT_DOWNLOADS = 1 << 13
# The segments that this process has downloaded lately, so that they are not looked for twice.
_recent_downloads: dict[Any, None] = {}


class Bounds(NamedTuple):
    """The segment options of a feature."""

    start: Bound = None
    duration: Bound = None
    end: Bound = None

    @property
    def is_set(self) -> bool:
        return self != (None, None, None)

    @property
    def fields(self) -> list[str]:
        """The names of the fields that hold times."""
        return [bound for bound in self if isinstance(bound, str)]

    def excerpt(self, file: Any, times: tuple[Any, ...] | None = None) -> Excerpt:
        """Returns a file's excerpt. `times` has a row's values in place of names of fields."""
        is_slice = not (isinstance(self.duration, str) or isinstance(self.end, str))
        return Excerpt(file, self if times is None else times, is_slice)

    def refuse_fields(self) -> None:
        """Raises `OptionError` if there are names of fields, for a feature that is nested."""
        if self.fields:
            raise OptionError(
                f"{self.fields[0]!r} can name a field only if the recording is a field of its own, "
                "not part of a list or a dict. Give the times as numbers, or restructure the rows."
            )

    def check(self) -> None:
        """Raises `OptionError` if no file could have such a segment."""
        if self.duration is not None and self.end is not None:
            raise OptionError("duration and end both say where a segment ends. Give one.")
        for option, bound in self._asdict().items():
            if isinstance(bound, bool) or not isinstance(bound, Real | str | None):
                raise OptionError(f"{option} is seconds or the name of a field, not {bound!r}.")
        numbers = (None if isinstance(bound, str) else bound for bound in self)
        try:
            Segment.of(*numbers)
        except DataError as error:
            raise OptionError(
                f"{str(error).partition('. ')[0].replace('its', 'The', 1)}."
            ) from None


class Segment(NamedTuple):
    """A part of a recording, in seconds from its beginning."""

    start: float = 0.0
    duration: float | None = None  # None means up to the end.

    @classmethod
    def of(cls, start: Any, duration: Any = None, end: Any = None) -> Segment:
        """Returns the segment that a row's values describe, or raises `DataError`."""
        start = _seconds("start", start) or 0.0
        duration, end = _seconds("duration", duration), _seconds("end", end)
        if start < -_MAX_UNDERSHOOT:
            raise DataError(
                f"its segment starts at {start:g} s, which is negative. Correct the row"
            )
        start = max(start, 0.0)
        if end is not None and end <= start:
            raise DataError(
                f"its segment ends at {end:g} s, which is not after its start at {start:g} s. "
                "Correct the row, or leave the end empty for the rest of the recording"
            )
        if duration is not None and duration <= 0:
            raise DataError(
                f"its segment lasts {duration:g} s, which is not above 0. "
                "Correct the row, or leave the duration empty for the rest of the recording"
            )
        return cls(start, duration if end is None else end - start)

    def check(self, length: float) -> None:
        """Raises `DataError` unless the segment lies in a recording of `length` seconds."""
        end = self.start + (self.duration or 0.0)
        if self.start >= length or end > length + _MAX_OVERSHOOT:
            span = f"{self.start:,.3f} s" + (f" to {end:,.3f} s" if self.duration else "")
            raise DataError(
                f"its segment from {span} lies past the end of the recording, at {length:,.3f} s. "
                "Check that the times are in seconds, and that the file is not already cut to them"
            )

    def samples(self, rate: float, length: int) -> tuple[int, int]:
        """Returns the first sample and the number of samples, in `length` samples at `rate`."""
        first = min(sample_count(self.start, rate), length - 1)
        if self.duration is None:
            return first, length - first
        return first, min(max(sample_count(self.duration, rate), 1), length - first)


class _Slice(Segment):
    """A segment whose end is the same for all rows, and so says nothing about one recording."""

    def check(self, length: float) -> None:
        Segment(self.start).check(length)


def sample_count(seconds: float, rate: float) -> int:
    """Converts seconds to samples. Halves are rounded up, whatever the error of the product."""
    return math.floor(round(seconds * rate, 8) + 0.5)


def _seconds(option: str, value: Any) -> float | None:
    """Converts a number, or text such as "1.5" or "01:02:03,5". A null, NaN or "" gives None."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    try:
        if isinstance(value, str) and ":" in value and "-" not in value:
            parts = reversed(value.replace(",", ".").split(":", 2))
            seconds = sum(float(part) * 60.0**power for power, part in enumerate(parts))
        else:
            seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.inf
    if abs(seconds) > 1e12:
        raise DataError(f"its {option} is {value!r:.60}, not a time in seconds. Correct the row")
    return None if math.isnan(seconds) else seconds


class Described:
    """The base class of values that take the place of a file, for a feature that knows them."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Opened(Described):
    """A track that a source's own feature has opened, or None if it was rejected."""

    track: Any


class Excerpt(NamedTuple):
    """A file with the start, the duration and the end that its row states."""

    file: Any
    times: tuple[Any, ...]
    is_slice: bool = False  # Whether the recording may end anywhere in the segment.

    @property
    def segment(self) -> Segment:
        return (_Slice if self.is_slice else Segment).of(*self.times)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.file, UnreadFile) and self.file.files.remote


def excerpts(column: Column, bounds: Bounds) -> list[Excerpt]:
    """Returns the file and the times of each row."""
    if isinstance(column, list) and all(isinstance(value, Excerpt) for value in column):
        return column
    bounds.refuse_fields()
    return [bounds.excerpt(file) for file in files_of(column)]


def files_of(column: Column) -> list[Any]:
    """Returns the files of a column, without reading or copying them."""
    kept = UnreadFile, Described, memoryview
    if isinstance(column, list) and any(isinstance(value, kept) for value in column):
        return [value if isinstance(value, kept) else files_of([value])[0] for value in column]
    blobs = Blobs.of(column)
    return [blobs.view(index).data for index in range(len(blobs))]


def download(rows: Sequence[Excerpt], fetch: Callable[[Data, Segment], object]) -> int:
    """Calls `fetch` on all remote rows at once, and returns about how many bytes they take.

    Finding a segment takes several requests in turn. Afterwards its bytes are in the cache, so the
    loader's threads can decode it without waiting. They also report any error.
    """

    def key_of(row: Excerpt) -> Any:
        return row.file.version, repr(row.times)

    def fetch_row(row: Excerpt) -> int:
        with suppress(StokerError):
            with reporting(data := data_of(row.file)), ffmpeg_errors():
                fetch(data, row.segment)
            _recent_downloads[key_of(row)] = None
            return data.bytes_read if isinstance(data, LazyBytes) else 0
        return 0

    remote = [row for row in rows if row.is_remote]
    wanted = [row for row in remote if key_of(row) not in _recent_downloads]
    if len(_recent_downloads) > _MAX_RECENT_DOWNLOADS:
        _recent_downloads.clear()
    total = sum(min(row.file.size, _DOWNLOAD_OVERHEAD_BYTES) for row in remote)
    if wanted:
        with stopping_pool(_MAX_DOWNLOADS, "stoker-segments") as pool:
            for future in [pool.submit(fetch_row, row) for row in wanted]:
                while not wait([future], WAKE_SECONDS).done:
                    check_stopped()
                total += future.result()
    return total


@dataclass(frozen=True)
class Deferred(Feature):
    """Passes files on undecoded, to the node that has the fields which `feature` names."""

    feature: Feature

    @property
    def kind(self) -> Kind:
        return "objects"

    def decode(self, column: Column, context: Context) -> Column:
        return column if isinstance(column, columns.Ragged | dict) else files_of(column)
