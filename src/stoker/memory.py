"""Allocates large arrays from a pool of buffers, and reuses a buffer once nothing refers to it.

`malloc` returns the memory of a freed batch to the system. The page faults of allocating it again
can cost several times as much as filling it.
"""

import itertools
import math
import time
import weakref
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

_MIN_POOLED_BYTES, _MAX_POOLED_BYTES = 1 << 17, 1 << 28
# `malloc` puts large buffers 16 bytes into a page. On AMD processors, copying page-aligned rows to
# such a buffer takes six times as long as copying them to an aligned one.
_ALIGNMENT = 64
# Idle buffers may total this many bytes, or this multiple of the largest one if that is more.
_MAX_IDLE_BYTES, _MAX_IDLE_MULTIPLE = 192 << 20, 3
# A batch of several large arrays, such as views, is released at once. So the multiple grows up to
# this one, with the number of buffers that are still in use.
_MAX_BUSY_MULTIPLE = 8
# A buffer is freed once it has been idle for this long and this many others have been released.
# Going by time alone would empty the pool at every pause in training.
_STALE_SECONDS, _STALE_RELEASES = 0.1, 32
# Each of a loader's threads has batches and their inputs in use, which raises those limits.
_THREAD_BYTES, _THREAD_RELEASES = 24 << 20, 32


class _IdleBuffer(NamedTuple):
    buffer: memoryview
    since: float  # When it was released, by `time.monotonic`.
    release_number: int


# The idle buffers of each size, oldest first. Buffers are released inside callbacks of the garbage
# collector, where a lock could deadlock, so every change to these dicts is a single atomic call.
_idle: dict[int, deque[_IdleBuffer]] = {}
# Every other buffer and a weak reference to its array, by the `id` of that reference.
_in_use: dict[int, tuple[weakref.ref[Any], memoryview]] = {}
_release_counter = itertools.count()
_threads = 1


def expect_threads(count: int) -> None:
    """Makes room in the pool for the buffers of a loader that has this many threads."""
    global _threads
    _threads = max(_threads, count)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Returns an uninitialized array, like `np.empty`."""
    dtype = np.dtype(dtype)
    count = int(math.prod(shape))
    size = count * dtype.itemsize
    if not _MIN_POOLED_BYTES <= size <= _MAX_POOLED_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    buffer = _acquire(size)
    # Views and tensors keep this array alive as their base, so it is freed after all of them.
    array = np.frombuffer(buffer, dtype, count)
    reference = weakref.ref(array, _release)
    _in_use[id(reference)] = reference, buffer
    return array.reshape(shape)


def _acquire(size: int) -> memoryview:
    """Returns an idle buffer that fits without wasting half of it, or else a new buffer."""
    # The size is rounded up by at most a quarter, so that a slightly larger request can reuse it.
    step = 1 << (size.bit_length() - 3)
    rounded = -(-size // step) * step
    for candidate in range(rounded, 2 * size, step):
        if buffers := _idle.get(candidate):
            try:
                return buffers.pop().buffer
            except IndexError:  # Another thread took the last one.
                continue
    padded = np.empty(rounded + _ALIGNMENT, np.uint8)
    return padded[-padded.ctypes.data % _ALIGNMENT :][:rounded].data


def _release(reference: weakref.ref[Any]) -> None:
    """Returns a buffer to the pool, and frees the oldest one if it is stale or over the limit."""
    buffer = _in_use.pop(id(reference))[1]
    released = _IdleBuffer(buffer, time.monotonic(), next(_release_counter))
    _idle.setdefault(len(buffer), deque()).append(released)
    with suppress(IndexError):  # Other threads take buffers meanwhile.
        while _free_oldest(released):
            pass


def _free_oldest(newest: _IdleBuffer) -> bool:
    total = largest = 0
    oldest = newest
    for size, buffers in _idle.copy().items():
        if buffers:
            total, largest = total + size * len(buffers), max(largest, size)
            if (first := buffers[0]).release_number < oldest.release_number:
                oldest = first
    multiple = max(_MAX_IDLE_MULTIPLE, min(len(_in_use), _MAX_BUSY_MULTIPLE))
    is_stale = newest.since - oldest.since > _STALE_SECONDS and (
        newest.release_number - oldest.release_number
        > _STALE_RELEASES + _THREAD_RELEASES * _threads
    )
    if is_stale or total > max(_MAX_IDLE_BYTES + _THREAD_BYTES * _threads, multiple * largest):
        _idle[len(oldest.buffer)].popleft()
        return True
    return False
