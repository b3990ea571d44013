"""FFmpeg's audio frames, joined into arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from stoker.errors import DataError
from stoker.features.audio.tracks import Samples, Span
from stoker.features.containers import cut_short, pyav

# Decoded frames, each with the number of its first sample.
Frames: TypeAlias = Iterator[tuple[int, Any]]


def collect(frames: Frames, spans: Sequence[Span]) -> list[Samples]:
    """The spans' samples, from one pass that ends with the last of them."""
    pieces: dict[int, Samples] = {}
    waiting = sorted(range(len(spans)), key=spans.__getitem__, reverse=True)
    started: dict[int, tuple[Any, int]] = {}
    for position, frame in frames:
        end = position + frame.samples
        while waiting and spans[waiting[-1]][0] < end:
            started[waiting.pop()] = pyav().AudioFifo(), position
        for index, (queue, origin) in list(started.items()):
            start, stop = spans[index]
            if origin > start or origin + queue.samples != position:
                raise DataError("a part of it is missing. Copy it again, or leave it out")
            append(queue, frame)
            if end >= stop:
                pieces[index] = drain(queue)[:, start - origin : stop - origin]
                del started[index]
        if len(pieces) == len(spans):
            return [pieces[index] for index in range(len(spans))]
    raise cut_short()


def append(queue: Any, frame: Any) -> None:
    frame.pts = None  # The queue would refuse a gap in the timestamps.
    try:
        queue.write(frame)
    except ValueError:
        raise DataError("its rate or channels change midway. Encode it again") from None


def drain(queue: Any) -> Samples:
    frame = queue.read()
    channels = frame.layout.nb_channels
    if not frame.format.is_planar:
        return frame.to_ndarray().reshape(-1, channels).T
    return frame.to_ndarray()
