"""Reads only the packets of a segment of a video, by the index of an MP4 or Matroska file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.features.containers import is_mp4
from stoker.features.segments import Segment
from stoker.features.video.selection import TOLERANCE

# The maximum number of frames that H.264 and HEVC may store out of display order.
MAX_REORDER = 16
_MAX_SEEKS = 4


class Window(NamedTuple):
    """Consecutive packets, which begin with a keyframe and hold all the frames of a segment."""

    packets: list[Any]
    origin: float  # The time of the video's first frame.
    reaches_end: bool


def has_timestamps(container: Any) -> bool:
    """Whether the container states the time of every packet."""
    return is_mp4(container) or container.format.name.startswith("matroska")


def read_window(container: Any, stream: Any, segment: Segment) -> Window | None:
    """Returns the packets of a segment, or None if only a scan of the whole file can find them."""
    if not has_timestamps(container):
        return None
    head, _ = _until(_packets(container, stream), None)
    shown = [packet.pts for packet in head if not packet.is_discard]
    if not shown or None in shown or not head[0].is_keyframe or min(shown) < (head[0].pts or 0):
        return None
    tick = float(stream.time_base)
    origin = min(shown) * tick
    start = origin + segment.start
    stop = float("inf") if segment.duration is None else (start + segment.duration) / tick
    # A seek may land on a keyframe that is decoded before the target, but shown after it.
    for attempt in range(_MAX_SEEKS):
        target = max(start - (2**attempt - 1), origin)
        container.seek(min(round(target / tick), 2**62), stream=stream)
        packets = _packets(container, stream)
        first = next(packets, None)
        if first is None or first.pts is None or not first.is_keyframe:
            continue
        if first.pts * tick <= start + TOLERANCE:
            rest, reaches_end = _until(packets, stop)
            return Window([first, *rest], origin, reaches_end)
    return None


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


def _until(packets: Iterator[Any], pts: float | None) -> tuple[list[Any], bool]:
    """Takes packets until none can follow that is shown before `pts`, or before all those taken.

    Also returns whether the stream has ended.
    """
    taken, later = [], 0
    for packet in packets:
        taken.append(packet)
        later += not packet.is_discard and (pts is None or (packet.pts or 0) >= pts)
        if later > MAX_REORDER + 1:
            return taken, False
    return taken, True
