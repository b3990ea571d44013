"""Reads a video's frames by number. Frame k is the k-th frame of a decode from the start.

The packets are listed first, without decoding. If each packet is known to hold one frame, a frame's
number is the rank of its timestamp, and decoding starts at the last keyframe before it. Any other
file is decoded once in full to count its frames.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, dropwhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints
from stoker.errors import DataError
from stoker.features.containers import (
    check_duration,
    close_with,
    open_container,
    pyav,
    select_stream,
    truncated_error,
)
from stoker.features.media import file_duration_limit
from stoker.features.on_demand import Data
from stoker.features.segments import Segment
from stoker.features.video import parameter_sets, selection
from stoker.features.video.window import MAX_REORDER, has_timestamps, read_window

# Decoders that return exactly one frame for each packet.
_ONE_FRAME_PER_PACKET = ("h264", "hevc", "vp9", "libdav1d")
# When a file is decoded to count its frames, up to this many pixels are cached to avoid a second
# decode.
_MAX_CACHED_PIXELS = 1 << 27
_DEFAULT_FPS = 25


class NoVideoError(DataError):
    """The file has no video stream."""

    def __init__(self) -> None:
        super().__init__("it has no video. Decode it with stoker.Audio(), or leave it out")


class FrameReader:
    """Random access to the decoded frames of one video stream, or of a segment of it."""

    # The time at which each frame appears, and at which the last one ends, in seconds.
    times: NDArray[np.float64]
    end: float
    # Whether all frames are known to have the same size.
    constant_size: bool

    def __init__(
        self,
        data: Data,
        max_pixels: int,
        max_duration: float,
        stream: int | None = None,
        segment: Segment | None = None,
    ) -> None:
        self._data, self._max_pixels, self._stream_index = data, max_pixels, stream
        self._cached_frames: list[Any] = []
        self._skipped = 0  # The number of indexed frames that come before the segment.
        self._indexed = self._is_window = segment is not None and self._index_window(segment)
        if not self._indexed:
            self._open(probe=False)
            self._indexed = self._index([p for p in self._container.demux(self._stream) if p.size])
            if not self._indexed:
                self._index_by_decoding(file_duration_limit(max_duration, segment is not None))
            if segment is not None:
                self._keep(segment, float(self.times[0]), reaches_end=True)
        check_duration(self.end - self.times[0], max_duration)

    def __len__(self) -> int:
        return len(self.times)

    @cached_property
    def first_frame(self) -> Any:
        ((_, frame),) = self.frames(np.zeros(1, np.int64))
        return frame

    @property
    def fps(self) -> float:
        """The average number of frames per second."""
        return len(self) / (self.end - float(self.times[0]))

    @property
    def stated_fps(self) -> float:
        """The frame rate in the file's header, or 0."""
        return float(self._stream.average_rate or 0)

    @property
    def stated_sample_rate(self) -> int:
        """The audio sample rate in the file's header, or 0."""
        audio = self._container.streams.best("audio")
        return (
            0 if audio is None or audio.codec_context is None else audio.codec_context.sample_rate
        )

    def _open(self, probe: bool, strict: bool = True) -> None:
        self._container = open_container(self._data, probe)
        close_with(self, self._container)
        self._stream = select_stream(self._container, "video", self._stream_index)
        if self._stream is None:
            raise NoVideoError
        self.codec = self._stream.codec_context
        self._check_size(self.codec)
        # FFmpeg checks `max_pixels` against padded frame sizes, so its limit has a margin.
        limit = min(2 * self._max_pixels + (1 << 16), 2**31 - 1)
        # Without "explode", FFmpeg conceals damage.
        self.codec.options = {"err_detect": "explode" if strict else "0", "max_pixels": str(limit)}

    def _check_size(self, frame: Any) -> None:
        if frame.width * frame.height > self._max_pixels:
            raise DataError(
                f"a frame of {frame.width} x {frame.height} pixels exceeds the limit of "
                f"{self._max_pixels:,}. Raise it with stoker.Video(max_pixels=...)"
            )

    def _index(self, packets: list[Any], after_seek: bool = False) -> bool:
        """Numbers the frames of these packets without decoding. Returns False if it cannot."""
        if not packets or packets[-1].is_corrupt:
            raise truncated_error()
        self._packets = packets
        self._keyframes = np.flatnonzero([packet.is_keyframe for packet in packets])
        return self._read_keyframes() and self._index_from_packets(after_seek)

    def _index_window(self, segment: Segment) -> bool:
        """Indexes only the packets of a segment. Returns False if that is not possible."""
        self._open(probe=False)
        window = read_window(self._container, self._stream, segment)
        if window is None or not self._index(window.packets, after_seek=True):
            return False
        self._keep(segment, window.origin, window.reaches_end)
        return True

    def _keep(self, segment: Segment, origin: float, reaches_end: bool) -> None:
        """Hides the frames outside a segment, whose times count from `origin`."""
        if reaches_end:
            segment.check(self.end - origin)
        first, stop = selection.frames_within(self.times, origin + segment.start, segment.duration)
        if stop < len(self.times):
            self.end = float(self.times[stop])
        self.times, self._skipped = self.times[first:stop], first

    def _read_keyframes(self) -> bool:
        """Parses the keyframes, and returns whether decoding can start at each of them."""
        packets = [self._packets[number] for number in self._keyframes.tolist()]
        keyframes = parameter_sets.parse_keyframes(packets, self.codec)
        sequence_sets = {keyframe.sequence_sets for keyframe in keyframes}
        header = self.codec.extradata or b""
        same_parameters = len(sequence_sets) == 1 or all(
            sps in header for sps in chain.from_iterable(sequence_sets)
        )
        header_changes = any(packet.has_sidedata("new_extradata") for packet in packets)
        self.constant_size = bool(keyframes) and same_parameters and not header_changes
        self._closed_gops = all(keyframe.closed for keyframe in keyframes)
        if not packets or self._keyframes[0] or header_changes:
            return False
        # If the parameter sets change, every keyframe must repeat them.
        return not keyframes or (keyframes[0].closed and (same_parameters or all(sequence_sets)))

    def _index_from_packets(self, after_seek: bool) -> bool:
        """Numbers the frames by their packets' timestamps. Returns False if that is unreliable."""
        packets = self._packets
        pts = [packet.pts for packet in packets]
        only_keyframes = len(self._keyframes) == len(packets)
        one_frame_each = only_keyframes or self.codec.name in _ONE_FRAME_PER_PACKET
        if not (has_timestamps(self._container) and one_frame_each):
            return False
        if None in pts or len(set(pts)) < len(pts):
            return False
        self._pts = np.array(pts, np.int64)
        shown = np.flatnonzero([not packet.is_discard for packet in packets])
        if after_seek:  # Frames that are shown before the keyframe belong to the previous GOP.
            shown = shown[self._pts[shown] >= pts[0]]
        self._packet_of_frame = shown[np.argsort(self._pts[shown])]
        if not len(shown) or self._pts[self._packet_of_frame[0]] < pts[0]:
            return False  # The first frames refer to frames that are not in the file.
        if (np.diff(self._pts[self._keyframes]) < 0).any():
            return False
        if self.codec.name == "h264":
            # Unless it is told the reorder depth, the decoder drops frames while it learns it.
            depth = (np.arange(len(pts)) - np.argsort(np.argsort(self._pts))).max()
            self.codec.reorder_depth = min(int(depth), MAX_REORDER)
        self._set_times(
            self._pts[self._packet_of_frame], packets[self._packet_of_frame[-1]].duration
        )
        return True

    def _index_by_decoding(self, max_duration: float) -> None:
        """Numbers the frames by decoding all of them."""
        pts, sizes, pixels, duration = [], set(), 0, None
        for frame in self._decode_from_start():
            pts.append(frame.pts)
            sizes.add((frame.width, frame.height))
            duration, pixels = frame.duration, pixels + frame.width * frame.height
            if pixels <= _MAX_CACHED_PIXELS:
                self._cached_frames.append(frame)
            if pts[0] is not None and frame.pts is not None:
                time_base = float(self._stream.time_base)
                check_duration((frame.pts - pts[0]) * time_base, max_duration)
        if not pts:
            raise DataError("it holds no frames. Leave it out")
        self.constant_size = len(sizes) == 1
        if None in pts:
            rate = float(self._stream.guessed_rate or _DEFAULT_FPS)
            self.times, self.end = np.arange(len(pts)) / rate, len(pts) / rate
        else:
            self._set_times(np.sort(pts), duration)

    def _set_times(self, pts: Ints, last_duration: int | None) -> None:
        time_base = self._stream.time_base
        self.times = pts * float(time_base.numerator) / time_base.denominator
        average_duration = float(self.times[-1] - self.times[0]) / max(len(pts) - 1, 1)
        last_seconds = (
            float(max(last_duration or 0, 0) * time_base) or average_duration or 1 / _DEFAULT_FPS
        )
        self.end = float(self.times[-1]) + last_seconds

    def frames(self, numbers: Ints) -> Iterator[tuple[int, Any]]:
        """Yields (number, frame) for each of these distinct frame numbers, in any order."""
        for number, frame in self._indexed_frames(numbers + self._skipped):
            yield number - self._skipped, frame

    def _indexed_frames(self, numbers: Ints) -> Iterator[tuple[int, Any]]:
        remaining = set(numbers.tolist())
        if self._indexed:
            try:
                for number, frame in self._decode_by_seeking(np.sort(numbers)):
                    self._check_size(frame)
                    remaining.discard(number)
                    yield number, frame
            except pyav().FFmpegError:
                pass  # Decoding cannot start at every keyframe. Real damage is raised again below.
        if remaining:
            frames: Iterable[Any] = (
                self._cached_frames
                if max(remaining) < len(self._cached_frames)
                else self._decode_from_start()
            )
            if self._is_window:
                first_pts = self._pts[self._packet_of_frame[0]]
                frames = dropwhile(lambda frame: frame.pts != first_pts, frames)
            for number, frame in enumerate(frames):
                if self._indexed and frame.pts != self._pts[self._packet_of_frame[number]]:
                    break
                if number in remaining:
                    remaining.remove(number)
                    yield number, frame
                    if not remaining:
                        return
            raise DataError(f"frame {min(remaining)} is missing. Encode it again, or leave it out")

    def _decode_from_start(self) -> Iterator[Any]:
        """Yields all frames in order.

        A file trimmed without re-encoding may begin with packets that refer to missing frames.
        Those packets are skipped, as players do. In open GOPs of H.264, even intact frames refer to
        the missing ones, which FFmpeg's strict mode refuses. Such files are decoded without it, and
        damage is detected by each frame's corruption flag.
        """
        self._open(probe=True, strict=self._closed_gops)
        first_keyframe = int(self._keyframes[0]) if len(self._keyframes) else 0
        # A window is read only from a file that begins with a whole GOP.
        keyframe_pts = None if self._is_window else self._packets[first_keyframe].pts
        for number, packet in enumerate(self._container.demux(self._stream)):
            try:
                frames = packet.decode()
            except pyav().FFmpegError as error:
                shown_before_keyframe = (
                    None not in (packet.pts, keyframe_pts) and packet.pts < keyframe_pts
                )
                is_leading = number < first_keyframe or (
                    shown_before_keyframe and number <= first_keyframe + MAX_REORDER
                )
                if not is_leading or isinstance(error, MemoryError):
                    raise
                continue
            for frame in frames:
                self._check_size(frame)
                if frame.is_corrupt and not self._closed_gops:
                    raise DataError("a frame of it is damaged. Encode it again, or leave it out")
                yield frame

    def _decode_by_seeking(self, numbers: Ints) -> Iterator[tuple[int, Any]]:
        codec, packet_numbers = self.codec, self._packet_of_frame[numbers]
        number_by_pts = dict(zip(self._pts[packet_numbers].tolist(), numbers.tolist(), strict=True))
        can_skip = self._can_skip()
        for first, last in self._packet_ranges(packet_numbers):
            codec.flush_buffers()
            keyframe_pts = self._packets[first].pts
            for packet in chain(self._packets[first : last + 1], [None]):
                if packet is not None and packet.pts < keyframe_pts:
                    continue  # It is stored after the keyframe, but belongs to the previous GOP.
                if can_skip and packet is not None:
                    codec.skip_frame = "DEFAULT" if packet.pts in number_by_pts else "NONREF"
                for frame in codec.decode(packet):
                    if frame.pts in number_by_pts and not frame.is_corrupt:
                        yield number_by_pts[frame.pts], frame

    def _packet_ranges(self, packet_numbers: Ints) -> list[tuple[int, int]]:
        """Returns the (first, last) ranges of packets to decode for the frames in these packets."""
        gop_numbers = (
            np.searchsorted(self._pts[self._keyframes], self._pts[packet_numbers], "right") - 1
        )
        ranges: list[tuple[int, int]] = []
        for first, last in sorted(
            zip(self._keyframes[gop_numbers].tolist(), packet_numbers.tolist(), strict=True)
        ):
            if ranges and first <= ranges[-1][1] + 1:
                ranges[-1] = ranges[-1][0], max(last, ranges[-1][1])
            else:
                ranges.append((first, last))
        return ranges

    def _can_skip(self) -> bool:
        """Whether it is safe to skip the frames that FFmpeg considers unreferenced."""
        if self.codec.name != "hevc":
            return self.codec.name == "h264"
        # With several temporal layers, a higher layer may refer to those frames. Bits 3 to 5 of
        # byte 21 in the hvcC box give the number of layers.
        box = self.codec.extradata or b""
        return len(box) > 21 and box[0] == 1 and box[21] >> 3 & 7 == 1
