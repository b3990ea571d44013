"""The `Track` interface, and the track of samples that are already decoded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.features.segments import Segment

# (channels, samples), of any number type and with any strides.
Samples: TypeAlias = NDArray[Any]
Span: TypeAlias = tuple[int, int]


class Track(ABC):
    """Audio with random access. Sample k is the k-th sample of a decode from the file's start."""

    rate: int
    channels: int
    length: int
    # The timestamp of the first sample, in seconds.
    start: float = 0.0
    # The part that is wanted, if it is not the whole track. It has been checked against `length`.
    segment: Segment | None = None
    # The rate to resample to if the feature names none.
    output_rate: int | None = None

    @abstractmethod
    def read(self, spans: Sequence[Span]) -> list[Samples]:
        """Returns the samples of each (start, stop). Spans are non-empty and within the track."""

    def fetch(self, span: Span) -> None:  # noqa: B027
        """Reads the bytes that a span needs without decoding them, so that they are downloaded."""


@dataclass
class ArrayTrack(Track):
    """A track that is already decoded."""

    samples: Samples
    rate: int
    start: float = 0.0

    def __post_init__(self) -> None:
        self.channels, self.length = self.samples.shape

    def read(self, spans: Sequence[Span]) -> list[Samples]:
        return [self.samples[:, start:stop] for start, stop in spans]


def write_floats(samples: Samples, out: NDArray[np.float32]) -> None:
    """Copies samples to `out`. Integers are scaled so that their dtype's range is -1 to 1."""
    if samples.dtype == np.float64 and (np.abs(samples) > np.finfo(np.float32).max).any():
        raise DataError("its samples are too large for float32. Scale them, or leave it out")
    np.copyto(out, samples, casting="unsafe")
    if samples.dtype.kind in "iu":
        out *= np.float32(2.0 ** (1 - 8 * samples.dtype.itemsize))
    if samples.dtype.kind == "u":
        out -= 1
