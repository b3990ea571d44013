"""The `Track` interface, and the tracks that need no FFmpeg: arrays and uncompressed files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError, require
from stoker.features.containers import MemoryFile, truncated_error
from stoker.features.segments import Segment
from stoker.features.truncation import UNKNOWN_LENGTH

# (channels, samples), of any number type and with any strides.
Samples: TypeAlias = NDArray[Any]
Span: TypeAlias = tuple[int, int]

_UNCOMPRESSED_SUBTYPES = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW")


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


class PcmTrack(Track):
    """Uncompressed WAV and AIFF, which libsndfile opens and reads with less work than FFmpeg."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self.rate, self.channels, self.length = file.samplerate, file.channels, file.frames

    @classmethod
    def open(cls, data: memoryview) -> PcmTrack | None:
        """Opens an uncompressed WAV or AIFF file. Returns None for any other file."""
        if bytes(data[8:12]) not in (b"WAVE", b"AIFF", b"AIFC"):
            return None
        declared_size = int.from_bytes(data[4:8], "little" if bytes(data[:4]) == b"RIFF" else "big")
        # Some writers count the 8 bytes before the size, or a padding byte that they left out.
        if len(data) + 1 < declared_size < UNKNOWN_LENGTH:
            raise truncated_error()
        soundfile = require("soundfile", "media")
        try:
            file = soundfile.SoundFile(MemoryFile(data))
        except soundfile.SoundFileError:
            return None
        return (
            cls(file) if file.subtype.startswith(_UNCOMPRESSED_SUBTYPES) and file.frames else None
        )

    def read(self, spans: Sequence[Span]) -> list[Samples]:
        results = []
        for start, stop in spans:
            try:
                self._file.seek(start)
                results.append(self._file.read(stop - start, "float32", always_2d=True).T)
            except require("soundfile", "media").LibsndfileError as error:
                raise DataError(f"it is damaged ({error}). Copy it again") from None
            if results[-1].shape[1] < stop - start:
                raise truncated_error()
        return results


def write_floats(samples: Samples, out: NDArray[np.float32]) -> None:
    """Copies samples to `out`. Integers are scaled so that their dtype's range is -1 to 1."""
    if samples.dtype == np.float64 and (np.abs(samples) > np.finfo(np.float32).max).any():
        raise DataError("its samples are too large for float32. Scale them, or leave it out")
    np.copyto(out, samples, casting="unsafe")
    if samples.dtype.kind in "iu":
        out *= np.float32(2.0 ** (1 - 8 * samples.dtype.itemsize))
    if samples.dtype.kind == "u":
        out -= 1
