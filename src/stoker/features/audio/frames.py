"""Joins FFmpeg's decoded audio frames into arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from stoker.errors import DataError
from stoker.features.audio.tracks import Samples, Span
from stoker.features.containers import pyav, truncated_error

# Decoded frames, each with the number of its first sample.
Frames: TypeAlias = Iterator[tuple[int, Any]]


def read_spans(frames: Frames, spans: Sequence[Span]) -> list[Samples]:
    """Returns the samples of each span, in one pass that stops after the last span."""
    results: dict[int, Samples] = {}
    pending_spans = sorted(range(len(spans)), key=spans.__getitem__, reverse=True)
    queues: dict[int, tuple[Any, int]] = {}
    for position, frame in frames:
        frame_stop = position + frame.samples
        while pending_spans and spans[pending_spans[-1]][0] < frame_stop:
            queues[pending_spans.pop()] = pyav().AudioFifo(), position
        for index, (queue, queue_start) in list(queues.items()):
            start, stop = spans[index]
            if queue_start > start or queue_start + queue.samples != position:
                raise DataError("a part of it is missing. Copy it again, or leave it out")
            if not try_append(queue, frame):
                raise DataError("its rate or channels change midway. Encode it again")
            if frame_stop >= stop:
                results[index] = drain(queue)[:, start - queue_start : stop - queue_start]
                del queues[index]
        if len(results) == len(spans):
            return [results[index] for index in range(len(spans))]
    raise truncated_error()


def try_append(queue: Any, frame: Any) -> bool:
    """Appends a frame. Returns False if its rate, layout or dtype differs from the queue's."""
    frame.pts = None  # The queue would refuse a gap in the timestamps.
    try:
        queue.write(frame)
    except ValueError:
        return False
    return True


def drain(queue: Any) -> Samples:
    """Empties a PyAV `AudioFifo` into an array (channels, samples)."""
    frame = queue.read()
    channels = frame.layout.nb_channels
    if not frame.format.is_planar:
        return frame.to_ndarray().reshape(-1, channels).T
    return frame.to_ndarray()
