"""Allocates large arrays from a pool of buffers, and reuses a buffer once nothing refers to it.

`malloc` returns the memory of a freed batch to the system. The page faults of allocating it again
can cost several times as much as filling it.
"""

import itertools
import math
import time
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

_MIN_POOLED_BYTES, _MAX_POOLED_BYTES = 1 << 17, 1 << 28
# `malloc` puts large buffers 16 bytes into a page. On AMD processors, copying page-aligned rows to
# such a buffer takes six times as long as copying them to an aligned one.
_ALIGNMENT = 64
# Idle buffers may total this many bytes, or this multiple of the largest one if that is more.
_MAX_IDLE_BYTES, _MAX_IDLE_MULTIPLE = 1 << 27, 3
# A batch of several large arrays, such as views, is released at once. So the multiple grows up to
# this one, with the number of buffers that are still in use.
_MAX_BUSY_MULTIPLE = 8
# A buffer is freed once it has been idle for this long and this many others have been released.
# Going by time alone would empty the pool at every pause in training.
_STALE_SECONDS, _STALE_RELEASES = 0.1, 32


class _IdleBuffer(NamedTuple):
    buffer: NDArray[np.uint8]
    since: float  # When it was released, by `time.monotonic`.
    release_number: int


# The idle buffers by `id`, oldest first. Buffers are released inside finalizers, where a lock could
# deadlock, so every change to this dict is a single atomic call.
_idle: dict[int, _IdleBuffer] = {}
_in_use: set[int] = set()  # The `id` of every other buffer.
_release_counter = itertools.count()


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Returns an uninitialized array, like `np.empty`."""
    dtype = np.dtype(dtype)
    count = math.prod(shape)
    size = int(count) * dtype.itemsize
    if not _MIN_POOLED_BYTES <= size <= _MAX_POOLED_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    buffer = _acquire(size)
    _in_use.add(id(buffer))
    # Views and tensors keep this array alive as their base, so it is finalized after all of them.
    array = np.frombuffer(buffer.data, dtype, count)
    weakref.finalize(array, _release, buffer).atexit = False
    return array.reshape(shape)


def _acquire(size: int) -> NDArray[np.uint8]:
    """Returns the newest idle buffer that fits without wasting half of it, or a new buffer."""
    for key, (buffer, _, _) in reversed(_idle.copy().items()):
        if size <= len(buffer) < 2 * size and _idle.pop(key, None) is not None:
            return buffer
    # The size is rounded up by at most a quarter, so that a slightly larger request can reuse it.
    step = 1 << (size.bit_length() - 3)
    size = -(-size // step) * step
    padded = np.empty(size + _ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % _ALIGNMENT :][:size]


def _release(buffer: NDArray[np.uint8]) -> None:
    """Returns a buffer to the pool, and frees the oldest ones that are stale or over the limit."""
    _in_use.discard(id(buffer))
    _idle[id(buffer)] = released = _IdleBuffer(buffer, time.monotonic(), next(_release_counter))
    idle = _idle.copy()
    sizes = [len(entry.buffer) for entry in idle.values()]
    multiple = max(_MAX_IDLE_MULTIPLE, min(len(_in_use), _MAX_BUSY_MULTIPLE))
    excess_bytes = sum(sizes) - max(_MAX_IDLE_BYTES, multiple * max(sizes, default=0))
    for key, entry in idle.items():
        stale = (
            released.since - entry.since > _STALE_SECONDS
            and released.release_number - entry.release_number > _STALE_RELEASES
        )
        if excess_bytes <= 0 and not stale:
            break
        excess_bytes -= len(entry.buffer)
        _idle.pop(key, None)
