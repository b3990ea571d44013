"""`LazyVideo`, the value that `stoker.Video(lazy=True)` gives."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import OptionError, require
from stoker.features import media
from stoker.features.audio import Audio
from stoker.features.audio.opening import open_track
from stoker.features.audio.tracks import Track
from stoker.features.containers import ffmpeg_errors
from stoker.features.video import selection
from stoker.features.video.convert import FrameOptions, upright_size
from stoker.features.video.reader import FrameReader


class LazyVideo:
    r"""A video file that decodes frames and audio on demand. `Video(lazy=True)` creates it.

    `len(video)` is the number of frames, and indexing decodes frames by number. Frames are arrays
    (frames, height, width, 3) or, under the torch format, tensors with channels first. They get the
    geometry, augmentation and dtype of the `Video`. Times are the file's timestamps, in seconds.

    The object holds the file's bytes, and can be pickled.

    Example:
        >>> y4m = b"YUV4MPEG2 W64 H48 F25:1\n" + (b"FRAME\n" + bytes(4608)) * 50
        >>> video = stoker.open({"x": [y4m]}).decode(x=stoker.Video(lazy=True))[0]["x"]
        >>> len(video), video.fps, video.duration, video.size
        (50, 25.0, 2.0, (48, 64))
        >>> video[10:20].shape
        (10, 48, 64, 3)
    """

    def __init__(
        self,
        data: bytes,
        open_reader: Callable[[memoryview], FrameReader],
        audio: Audio,
        options: FrameOptions,
    ) -> None:
        self._data, self._open_reader, self._audio, self._options = (
            data,
            open_reader,
            audio,
            options,
        )
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._data, self._open_reader, self._audio, self._options)

    def __len__(self) -> int:
        return len(self._reader)

    def __repr__(self) -> str:
        return f"LazyVideo({len(self._data):,} bytes)"

    @cached_property
    def _reader(self) -> FrameReader:
        with ffmpeg_errors():
            return self._open_reader(memoryview(self._data))

    @cached_property
    def _track(self) -> Track | None:
        with ffmpeg_errors():
            return open_track(memoryview(self._data), self._audio, use_timestamps=True)

    @property
    def timestamps(self) -> NDArray[np.float64]:
        """The time at which each frame appears, in seconds."""
        return self._reader.times.copy()

    @property
    def duration(self) -> float:
        """The time from the start of the first frame to the end of the last, in seconds."""
        return self._reader.end - float(self._reader.times[0])

    @property
    def fps(self) -> float:
        """The average number of frames per second."""
        return self._reader.fps

    @property
    def codec(self) -> str:
        """FFmpeg's name for the video codec, such as "h264"."""
        return self._reader.codec.codec.canonical_name

    @cached_property
    def size(self) -> tuple[int, int]:
        """The (height, width) of the upright video, before any crop or scaling."""
        with self._lock, ffmpeg_errors():
            return upright_size(self._reader.first_frame)

    @property
    def sample_rate(self) -> int | None:
        """The sample rate of what `audio` returns, or None if the file has no audio."""
        return None if self._track is None else self._audio.sample_rate or self._track.rate

    def __getitem__(self, key: int | slice | Sequence[int]) -> Any:
        r"""Decodes frames by number.

        Args:
            key: A frame number, a slice, or a list of frame numbers.

        Returns:
            One frame for a number, and otherwise an array of frames.

        Raises:
            IndexError: A number is out of range.
            DataError: The file is damaged.

        Example:
            >>> y4m = b"YUV4MPEG2 W64 H48 F25:1\n" + (b"FRAME\n" + bytes(4608)) * 50
            >>> video = stoker.open({"x": [y4m]}).decode(x=stoker.Video(lazy=True))[0]["x"]
            >>> video[0].shape, video[[0, -1]].shape
            ((48, 64, 3), (2, 48, 64, 3))
        """
        is_empty_list = not isinstance(key, slice) and not np.size(key)
        numbers = np.arange(len(self))[slice(0) if is_empty_list else key]
        if not numbers.size:
            return self[[0]][:0]
        with self._lock, ffmpeg_errors():
            frames, _ = self._options.read(self._reader, numbers.reshape(-1))
        return self._to_format(frames if numbers.ndim else frames[0])

    def at(self, seconds: float | Sequence[float]) -> Any:
        r"""Decodes the frames that are on the screen at the given times.

        Args:
            seconds: A time, or a list of times.

        Returns:
            One frame for a single time, and otherwise an array of frames.

        Raises:
            IndexError: A time is outside the video.
            DataError: The file is damaged.

        Example:
            >>> y4m = b"YUV4MPEG2 W64 H48 F25:1\n" + (b"FRAME\n" + bytes(4608)) * 50
            >>> video = stoker.open({"x": [y4m]}).decode(x=stoker.Video(lazy=True))[0]["x"]
            >>> video.at([0.5, 1.5]).shape
            (2, 48, 64, 3)
        """
        times, reader = np.asarray(seconds, float), self._reader
        if not ((times >= reader.times[0] - selection.TOLERANCE) & (times <= reader.end)).all():
            raise IndexError(
                f"The video runs from {reader.times[0]:g} to {reader.end:g} s; "
                f"{seconds} is outside."
            )
        return self[selection.frames_at(reader.times, times).tolist()]

    def clip(self, start: float, stop: float, fps: float | None = None) -> Any:
        r"""Decodes the frames between two times.

        Args:
            start: The start of the clip, in seconds.
            stop: The end of the clip, which is excluded.
            fps: Takes this many frames per second. None takes every frame.

        Returns:
            An array of frames, which is empty if the clip lies outside the video.

        Raises:
            OptionError: `fps` is not above 0.
            DataError: The file is damaged.

        Example:
            >>> y4m = b"YUV4MPEG2 W64 H48 F25:1\n" + (b"FRAME\n" + bytes(4608)) * 50
            >>> video = stoker.open({"x": [y4m]}).decode(x=stoker.Video(lazy=True))[0]["x"]
            >>> len(video.clip(0.4, 0.8)), len(video.clip(0, 2, fps=2))
            (10, 4)
        """
        if fps is None:
            bounds = np.searchsorted(
                self._reader.times, np.array([start, stop]) - selection.TOLERANCE
            )
            return self[bounds[0] : bounds[1]]
        media.check_positive("fps", fps)
        start, stop = max(start, self._reader.times[0]), min(stop, self._reader.end)
        times = selection.sample_times(start, stop - start, fps, self._options.max_bytes).tolist()
        return self.at(times if start < stop else [])

    def audio(self, start: float | None = None, stop: float | None = None) -> Any:
        r"""Decodes the audio between two times, with the options of the `Video`'s `audio`.

        Args:
            start: The start, in seconds. None means the start of the audio track.
            stop: The end, which is excluded. None means the end of the audio track.

        Returns:
            float32 samples (channels, samples), with silence outside the track, or None if the file
            has no audio.

        Raises:
            OptionError: `stop` is before `start`.
            DataError: The file is damaged.

        Example:
            >>> y4m = b"YUV4MPEG2 W64 H48 F25:1\n" + (b"FRAME\n" + bytes(4608)) * 50
            >>> video = stoker.open({"x": [y4m]}).decode(x=stoker.Video(lazy=True))[0]["x"]
            >>> video.audio(0, 1) is None  # This file has no audio.
            True
        """
        with self._lock, ffmpeg_errors():
            if (track := self._track) is None:
                return None
            start = track.start if start is None else start
            stop = track.start + track.length / track.rate if stop is None else stop
            if stop < start:
                raise OptionError(f"stop={stop:g} comes before start={start:g}.")
            value = self._audio.decode_track(track, self._options.key, (start, stop - start))
        return self._to_format(value["audio"])

    def _to_format(self, array: NDArray[Any]) -> Any:
        return (
            require("torch", "torch").from_numpy(array) if self._options.channels_first else array
        )
