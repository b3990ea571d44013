"""A video's frames with random access, numbered as a decode from the start numbers them.

The packets are listed first, which decodes nothing. If each of them plainly is one frame, a frame's
number is the rank of its timestamp, and decoding starts at the last keyframe before it. Any other
file is decoded once to see which frames it has.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints
from stoker.errors import DataError
from stoker.features.containers import (
    check_duration,
    close_with,
    cut_short,
    is_mp4,
    main_stream,
    open_container,
    pyav,
)
from stoker.features.video import parameter_sets

_ONE_FRAME_A_PACKET = ("h264", "hevc", "vp9", "libdav1d")
# Frames from the counting decode are kept up to this many pixels, to spare a second one.
_KEPT_PIXELS = 1 << 27
_MAX_REORDER = 16
_USUAL_RATE = 25


class NoVideoError(DataError):
    def __init__(self) -> None:
        super().__init__("it has no video. Decode it with stoker.Audio(), or leave it out")


class Reel:
    # When each frame appears, in seconds on the file's clock, and when the last one ends.
    times: NDArray[np.float64]
    end: float
    # Whether all frames are known to have the same size.
    one_size: bool

    def __init__(
        self, data: memoryview, max_pixels: int, max_duration: float, stream: int | None = None
    ) -> None:
        self._data, self._max_pixels, self._stream_index = data, max_pixels, stream
        self._open(probe=False)
        self._packets = [packet for packet in self._container.demux(self._stream) if packet.size]
        if not self._packets or self._packets[-1].is_corrupt:
            raise cut_short()
        self._kept: list[Any] = []
        self._keys = np.flatnonzero([packet.is_keyframe for packet in self._packets])
        self._indexed = self._read_keyframes() and self._index()
        if not self._indexed:
            self._count(max_duration)
        check_duration(self.end - self.times[0], max_duration)

    def __len__(self) -> int:
        return len(self.times)

    @cached_property
    def first(self) -> Any:
        """Frame 0."""
        ((_, frame),) = self.frames(np.zeros(1, np.int64))
        return frame

    @property
    def fps(self) -> float:
        """The average rate."""
        return len(self) / (self.end - float(self.times[0]))

    @property
    def stated_fps(self) -> float:
        return float(self._stream.average_rate or 0)

    @property
    def stated_sample_rate(self) -> int:
        sound = self._container.streams.best("audio")
        return (
            0 if sound is None or sound.codec_context is None else sound.codec_context.sample_rate
        )

    def _open(self, probe: bool, strict: bool = True) -> None:
        self._container = open_container(self._data, probe)
        close_with(self, self._container)
        self._stream = main_stream(self._container, "video", self._stream_index)
        if self._stream is None:
            raise NoVideoError
        self.codec = self._stream.codec_context
        self._check_size(self.codec)
        # Without "explode", FFmpeg paints over damage. It holds `max_pixels` against padded sizes.
        limit = min(2 * self._max_pixels + (1 << 16), 2**31 - 1)
        self.codec.options = {"err_detect": "explode" if strict else "0", "max_pixels": str(limit)}

    def _check_size(self, picture: Any) -> None:
        if picture.width * picture.height > self._max_pixels:
            raise DataError(
                f"a frame of {picture.width} x {picture.height} pixels is past the limit of "
                f"{self._max_pixels:,}. Raise it with stoker.Video(max_pixels=...)"
            )

    def _read_keyframes(self) -> bool:
        """Notes what the keyframes state, and returns whether decoding can start at each."""
        packets = [self._packets[number] for number in self._keys.tolist()]
        keyframes = parameter_sets.describe(packets, self.codec)
        sets = {keyframe.sequence_sets for keyframe in keyframes}
        header = self.codec.extradata or b""
        same = len(sets) == 1 or all(one in header for one in chain.from_iterable(sets))
        new_header = any(packet.has_sidedata("new_extradata") for packet in packets)
        self.one_size = bool(keyframes) and same and not new_header
        self._closed = all(keyframe.closed for keyframe in keyframes)
        if not packets or self._keys[0] or new_header:
            return False
        # Parameters that change must come again with each keyframe.
        return not keyframes or (keyframes[0].closed and (same or all(sets)))

    def _index(self) -> bool:
        packets, container = self._packets, self._container
        stamps = [packet.pts for packet in packets]
        timed = is_mp4(container) or container.format.name.startswith("matroska")
        plain = self.codec.name in _ONE_FRAME_A_PACKET or len(self._keys) == len(packets)
        if not (timed and plain) or None in stamps or len(set(stamps)) < len(stamps):
            return False
        self._stamps = np.array(stamps, np.int64)
        shown = np.flatnonzero([not packet.is_discard for packet in packets])
        # The packet of each frame.
        self._order = shown[np.argsort(self._stamps[shown])]
        if not len(shown) or self._stamps[self._order[0]] < stamps[0]:
            return False  # Those frames refer to ones that were cut away.
        if (np.diff(self._stamps[self._keys]) < 0).any():
            return False
        if self.codec.name == "h264":
            # Not told how far frames are out of order, the decoder drops some as it finds out.
            depth = (np.arange(len(stamps)) - np.argsort(np.argsort(self._stamps))).max()
            self.codec.reorder_depth = min(int(depth), _MAX_REORDER)
        self._set_times(self._stamps[self._order], packets[self._order[-1]].duration)
        return True

    def _count(self, max_duration: float) -> None:
        stamps, sizes, pixels, duration = [], set(), 0, None
        for frame in self._from_start():
            stamps.append(frame.pts)
            sizes.add((frame.width, frame.height))
            duration, pixels = frame.duration, pixels + frame.width * frame.height
            if pixels <= _KEPT_PIXELS:
                self._kept.append(frame)
            if stamps[0] is not None and frame.pts is not None:
                tick = float(self._stream.time_base)
                check_duration((frame.pts - stamps[0]) * tick, max_duration)
        if not stamps:
            raise DataError("it holds no frames. Leave it out")
        self.one_size = len(sizes) == 1
        if None in stamps:
            rate = float(self._stream.guessed_rate or _USUAL_RATE)
            self.times, self.end = np.arange(len(stamps)) / rate, len(stamps) / rate
        else:
            self._set_times(np.sort(stamps), duration)

    def _set_times(self, stamps: Ints, last_duration: int | None) -> None:
        tick = self._stream.time_base
        self.times = stamps * float(tick.numerator) / tick.denominator
        usual = float(self.times[-1] - self.times[0]) / max(len(stamps) - 1, 1)
        last = float(max(last_duration or 0, 0) * tick) or usual or 1 / _USUAL_RATE
        self.end = float(self.times[-1]) + last

    def frames(self, numbers: Ints) -> Iterator[tuple[int, Any]]:
        """Each of these distinct frames with its number, in any order."""
        wanted = set(numbers.tolist())
        if self._indexed:
            try:
                for number, frame in self._by_jumps(np.sort(numbers)):
                    self._check_size(frame)
                    wanted.discard(number)
                    yield number, frame
            except pyav().FFmpegError:
                pass  # Not every keyframe is a clean start. Real damage shows again below.
        if wanted:
            frames = self._kept if max(wanted) < len(self._kept) else self._from_start()
            for number, frame in enumerate(frames):
                if self._indexed and frame.pts != self._stamps[self._order[number]]:
                    break
                if number in wanted:
                    wanted.remove(number)
                    yield number, frame
                    if not wanted:
                        return
            raise DataError(f"frame {min(wanted)} is missing. Encode it again, or leave it out")

    def _from_start(self) -> Iterator[Any]:
        """All frames. A stream copy may begin with packets that need frames which were cut away.

        Those are passed over, as players do. In open groups of H.264 pictures, even sound frames
        name the missing ones, which FFmpeg's strict mode refuses. There, its mark on a frame that
        it painted over is what shows damage.
        """
        self._open(probe=True, strict=self._closed)
        key = int(self._keys[0]) if len(self._keys) else 0
        opening = self._packets[key].pts
        for number, packet in enumerate(self._container.demux(self._stream)):
            try:
                frames = packet.decode()
            except pyav().FFmpegError as error:
                early = None not in (packet.pts, opening) and packet.pts < opening
                leading = number < key or (early and number <= key + _MAX_REORDER)
                if not leading or isinstance(error, MemoryError):
                    raise
                continue
            for frame in frames:
                self._check_size(frame)
                if frame.is_corrupt and not self._closed:
                    raise DataError("a frame of it is damaged. Encode it again, or leave it out")
                yield frame

    def _by_jumps(self, numbers: Ints) -> Iterator[tuple[int, Any]]:
        codec, places = self.codec, self._order[numbers]
        wanted = dict(zip(self._stamps[places].tolist(), numbers.tolist(), strict=True))
        can_skip = self._can_skip()
        for first, last in self._runs(places):
            codec.flush_buffers()
            opening = self._packets[first].pts
            for packet in chain(self._packets[first : last + 1], [None]):
                if packet is not None and packet.pts < opening:
                    continue  # It follows the keyframe, but belongs to the group before.
                if can_skip and packet is not None:
                    codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                for frame in codec.decode(packet):
                    if frame.pts in wanted and not frame.is_corrupt:
                        yield wanted[frame.pts], frame

    def _runs(self, places: Ints) -> list[tuple[int, int]]:
        """The first and last packet of each stretch to decode, for the frames in these packets."""
        groups = np.searchsorted(self._stamps[self._keys], self._stamps[places], "right") - 1
        runs: list[tuple[int, int]] = []
        for first, last in sorted(zip(self._keys[groups].tolist(), places.tolist(), strict=True)):
            if runs and first <= runs[-1][1] + 1:
                runs[-1] = runs[-1][0], max(last, runs[-1][1])
            else:
                runs.append((first, last))
        return runs

    def _can_skip(self) -> bool:
        """Whether the frames that FFmpeg takes to be unreferenced really are."""
        if self.codec.name != "hevc":
            return self.codec.name == "h264"
        # With several temporal layers, a higher one may refer to them. The hvcC box has the count.
        box = self.codec.extradata or b""
        return len(box) > 21 and box[0] == 1 and box[21] >> 3 & 7 == 1
