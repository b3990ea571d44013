"""Reads clips of a track as float32, mixing channels and resampling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.features.audio.tracks import Samples, Span, Track, write_floats
from stoker.features.containers import pyav

MAX_RATE = 1 << 20
MAX_MIXED_CHANNELS = 8
# FFmpeg's filter reads 16 samples on each side, at the lower of the two rates. This is twice that.
_FILTER_MARGIN = 32


@dataclass(frozen=True)
class ResampledTrack:
    """A view of a track whose clips equal slices of the whole track, mixed and resampled."""

    track: Track
    target_rate: int | None
    mono: bool
    target_channels: int | None = None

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
    def length(self) -> int:
        return -(-self.track.length * self.rate // self.track.rate)

    def write(self, starts: Sequence[int], out: NDArray[np.float32]) -> None:
        """Fills `out` (clips, channels, samples) from `starts`, with silence outside the track."""
        targets, first_samples = [], []
        for start, clip in zip(starts, out, strict=True):
            first, stop = max(start, 0), min(start + out.shape[2], self.length)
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
        for first, target, span, samples in zip(first_samples, targets, spans, chunks, strict=True):
            if self.rate == self.track.rate and self.channels == len(samples):
                write_floats(samples, target)
                continue
            margin = first - span[0] * self.rate // self.track.rate
            converted = self._convert(samples)[:, margin : margin + target.shape[1]]
            target[:, : converted.shape[1]] = converted
            target[:, converted.shape[1] :] = 0

    def _source_span(self, start: int, stop: int) -> Span:
        """Returns the span of stored samples that is needed for the output samples `start:stop`.

        It begins at a time that falls on a sample at both rates, which keeps the filter's phase.
        """
        stored_rate, rate = self.track.rate, self.rate
        if stored_rate == rate:
            return start, stop
        period = stored_rate // math.gcd(stored_rate, rate)
        margin = _FILTER_MARGIN * -(-stored_rate // rate)
        first = max(start * stored_rate // rate - margin, 0) // period * period
        return first, min(stop * stored_rate // rate + margin + 1, self.track.length)

    def _convert(self, samples: Samples) -> NDArray[np.float32]:
        """Converts samples to float32, with the output's channels and rate."""
        floats = np.empty(samples.shape, np.float32)
        write_floats(samples, floats)
        if self.mono and len(floats) > 1:
            floats = floats.mean(axis=0, keepdims=True)
        if self.rate == self.track.rate and self.channels == len(floats):
            return floats
        av, channels = pyav(), len(floats)
        layout = {1: "mono", 2: "stereo"}.get(channels, f"{channels} channels")
        output_options = f"sample_rates={self.rate}:sample_fmts=flt"
        # Mixing needs speaker positions, so assume the default layouts.
        if self.channels != channels:
            layout, output_options = (
                f"{channels}c",
                f"{output_options}:channel_layouts={self.channels}c",
            )
        frame = av.AudioFrame.from_ndarray(floats.T.reshape(1, -1), "flt", layout)
        frame.sample_rate = self.track.rate
        # `av.AudioResampler` is avoided: its threads, one per core, live until garbage collection.
        graph = av.filter.Graph()
        graph.threads = 1
        source = graph.add(
            "abuffer", f"sample_rate={self.track.rate}:sample_fmt=flt:channel_layout={layout}"
        )
        converter = graph.add("aformat", output_options)
        graph.link_nodes(source, converter, graph.add("abuffersink")).configure()
        graph.push(frame)
        graph.push(None)
        parts = []
        with suppress(av.EOFError):
            while True:
                parts.append(graph.pull().to_ndarray())
        return np.hstack([np.empty((1, 0), np.float32), *parts]).reshape(-1, self.channels).T
