"""Reads segments of compressed audio through an index of its packets.

Only a scan of all the packets says exactly at which sample each one starts. So a file is scanned
once, and later segments read just their own packets. An MP4 file needs no scan, as it lists them.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, offsets_of
from stoker.features.audio import concatenated
from stoker.features.audio.ffmpeg import AudioStream, SeekableTrack, SeekError
from stoker.features.audio.tracks import Span
from stoker.features.containers import is_indexed_container, pyav
from stoker.features.on_demand import Data, LazyBytes, remembered, reporting

_OGG_HEADER_BYTES = 27
# FFmpeg gives the position of a Matroska block, whose own header takes at most this many bytes.
_MAX_BLOCK_HEADER_BYTES = 16
# Packets are read in groups of this many.
_GROUP = 128
# About what FFmpeg holds for an open MP4 file, and for each of its packets.
_MP4_BYTES, _MP4_PACKET_BYTES = 256 << 10, 48
# A scan holds its file in memory several times over, so only a few run at once.
_MAX_SCANS = 4
_scans = threading.Semaphore(_MAX_SCANS)
# A child process lacks the threads that would release it.
os.register_at_fork(after_in_child=lambda: _scans.release(_MAX_SCANS))


class _Runs(NamedTuple):
    """Locates packets as ranges of the payload, which is the file without its container's bytes."""

    positions: NDArray[Any]  # Where each packet starts in the payload, and where the last ends.
    run_positions: NDArray[Any]  # The same for each run of the payload that is unbroken on disk.
    run_offsets: NDArray[Any]  # Where each run starts in the file.

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)

    def size(self, number: int) -> int:
        return int(self.positions[number + 1] - self.positions[number])

    def read(self, data: Data, first: int, stop: int) -> list[memoryview]:
        bounds = self.positions[first : stop + 1]
        low, high = np.searchsorted(self.run_positions, [bounds[0], bounds[-1] - 1], "right") - 1
        starts = self.run_positions[low : high + 2].astype(np.int64)
        edges = np.clip(starts, bounds[0], bounds[-1])
        offsets = self.run_offsets[low : high + 1].astype(np.int64) + (edges - starts)[:-1]
        runs = zip(offsets.tolist(), np.diff(edges).tolist(), strict=True)
        payload = memoryview(b"".join(data[offset : offset + size] for offset, size in runs))
        cuts = (bounds - bounds[0]).tolist()
        return [payload[start:end] for start, end in pairwise(cuts)]


class _Mp4Table(NamedTuple):
    """Locates packets by the table that FFmpeg has read. Its container is not used otherwise."""

    audio: AudioStream

    @property
    def nbytes(self) -> int:
        packets = sum(len(stream.index_entries) for stream in self.audio.container.streams)
        return _MP4_BYTES + _MP4_PACKET_BYTES * packets

    def size(self, number: int) -> int:
        return self.audio.stream.index_entries[number].size

    def read(self, data: Data, first: int, stop: int) -> list[memoryview]:
        entries = self.audio.stream.index_entries[first:stop]
        return [data[entry.pos : entry.pos + entry.size] for entry in entries]


@dataclass(frozen=True)
class _Index:
    """What a `SeekableTrack` has learnt of a file, without the file's packets."""

    rate: int
    channels: int
    length: int
    start: float
    stream_index: int
    codec: str
    extradata: bytes | None
    layout: str
    starts: NDArray[Any]  # The first sample of each packet, and the end of the last.
    first_tail_packet: int
    packets: _Runs | _Mp4Table

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.packets.nbytes


class IndexedTrack(SeekableTrack):
    """A `SeekableTrack` that reads packets by an index, and gives them to a decoder of its own."""

    def __init__(self, data: Data, index: _Index, exact: bool) -> None:
        self._data, self._exact, self._located = data, exact, index.packets
        self.rate, self.channels = index.rate, index.channels
        self.length, self.start = index.length, index.start
        self._starts, self._first_tail_packet = index.starts, index.first_tail_packet
        self._stream_index = index.stream_index
        self._codec = codec = pyav().CodecContext.create(index.codec, "r")
        codec.sample_rate, codec.layout, codec.thread_count = index.rate, index.layout, 1
        if index.extradata:
            codec.extradata = index.extradata
        codec.open()

    @classmethod
    def open(
        cls, data: LazyBytes, stream: int | None, exact: bool, use_timestamps: bool
    ) -> IndexedTrack | None:
        """Opens an MP3, AAC, Vorbis or Opus track. Returns None if it must be decoded whole."""

        def build() -> _Index | None:
            scanned = LazyBytes(data.file)  # An `_Mp4Table` keeps this alive.
            with _scans, reporting(scanned), suppress(SeekError):
                index = cls._build_index(scanned, stream, use_timestamps)
                scanned.release()
                return index
            return None

        index = remembered(data, ("packets", stream, use_timestamps), build)
        return None if index is None else cls(data, index, exact)

    @staticmethod
    def _build_index(lazy: LazyBytes, stream: int | None, use_timestamps: bool) -> _Index | None:
        data = lazy if is_indexed_container(lazy) else lazy[:]
        parts = concatenated.split(data)
        audio = AudioStream.open(data, stream) if len(parts[0]) == len(data) else None
        if audio is None or not audio.is_seekable:
            return None
        track, codec = SeekableTrack(data, audio, True, use_timestamps), audio.codec
        starts, tail = track._starts, track._first_tail_packet
        located: _Runs | _Mp4Table
        if track._has_index:
            # A fragmented file lists all its packets only now that it has been read to the end.
            added = np.arange(1, len(audio.stream.index_entries) - len(starts) + 2)
            starts = np.append(starts, starts[-1] + added * (starts[-1] - starts[-2]))
            located, tail = _Mp4Table(audio), tail + len(added)
        else:
            located = _locate(data, track._packets)
        form = track.rate, track.channels, track.length, track.start, audio.stream.index
        decoder = codec.name, codec.extradata, codec.layout.name
        return _Index(*form, *decoder, _narrow(starts), tail, located)

    def fetch(self, span: Span) -> None:
        first = self._warm_up_start(self._packet_at(span[0]))
        self._located.read(self._data, first, self._packet_at(span[1] - 1) + 1)

    def _packet_size(self, number: int) -> int:
        return self._located.size(number)

    def _packets_from(self, number: int) -> Iterator[Any]:
        count, packet = len(self._starts) - 1, pyav().Packet
        for first in range(number, count, _GROUP):
            for content in self._located.read(self._data, first, min(first + _GROUP, count)):
                # A packet that FFmpeg allocates has the padding that its decoders read into.
                (padded := packet(len(content))).update(content)
                yield padded


def _locate(data: Data, packets: list[Any]) -> _Runs:
    """Finds the packets' bytes in their file, or raises `SeekError`."""
    sizes = np.array([packet.size for packet in packets])
    if bytes(data[:4]) == b"OggS":
        offsets, lengths = _ogg_payloads(data)
    else:
        offsets, lengths = np.array([_offset_of(packet, data) for packet in packets]), sizes
    # The payload of an Ogg stream starts with its headers.
    positions = offsets_of(sizes) + (lengths.sum() - sizes.sum())
    is_break = np.append(True, offsets[1:] != (offsets + lengths)[:-1])
    run_positions = offsets_of(lengths)[np.append(is_break, True)]
    runs = _Runs(_narrow(positions), _narrow(run_positions), _narrow(offsets[is_break]))
    if bytes(data[:4]) == b"OggS" and (
        positions[0] < 0 or b"".join(runs.read(data, 0, len(packets))) != b"".join(packets)
    ):
        raise SeekError
    return runs


def _offset_of(packet: Any, data: Data) -> int:
    start = packet.pos or 0
    nearby = bytes(data[start : start + _MAX_BLOCK_HEADER_BYTES + packet.size])
    if (distance := nearby.find(packet)) < 0:
        raise SeekError
    return start + distance


def _ogg_payloads(data: Data) -> tuple[Ints, Ints]:
    """Returns the offset and the size of the content of each page of the file's first stream."""
    pages, offset, serial = [], 0, bytes(data[14:18])
    while len(head := bytes(data[offset : offset + _OGG_HEADER_BYTES])) == _OGG_HEADER_BYTES:
        if not head.startswith(b"OggS"):
            break
        # The header ends with the number of segments, whose sizes follow it.
        start = offset + _OGG_HEADER_BYTES + head[-1]
        offset = start + sum(data[offset + _OGG_HEADER_BYTES : start])
        if head[14:18] == serial and offset > start:
            pages.append((start, offset - start))
    offsets, sizes = np.array(pages, np.int64).reshape(-1, 2).T
    return offsets, sizes


def _narrow(values: Ints) -> NDArray[Any]:
    """Converts ascending values to 32 bits, if they fit."""
    return values.astype(np.int32) if values.max(initial=0) < 2**31 else values
