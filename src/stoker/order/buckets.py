"""An order in which neighbouring rows have similar lengths.

The epoch is cut into windows, which are sorted by length in alternating directions. Any batch then
has similar lengths, even if it crosses into the next window. Each lane is sorted separately, so
that its rows stay on the rank that reads their blocks.

Saved states depend on these exact results, so they must not change.
"""

import math

import numpy as np

from stoker.columns import Ints
from stoker.order.keys import key_of, permute

# If each lane has fewer rows than this in a window, the lanes' sorted lengths differ too much.
MIN_ROWS_PER_LANE = 256


def window_span(window: int, lanes: int, group: int) -> int:
    """Returns the actual window size, which is a multiple of both `lanes` and `group`."""
    unit = math.lcm(max(lanes, 1), group)
    return -(-max(window, lanes * MIN_ROWS_PER_LANE) // unit) * unit


def window_order(lengths: Ints, number: int, lanes: int, group: int, key: int | None) -> Ints:
    """Returns the indices that sort window `number`. With a key, whole groups are shuffled."""
    # The longest rows come first, so that a run without enough memory for them fails early.
    signed = lengths if number % 2 else -lengths
    order = np.empty(len(lengths), np.int64)
    for lane in range(lanes := min(max(lanes, 1), len(lengths))):
        order[lane::lanes] = np.argsort(signed[lane::lanes], kind="stable") * lanes + lane
    if key is not None and (count := len(order) // group):
        grouped = order[: count * group].reshape(count, group)
        grouped[:] = grouped[permute(np.arange(count), count, key_of(key, "groups", number))]
    return order
