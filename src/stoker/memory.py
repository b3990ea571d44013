"""Large arrays whose memory is used again once nothing refers to it.

Left to `malloc`, the memory of a freed batch goes back to the system, and the page faults of
getting it again can cost several times as much as filling it.
"""

import itertools
import math
import time
import weakref
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SMALLEST, _LARGEST = 1 << 17, 1 << 28
# `malloc` puts large buffers 16 bytes into a page. On AMD processors, copying page-aligned rows to
# such places takes six times as long.
_ALIGNMENT = 64
# Idle buffers may take this much, or a few times the largest of them.
_MOST_IDLE_BYTES, _LARGEST_TIMES = 1 << 27, 3
# A buffer that waits this long, while this many others come back, is spare or of a size no longer
# in use. Time alone would empty the pool at every pause.
_IDLE_SECONDS, _IDLE_RETURNS = 0.1, 32


class _Idle(NamedTuple):
    buffer: NDArray[np.uint8]
    since: float
    number: int  # Of its return.


# Oldest first. Buffers come back inside finalisers, where a lock could deadlock, so every change
# is one atomic call.
_idle: dict[int, _Idle] = {}
_returns = itertools.count()


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """As `np.empty`."""
    dtype = np.dtype(dtype)
    count = math.prod(shape)
    size = int(count) * dtype.itemsize
    if not _SMALLEST <= size <= _LARGEST or dtype.hasobject:
        return np.empty(shape, dtype)
    buffer = _take(size)
    # Every view of this array, and every tensor on one, keeps it alive rather than `buffer`.
    lease = np.frombuffer(buffer.data, dtype, count)
    weakref.finalize(lease, _give_back, buffer).atexit = False
    return lease.reshape(shape)


def _take(size: int) -> NDArray[np.uint8]:
    for key, (buffer, _, _) in reversed(_idle.copy().items()):
        if size <= len(buffer) < 2 * size and _idle.pop(key, None) is not None:
            return buffer
    step = 1 << (size.bit_length() - 3)  # Some room to spare suits the next, similar request.
    size = -(-size // step) * step
    whole = np.empty(size + _ALIGNMENT, np.uint8)
    return whole[-whole.ctypes.data % _ALIGNMENT :][:size]


def _give_back(buffer: NDArray[np.uint8]) -> None:
    _idle[id(buffer)] = new = _Idle(buffer, time.monotonic(), next(_returns))
    idle = _idle.copy()
    sizes = [len(old.buffer) for old in idle.values()]
    excess = sum(sizes) - max(_MOST_IDLE_BYTES, _LARGEST_TIMES * max(sizes, default=0))
    for key, old in idle.items():
        stale = new.since - old.since > _IDLE_SECONDS and new.number - old.number > _IDLE_RETURNS
        if excess <= 0 and not stale:
            break
        excess -= len(old.buffer)
        _idle.pop(key, None)
