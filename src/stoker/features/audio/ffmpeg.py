"""Decodes compressed audio with FFmpeg, and seeks in it to the exact sample.

Timestamps do not say exactly at which sample a packet starts: Matroska rounds them, MP3 has none,
and MP4 may have gaps. So positions come from counting samples, and each decoded frame is checked
against that count. If they disagree, or if the codec's state depends on everything before it, the
track is decoded from its start.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from stoker.columns import Ints, offsets_of
from stoker.features.audio import concatenated
from stoker.features.audio.frames import Frames, read_spans
from stoker.features.audio.full_decode import Limits, decode_all, timestamp_gap
from stoker.features.audio.tracks import Samples, Span, Track
from stoker.features.containers import close_with, is_mp4, open_container, select_stream
from stoker.features.on_demand import Data

# The number of packets to decode and discard after a seek. AAC and Vorbis overlap each packet with
# the next. MP3 may store a frame's bits up to 511 bytes earlier (the bit reservoir). Opus halves
# its error with each packet.
_WARM_UP_PACKETS = {"aac": 2, "vorbis": 2, "mp3float": 4, "opus": 40}
_MP3_RESERVOIR = 511
# The maximum size in bytes of a frame's header, checksum and side information together.
_MP3_HEADER = 38
# A Vorbis packet decodes to a quarter of its block size plus a quarter of the previous one.
_VORBIS_LENGTHS = [(1 << a) + (1 << b) for a in range(4, 12) for b in range(4, 12)]
# The number of packets that are decoded at the start to learn the encoder's delay.
_HEAD_PACKETS = 8


class SeekError(Exception):
    """Seeking would not give the same samples as decoding from the start."""


class AudioStream:
    """A file's audio stream, ready to be decoded from its start."""

    def __init__(self, container: Any, stream: Any) -> None:
        self.container, self.stream, self.codec = container, stream, stream.codec_context
        close_with(self, container)
        if self.codec.name == "flac":
            self.codec.options = {"err_detect": "crccheck+explode"}

    @classmethod
    def open(cls, data: Data, index: int | None) -> AudioStream | None:
        container = open_container(data, probe=False)
        stream = select_stream(container, "audio", index)
        return None if stream is None else cls(container, stream)

    @property
    def is_seekable(self) -> bool:
        """Whether `SeekableTrack` supports the codec."""
        return self.codec.name in _WARM_UP_PACKETS

    def packets(self) -> Iterator[Any]:
        return (packet for packet in self.container.demux(self.stream) if packet.size)

    def frames(self) -> Frames:
        position, is_mpeg = 0, self.codec.name in ("mp2", "mp3float")
        for packet in chain(self.packets(), [None]):
            for frame in self.codec.decode(packet):
                if is_mpeg:  # These decoders label each frame with the rate of the one before it.
                    frame.sample_rate = self.codec.sample_rate
                yield position, frame
                position += frame.samples


def open_track(
    data: Data,
    index: int | None,
    *,
    read_all: bool,
    exact: bool,
    use_timestamps: bool,
    limits: Limits,
) -> Track | None:
    """Opens the file's audio track, or returns None if it has none.

    `read_all` says that the whole track will be read, so that seeking is not worth preparing. With
    `use_timestamps`, samples are placed by their timestamps, which keeps them in sync with video.
    """
    data, *later_files = concatenated.split(data)
    audio = AudioStream.open(data, index)
    if audio is None:
        return None
    if later_files:
        streams = chain(
            [audio], filter(None, (AudioStream.open(part, index) for part in later_files))
        )
        return decode_all(
            (frame for stream in streams for _, frame in stream.frames()), False, limits
        )
    if not read_all and audio.is_seekable:
        try:
            return SeekableTrack(data, audio, exact, use_timestamps)
        except SeekError:
            audio = _reopen(data, audio.stream.index)
    return decode_all((frame for _, frame in audio.frames()), use_timestamps, limits)


class SeekableTrack(Track):
    """An MP3, AAC, Vorbis or Opus track. Packet k decodes to the samples from `_starts[k]` on."""

    def __init__(self, data: Data, audio: AudioStream, exact: bool, use_timestamps: bool) -> None:
        self._data, self._audio, self._exact = data, audio, exact
        codec, stream = audio.codec, audio.stream
        self._codec, self._stream_index = codec, stream.index
        # MP4 has an index of its packets, so they can be counted without being read.
        self._has_index = codec.name == "aac" and is_mp4(audio.container)
        self._packets = list(islice(audio.packets(), _HEAD_PACKETS if self._has_index else None))
        packet_count = len(stream.index_entries) if self._has_index else len(self._packets)
        head_frames = [codec.decode(packet) for packet in self._packets[:_HEAD_PACKETS]]
        if (
            packet_count <= 2 * _HEAD_PACKETS
            or len(head_frames) < _HEAD_PACKETS
            or not (head_frames[-2] and head_frames[-1])
        ):
            raise SeekError
        if not self._has_index and _format_changes(self._packets, codec.name):
            raise SeekError
        first_frame = next(chain.from_iterable(head_frames))
        self.rate, self.channels = first_frame.sample_rate, first_frame.layout.nb_channels
        self.start = first_frame.time or 0.0
        lengths = self._lengths(packet_count, head_frames[-1][0].samples)
        head_lengths = [sum(frame.samples for frame in frames) for frames in head_frames]
        if head_lengths[-1] != lengths[_HEAD_PACKETS - 1]:
            raise SeekError
        lengths[:_HEAD_PACKETS] = head_lengths
        self._starts = offsets_of(lengths)
        # The decoder removes the encoder's padding from the last packets, so their lengths are
        # known only after decoding.
        self._first_tail_packet = packet_count - _HEAD_PACKETS
        self.length = 0
        for position, frame in self._frames(self._first_tail_packet - 1):
            self.length = position + frame.samples
            if use_timestamps and timestamp_gap(frame, self.start + position / self.rate):
                raise SeekError

    def _lengths(self, packet_count: int, frame_length: int) -> Ints:
        """Returns the number of samples in each packet, without decoding."""
        if self._codec.name in ("aac", "mp3float"):
            return np.full(packet_count, frame_length)
        lengths = np.array([packet.duration or 0 for packet in self._packets])
        samples_per_tick = self._audio.stream.time_base * self.rate
        if self._codec.name == "opus":
            return lengths * samples_per_tick.numerator // samples_per_tick.denominator
        # Where Vorbis changes its block size, FFmpeg misstates a packet's start but not its end.
        lengths[1:] = np.diff(lengths + [packet.pts or 0 for packet in self._packets])
        if (
            samples_per_tick != 1
            or not np.isin(lengths[_HEAD_PACKETS:-_HEAD_PACKETS], _VORBIS_LENGTHS).all()
        ):
            raise SeekError
        return lengths

    def read(self, spans: Sequence[Span]) -> list[Samples]:
        try:
            return [self._read(span) for span in spans]
        except SeekError:
            return read_spans(_reopen(self._data, self._stream_index).frames(), spans)

    def _read(self, span: Span) -> Samples:
        first_packet = min(self._packet_at(span[0]), self._first_tail_packet)
        if first_packet < _HEAD_PACKETS + _WARM_UP_PACKETS[self._codec.name]:
            return read_spans(_reopen(self._data, self._stream_index).frames(), [span])[0]
        (samples,) = read_spans(self._frames(first_packet), [span])
        if self._exact and self._needs_history(first_packet, span, samples):
            raise SeekError
        return samples

    def _packet_at(self, sample: int) -> int:
        """Returns the number of the packet that holds a sample."""
        return min(bisect_right(self._starts, sample), len(self._starts) - 1) - 1

    def _needs_history(self, first_packet: int, span: Span, samples: Samples) -> bool:
        """Whether these samples depend on packets before the warm-up."""
        codec = self._codec
        if codec.name == "opus":
            # A first byte under 128 selects the speech coder, whose state never fully converges.
            stop = self._packet_at(span[1] - 1) + 1
            start = self._warm_up_start(first_packet)
            packets = islice(self._packets_from(start), stop - start)
            return any(memoryview(packet)[0] < 128 for packet in packets)
        if codec.name != "aac":
            return False
        # AAC may replace a band with noise, from a random generator whose state runs through the
        # whole track. If this span uses that generator, decoding it a second time gives different
        # samples.
        return codec.profile != "LC" or not np.array_equal(
            samples, read_spans(self._frames(first_packet), [span])[0]
        )

    def _frames(self, first_packet: int) -> Frames:
        """Yields the frames of the packets from number `first_packet` on."""
        codec, warm_up_start = self._codec, self._warm_up_start(first_packet)
        position = int(self._starts[first_packet])
        codec.flush_buffers()
        for number, packet in enumerate(
            chain(self._packets_from(warm_up_start), [None]), warm_up_start
        ):
            frames = codec.decode(packet)
            if number < first_packet:
                continue
            if number <= self._first_tail_packet and position != self._starts[number]:
                raise SeekError
            for frame in frames:
                yield position, frame
                position += frame.samples

    def _warm_up_start(self, first_packet: int) -> int:
        """Returns the packet at which decoding must begin for `first_packet` to be exact."""
        name = self._codec.name
        start = max(first_packet - _WARM_UP_PACKETS[name], 0)
        reservoir_bytes = _MP3_RESERVOIR if name == "mp3float" else 0
        while reservoir_bytes > 0 and start:
            start -= 1
            reservoir_bytes -= self._packet_size(start) - _MP3_HEADER
        return start

    def _packet_size(self, number: int) -> int:
        return self._packets[number].size

    def _packets_from(self, number: int) -> Iterable[Any]:
        """Returns the packets from this number on."""
        audio = self._audio
        if not self._has_index:
            return islice(self._packets, number, None)
        entry = audio.stream.index_entries[number]
        offset = entry.pos
        audio.container.seek(entry.timestamp, stream=audio.stream, any_frame=True)
        packets = audio.packets()
        for packet in islice(packets, _HEAD_PACKETS):
            if packet.pos == offset:
                return chain([packet], packets)
        raise SeekError


def _format_changes(packets: list[Any], codec: str) -> bool:
    """Whether the MP3 or ADTS frame headers have more than one rate or channel count."""
    if codec not in ("mp3float", "aac"):
        return False
    headers = {bytes(memoryview(packet)[:4]) for packet in [*packets[::_HEAD_PACKETS], packets[-1]]}
    words = [int.from_bytes(header) for header in headers]
    if codec == "aac":
        # An ADTS header starts with 12 one bits. 0x3DC0 selects its sample rate and channels.
        return len({word & 0x3DC0 for word in words if word >> 20 == 0xFFF}) > 1
    # 0x180C00 selects the MPEG version and the sample rate. A channel mode of 0xC0 means mono.
    return len({(word & 0x180C00, word & 0xC0 == 0xC0) for word in words}) > 1


def _reopen(data: Data, index: int) -> AudioStream:
    audio = AudioStream.open(data, index)
    assert audio is not None
    return audio
