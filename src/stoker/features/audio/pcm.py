"""Reads uncompressed audio. libsndfile parses the header, and any sample's position follows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.errors import require
from stoker.features.audio.tracks import Samples, Span, Track
from stoker.features.containers import MemoryFile, truncated_error
from stoker.features.on_demand import Data, remembered
from stoker.features.truncation import UNKNOWN_LENGTH, is_truncated

# The NumPy types of libsndfile's codings.
_DTYPES = {"PCM_S8": "i1", "PCM_U8": "u1", "PCM_16": "i2", "PCM_32": "i4", "FLOAT": "f4"}
# libsndfile converts these codings, whose samples have this many bytes.
_CONVERTED = {"PCM_24": 3, "DOUBLE": 8, "ULAW": 1, "ALAW": 1}
_BIG_ENDIAN_FORMATS = ("AIFF", "AU")
_OTHER_MAGICS = (b"NIST", b"riff", b".snd")  # SPHERE, W64 and AU.


class _Header(NamedTuple):
    rate: int
    channels: int
    length: int
    offset: int  # The position of the first sample.
    subtype: str
    is_big_endian: bool

    @property
    def nbytes(self) -> int:
        return 0


class PcmTrack(Track):
    """An uncompressed WAV, AIFF, SPHERE, W64 or AU file."""

    def __init__(self, data: Data, header: _Header) -> None:
        self._data, self._header = data, header
        self.rate, self.channels, self.length = header.rate, header.channels, header.length

    @classmethod
    def open(cls, data: Data) -> PcmTrack | None:
        """Opens an uncompressed file. Returns None for any other file."""
        header = remembered(data, "pcm", lambda: _read_header(data))
        return None if header is None else cls(data, header)

    def read(self, spans: Sequence[Span]) -> list[Samples]:
        return [self._samples(self._bytes_of(span)).reshape(-1, self.channels).T for span in spans]

    def fetch(self, span: Span) -> None:
        self._bytes_of(span)

    def _bytes_of(self, span: Span) -> memoryview:
        subtype = self._header.subtype
        width = _CONVERTED.get(subtype) or np.dtype(_DTYPES[subtype]).itemsize
        start, stop = (self._header.offset + sample * width * self.channels for sample in span)
        if stop > len(self._data):
            raise truncated_error()
        return self._data[start:stop]

    def _samples(self, data: memoryview) -> Samples:
        subtype, is_big_endian = self._header.subtype, self._header.is_big_endian
        if subtype in _DTYPES:
            stored = np.frombuffer(data, "<>"[is_big_endian] + _DTYPES[subtype])
            return np.require(stored, _DTYPES[subtype], "A")
        coding = {"format": "RAW", "subtype": subtype, "endian": ("LITTLE", "BIG")[is_big_endian]}
        return require("soundfile", "media").read(
            MemoryFile(data), dtype="float32", samplerate=self.rate, channels=1, **coding
        )[0]


def _read_header(data: Data) -> _Header | None:
    if bytes(data[8:12]) in (b"WAVE", b"AIFF", b"AIFC"):
        declared_size = int.from_bytes(data[4:8], "little" if bytes(data[:4]) == b"RIFF" else "big")
        # Some writers count the 8 bytes before the size, or a padding byte that they left out.
        if len(data) + 1 < declared_size < UNKNOWN_LENGTH:
            raise truncated_error()
    elif bytes(data[:4]) not in _OTHER_MAGICS or is_truncated(data):
        return None
    soundfile, stream = require("soundfile", "media"), MemoryFile(data)
    try:
        with soundfile.SoundFile(stream) as file:
            if file.subtype not in _DTYPES | _CONVERTED or not file.frames:
                return None
            file.seek(0)
            is_big_endian = file.endian == "BIG" or (
                file.endian == "FILE" and file.format in _BIG_ENDIAN_FORMATS
            )
            sizes = file.samplerate, file.channels, file.frames
            return _Header(*sizes, stream.tell(), file.subtype, is_big_endian)
    except soundfile.SoundFileError:
        return None
