"""Reads clips of a track as float32, mixing channels and resampling."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from stoker import _native
from stoker.errors import DataError
from stoker.features.audio.tracks import Samples, Span, Track, write_floats
from stoker.features.containers import pyav

MAX_RATE = 1 << 20
MAX_MIXED_CHANNELS = 8

# Building the filters for a pair of rates takes up to a few milliseconds.
_resampler = lru_cache(32)(_native.Resampler)


@dataclass(frozen=True)
class ResampledTrack:
    """A view of a track whose clips equal slices of the whole track, mixed and resampled."""

    track: Track
    target_rate: int | None
    mono: bool
    target_channels: int | None = None
    speed: float = 1.0
    end: int | None = None  # The output sample from which clips are silent, as a segment has ended.

    def __post_init__(self) -> None:
        if not 0 < self.track.rate <= MAX_RATE:
            raise DataError(f"its rate of {self.track.rate:,} Hz is not within 1 to {MAX_RATE:,}")
        if self.target_channels and self.track.channels > MAX_MIXED_CHANNELS:
            raise DataError(
                f"its {self.track.channels} channels have no standard layout for mixing. "
                "Leave out channels=, or use mono=True"
            )

    @property
    def rate(self) -> int:
        return self.target_rate or self.track.rate

    @property
    def channels(self) -> int:
        return 1 if self.mono else self.target_channels or self.track.channels

    @property
    def played_rate(self) -> int:
        """The stored samples that are played in a second."""
        return max(round(self.track.rate * self.speed), 1)

    @property
    def length(self) -> int:
        return -(-self.track.length * self.rate // self.played_rate)

    def write(self, starts: Sequence[int], out: NDArray[np.float32]) -> None:
        """Fills `out` (clips, channels, samples) from `starts`, with silence outside the track."""
        targets, first_samples = [], []
        end = self.length if self.end is None else min(self.end, self.length)
        for start, clip in zip(starts, out, strict=True):
            first, stop = max(start, 0), min(start + out.shape[2], end)
            if stop - first < out.shape[2]:
                clip[:] = 0
            if first < stop:
                targets.append(clip[:, first - start : stop - start])
                first_samples.append(first)
        spans = [
            self._source_span(first, first + target.shape[1])
            for first, target in zip(first_samples, targets, strict=True)
        ]
        chunks = self.track.read(spans) if spans else []
        for first, target, samples in zip(first_samples, targets, chunks, strict=True):
            if self.rate == self.played_rate:
                write_floats(
                    samples if self.channels == len(samples) else self._mix(samples), target
                )
                continue
            resampler = _resampler(self.played_rate, self.rate)
            for channel, row in zip(self._mix(samples), target, strict=True):
                resampler.write(channel, self.track.length, first, row)

    def _source_span(self, start: int, stop: int) -> Span:
        """Returns the span of stored samples that is needed for the output samples `start:stop`."""
        if self.rate == self.played_rate:
            return start, stop
        return _resampler(self.played_rate, self.rate).span(start, stop, self.track.length)

    def _mix(self, samples: Samples) -> NDArray[np.float32]:
        """Converts samples to float32, with the output's channels, each of which is contiguous."""
        floats = samples
        if not (
            samples.dtype == np.float32 and samples[0].flags.c_contiguous and samples.flags.aligned
        ):
            floats = np.empty(samples.shape, np.float32)
            write_floats(samples, floats)
        if self.channels == len(floats):
            return floats
        if self.mono:
            return floats.mean(axis=0, keepdims=True)
        return _mix_as_ffmpeg(floats, self.channels, self.track.rate)


def _mix_as_ffmpeg(floats: NDArray[np.float32], channels: int, rate: int) -> NDArray[np.float32]:
    """Mixes to a number of channels. That needs speaker positions, so it assumes the usual ones."""
    av, layout = pyav(), f"{len(floats)}c"
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(floats.T).reshape(1, -1), "flt", layout)
    frame.sample_rate = rate
    # `av.AudioResampler` is avoided: its threads, one per core, live until garbage collection.
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add("abuffer", f"sample_rate={rate}:sample_fmt=flt:channel_layout={layout}")
    converter = graph.add("aformat", f"sample_fmts=flt:channel_layouts={channels}c")
    graph.link_nodes(source, converter, graph.add("abuffersink")).configure()
    graph.push(frame)
    graph.push(None)
    parts = []
    with suppress(av.EOFError):
        while True:
            parts.append(graph.pull().to_ndarray())
    return np.ascontiguousarray(np.hstack(parts).reshape(-1, channels).T)
