"""What `stoker.Video(lazy=True)` gives."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import OptionError, require
from stoker.features import media
from stoker.features.audio import Audio
from stoker.features.audio.tracks import Track
from stoker.features.containers import ffmpeg_errors
from stoker.features.video import selection
from stoker.features.video.convert import Look, Painter
from stoker.features.video.reader import Reel
from stoker.transforms.geometry import Geometry

if TYPE_CHECKING:
    from stoker.features.video.feature import Video


class LazyVideo:
    """One file, which decodes frames and sound when asked. Times are on the file's clock.

    Frames are arrays (frames, height, width, 3), or under torch tensors with channels first.
    """

    def __init__(self, data: bytes, video: Video, look: Look) -> None:
        self._data, self._video, self._look = data, video, look
        self._audio = video.sound or Audio()
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._data, self._video, self._look)

    def __len__(self) -> int:
        return len(self._reel)

    def __repr__(self) -> str:
        return f"LazyVideo({len(self._data):,} bytes)"

    @cached_property
    def _reel(self) -> Reel:
        with ffmpeg_errors():
            return self._video.open(memoryview(self._data))

    @cached_property
    def _track(self) -> Track | None:
        with ffmpeg_errors():
            return self._audio.open(memoryview(self._data), whole=False, on_clock=True)

    @property
    def timestamps(self) -> NDArray[np.float64]:
        """When each frame appears, in seconds."""
        return self._reel.times.copy()

    @property
    def duration(self) -> float:
        return self._reel.end - float(self._reel.times[0])

    @property
    def fps(self) -> float:
        """The average number of frames a second."""
        return self._reel.fps

    @property
    def codec(self) -> str:
        return self._reel.codec.codec.canonical_name

    @cached_property
    def size(self) -> tuple[int, int]:
        """The (height, width) of the upright video, before any crop or scaling."""
        with self._lock, ffmpeg_errors():
            return Painter(self._reel.first, replace(self._look, geometry=Geometry())).size

    @property
    def sample_rate(self) -> int | None:
        """The rate of what `audio` gives; None if there is no sound."""
        return None if self._track is None else self._audio.sample_rate or self._track.rate

    def __getitem__(self, key: int | slice | Sequence[int]) -> Any:
        """A frame by its number, or frames by a slice or a list of numbers."""
        empty = not isinstance(key, slice) and not np.size(key)
        numbers = np.arange(len(self))[slice(0) if empty else key]
        if not numbers.size:
            return self[[0]][:0]
        with self._lock, ffmpeg_errors():
            frames = self._look.render(self._reel, numbers.reshape(-1))
        return self._finish(frames if numbers.ndim else frames[0])

    def at(self, seconds: float | Sequence[float]) -> Any:
        """The frame that is on the screen at a moment, or one for each of several."""
        moments, reel = np.asarray(seconds, float), self._reel
        if not ((moments >= reel.times[0] - selection.SLACK) & (moments <= reel.end)).all():
            raise IndexError(
                f"The video runs from {reel.times[0]:g} to {reel.end:g} s; {seconds} is outside."
            )
        return self[selection.shown_at(reel.times, moments).tolist()]

    def clip(self, start: float, stop: float, fps: float | None = None) -> Any:
        """The frames that appear from `start` up to `stop`, or `fps` a second of that stretch."""
        if fps is None:
            bounds = np.searchsorted(self._reel.times, np.array([start, stop]) - selection.SLACK)
            return self[bounds[0] : bounds[1]]
        media.check_positive("fps", fps)
        start, stop = max(start, self._reel.times[0]), min(stop, self._reel.end)
        moments = selection.ticks(start, stop - start, fps, self._look.max_bytes).tolist()
        return self.at(moments if start < stop else [])

    def audio(self, start: float | None = None, stop: float | None = None) -> Any:
        """The sound from `start` up to `stop`, or all of it; None if there is no sound."""
        with self._lock, ffmpeg_errors():
            if (track := self._track) is None:
                return None
            start = track.start if start is None else start
            stop = track.start + track.length / track.rate if stop is None else stop
            if stop < start:
                raise OptionError(f"stop={stop:g} comes before start={start:g}.")
            taken = self._audio.take(track, self._look.key, (start, stop - start))
        return self._finish(taken["audio"])

    def _finish(self, array: NDArray[Any]) -> Any:
        return require("torch", "torch").from_numpy(array) if self._look.channels_first else array
