"""Stretches of a track as float32, mixed down and resampled."""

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
MOST_SPEAKERS = 8
# FFmpeg's filter reaches 16 samples each way at the lower of the two rates.
_FILTER_REACH = 32


@dataclass(frozen=True)
class Converted:
    """A track as if all of it had been mixed and resampled."""

    track: Track
    wanted_rate: int | None
    mono: bool
    wanted_channels: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.track.rate <= MAX_RATE:
            raise DataError(f"its rate of {self.track.rate:,} Hz is not within 1 to {MAX_RATE:,}")
        if self.wanted_channels and self.track.channels > MOST_SPEAKERS:
            raise DataError(
                f"its {self.track.channels} channels have no usual layout to mix them by. "
                "Leave out channels=, or use mono=True"
            )

    @property
    def rate(self) -> int:
        return self.wanted_rate or self.track.rate

    @property
    def channels(self) -> int:
        return 1 if self.mono else self.wanted_channels or self.track.channels

    @property
    def length(self) -> int:
        return -(-self.track.length * self.rate // self.track.rate)

    def write(self, starts: Sequence[int], out: NDArray[np.float32]) -> None:
        """Fills `out` (clips, channels, samples) from each start on; silence outside the track."""
        targets, firsts = [], []
        for start, clip in zip(starts, out, strict=True):
            first, stop = max(start, 0), min(start + out.shape[2], self.length)
            if stop - first < out.shape[2]:
                clip[:] = 0
            if first < stop:
                targets.append(clip[:, first - start : stop - start])
                firsts.append(first)
        spans = [self._source(a, a + to.shape[1]) for a, to in zip(firsts, targets, strict=True)]
        pieces = self.track.read(spans) if spans else []
        for first, target, span, samples in zip(firsts, targets, spans, pieces, strict=True):
            if self.rate == self.track.rate and self.channels == len(samples):
                write_floats(samples, target)
                continue
            skip = first - span[0] * self.rate // self.track.rate
            converted = self._convert(samples)[:, skip : skip + target.shape[1]]
            target[:, : converted.shape[1]] = converted
            target[:, converted.shape[1] :] = 0

    def _source(self, start: int, stop: int) -> Span:
        """The stored samples needed. They begin where the rates' grids meet, to keep the phase."""
        stored, rate = self.track.rate, self.rate
        if stored == rate:
            return start, stop
        period = stored // math.gcd(stored, rate)
        reach = _FILTER_REACH * -(-stored // rate)
        first = max(start * stored // rate - reach, 0) // period * period
        return first, min(stop * stored // rate + reach + 1, self.track.length)

    def _convert(self, samples: Samples) -> NDArray[np.float32]:
        floats = np.empty(samples.shape, np.float32)
        write_floats(samples, floats)
        if self.mono and len(floats) > 1:
            floats = floats.mean(axis=0, keepdims=True)
        if self.rate == self.track.rate and self.channels == len(floats):
            return floats
        av, channels = pyav(), len(floats)
        layout = {1: "mono", 2: "stereo"}.get(channels, f"{channels} channels")
        formats = f"sample_rates={self.rate}:sample_fmts=flt"
        if self.channels != channels:  # Mixing needs to know the speakers, so take the usual ones.
            layout, formats = f"{channels}c", f"{formats}:channel_layouts={self.channels}c"
        frame = av.AudioFrame.from_ndarray(floats.T.reshape(1, -1), "flt", layout)
        frame.sample_rate = self.track.rate
        # `av.AudioResampler` starts a thread for each core, which lives until a garbage collection.
        graph = av.filter.Graph()
        graph.threads = 1
        source = graph.add(
            "abuffer", f"sample_rate={self.track.rate}:sample_fmt=flt:channel_layout={layout}"
        )
        target = graph.add("aformat", formats)
        graph.link_nodes(source, target, graph.add("abuffersink")).configure()
        graph.push(frame)
        graph.push(None)
        parts = []
        with suppress(av.EOFError):
            while True:
                parts.append(graph.pull().to_ndarray())
        return np.hstack([np.empty((1, 0), np.float32), *parts]).reshape(-1, self.channels).T


def even_starts(total: int, length: int, count: int) -> list[int]:
    """Each clip opens one of `count` equal parts; clips too long for that overlap evenly."""
    fit = count * length <= total or count == 1
    step = total // count if fit else max(total - length, 0) // (count - 1)
    return [step * number for number in range(count)]
