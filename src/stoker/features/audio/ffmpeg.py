"""Compressed tracks, through FFmpeg.

Timestamps do not say exactly which sample a packet starts at: Matroska rounds them, MP3 has none,
and MP4 may have gaps. So places come from counting samples, and each decoded frame is held against
that count. Where it disagrees, or a codec's state depends on all that came before, the track is
decoded from its start.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from stoker.columns import Ints, offsets_of
from stoker.features.audio import joins
from stoker.features.audio.frames import Frames, collect
from stoker.features.audio.tracks import Samples, Span, Track
from stoker.features.audio.whole import Limits, decode_whole, lateness
from stoker.features.containers import close_with, is_mp4, main_stream, open_container

# Packets to decode and discard after a jump. AAC and Vorbis overlap one packet with the next. MP3
# may keep a frame's bits up to 511 bytes earlier. Opus halves its error with each packet.
_WARM_UP = {"aac": 2, "vorbis": 2, "mp3float": 4, "opus": 40}
_MP3_RESERVOIR, _MP3_HEADER = 511, 38
_VORBIS_LENGTHS = [(1 << a) + (1 << b) for a in range(4, 12) for b in range(4, 12)]
# Packets decoded at the start to learn the encoder's delay.
_HEAD = 8


class _NoJumpError(Exception):
    """A jump does not give what a decode from the start would."""


class Sound:
    """A file's audio stream, ready to be decoded from its start."""

    def __init__(self, container: Any, stream: Any) -> None:
        self.container, self.stream, self.codec = container, stream, stream.codec_context
        close_with(self, container)
        if self.codec.name == "flac":
            self.codec.options = {"err_detect": "crccheck+explode"}

    @classmethod
    def open(cls, data: memoryview, index: int | None) -> Sound | None:
        container = open_container(data, probe=False)
        stream = main_stream(container, "audio", index)
        return None if stream is None else cls(container, stream)

    def packets(self) -> Iterator[Any]:
        return (packet for packet in self.container.demux(self.stream) if packet.size)

    def frames(self) -> Frames:
        position, mpeg = 0, self.codec.name in ("mp2", "mp3float")
        for packet in chain(self.packets(), [None]):
            for frame in self.codec.decode(packet):
                if mpeg:  # These decoders label each frame with the rate of the one before it.
                    frame.sample_rate = self.codec.sample_rate
                yield position, frame
                position += frame.samples


def open_track(
    data: memoryview, index: int | None, *, whole: bool, exact: bool, on_clock: bool, limits: Limits
) -> Track | None:
    """The file's sound, if it has any. `whole` says that all of it is going to be read.

    With `on_clock`, samples lie where the timestamps put them, as the sound of a video must.
    """
    data, *others = joins.parts(data)
    sound = Sound.open(data, index)
    if sound is None:
        return None
    if others:
        sounds = chain([sound], filter(None, (Sound.open(part, index) for part in others)))
        return decode_whole((frame for one in sounds for _, frame in one.frames()), False, limits)
    if not whole and sound.codec.name in _WARM_UP:
        try:
            return CountedTrack(data, sound, exact, on_clock)
        except _NoJumpError:
            sound = _again(data, sound)
    return decode_whole((frame for _, frame in sound.frames()), on_clock, limits)


class CountedTrack(Track):
    """MP3, AAC, Vorbis and Opus. Packet k yields the samples from `_starts[k]` on."""

    def __init__(self, data: memoryview, sound: Sound, exact: bool, on_clock: bool) -> None:
        self._data, self._sound, self._exact = data, sound, exact
        codec, stream = sound.codec, sound.stream
        # MP4 lists its packets, so that they need not be read to be counted.
        self._listed = codec.name == "aac" and is_mp4(sound.container)
        self._packets = list(islice(sound.packets(), _HEAD if self._listed else None))
        count = len(stream.index_entries) if self._listed else len(self._packets)
        head = [codec.decode(packet) for packet in self._packets[:_HEAD]]
        if count <= 2 * _HEAD or len(head) < _HEAD or not (head[-2] and head[-1]):
            raise _NoJumpError
        if not self._listed and _changes(self._packets, codec.name):
            raise _NoJumpError
        first = next(chain.from_iterable(head))
        self.rate, self.channels = first.sample_rate, first.layout.nb_channels
        self.start = first.time or 0.0
        lengths = self._lengths(count, head[-1][0].samples)
        heard = [sum(frame.samples for frame in frames) for frames in head]
        if heard[-1] != lengths[_HEAD - 1]:
            raise _NoJumpError
        lengths[:_HEAD] = heard
        self._starts = offsets_of(lengths)
        # The encoder's padding is cut from the last packets.
        self._tail = count - _HEAD
        self.length = 0
        for at, frame in self._frames(self._tail - 1):
            self.length = at + frame.samples
            if on_clock and lateness(frame, self.start + at / self.rate):
                raise _NoJumpError

    def _lengths(self, count: int, usual: int) -> Ints:
        if self._sound.codec.name in ("aac", "mp3float"):
            return np.full(count, usual)
        lengths = np.array([packet.duration or 0 for packet in self._packets])
        scale = self._sound.stream.time_base * self.rate
        if self._sound.codec.name == "opus":
            return lengths * scale.numerator // scale.denominator
        # Where Vorbis changes its block size, FFmpeg misstates a packet's start but not its end.
        lengths[1:] = np.diff(lengths + [packet.pts or 0 for packet in self._packets])
        if scale != 1 or not np.isin(lengths[_HEAD:-_HEAD], _VORBIS_LENGTHS).all():
            raise _NoJumpError
        return lengths

    def read(self, spans: Sequence[Span]) -> list[Samples]:
        try:
            return [self._read(span) for span in spans]
        except _NoJumpError:
            return collect(_again(self._data, self._sound).frames(), spans)

    def _read(self, span: Span) -> Samples:
        first = min(int(np.searchsorted(self._starts, span[0], "right")) - 1, self._tail)
        if first < _HEAD + _WARM_UP[self._sound.codec.name]:
            return collect(_again(self._data, self._sound).frames(), [span])[0]
        (samples,) = collect(self._frames(first), [span])
        if self._exact and self._needs_history(first, span, samples):
            raise _NoJumpError
        return samples

    def _needs_history(self, first: int, span: Span, samples: Samples) -> bool:
        """Whether these samples depend on more of the track than the warm-up."""
        codec = self._sound.codec
        if codec.name == "opus":
            # The speech coder, which a first byte under 128 selects, never quite forgets.
            stop = int(np.searchsorted(self._starts, span[1]))
            used = self._packets[self._warm_up_from(first) : stop]
            return any(memoryview(packet)[0] < 128 for packet in used)
        if codec.name != "aac":
            return False
        # AAC may code a band as noise, which comes from a generator that runs through the whole
        # track. If this stretch draws on it, a second decode comes out differently.
        return codec.profile != "LC" or not np.array_equal(
            samples, collect(self._frames(first), [span])[0]
        )

    def _frames(self, first: int) -> Frames:
        """The frames of the packets from number `first` on."""
        codec, begin = self._sound.codec, self._warm_up_from(first)
        position = int(self._starts[first])
        for number, packet in enumerate(chain(self._packets_from(begin), [None]), begin):
            frames = codec.decode(packet)
            if number < first:
                continue
            if number <= self._tail and position != self._starts[number]:
                raise _NoJumpError
            for frame in frames:
                yield position, frame
                position += frame.samples

    def _warm_up_from(self, first: int) -> int:
        name = self._sound.codec.name
        begin = max(first - _WARM_UP[name], 0)
        wanted = _MP3_RESERVOIR if name == "mp3float" else 0
        while wanted > 0 and begin:
            begin -= 1
            wanted -= self._packets[begin].size - _MP3_HEADER
        return begin

    def _packets_from(self, number: int) -> Iterable[Any]:
        sound = self._sound
        sound.codec.flush_buffers()
        if not self._listed:
            return islice(self._packets, number, None)
        entry = sound.stream.index_entries[number]
        place = entry.pos
        sound.container.seek(entry.timestamp, stream=sound.stream, any_frame=True)
        packets = sound.packets()
        for packet in islice(packets, _HEAD):
            if packet.pos == place:
                return chain([packet], packets)
        raise _NoJumpError


def _changes(packets: list[Any], codec: str) -> bool:
    """Whether the headers of MP3 or ADTS frames state more than one rate or count of channels."""
    if codec not in ("mp3float", "aac"):
        return False
    heads = {bytes(memoryview(packet)[:4]) for packet in [*packets[::_HEAD], packets[-1]]}
    words = [int.from_bytes(head) for head in heads]
    if codec == "aac":
        return len({word & 0x3DC0 for word in words if word >> 20 == 0xFFF}) > 1
    return len({(word & 0x180C00, word & 0xC0 == 0xC0) for word in words}) > 1


def _again(data: memoryview, used: Sound) -> Sound:
    sound = Sound.open(data, used.stream.index)
    assert sound is not None
    return sound
