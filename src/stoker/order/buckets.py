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

# A window has at least this many rows per lane. With fewer, the lanes' sorted lengths differ so
# much that a batch, which takes rows from several lanes, needs a lot of padding.
MIN_ROWS_PER_LANE = 256


def window_span(window: int, lanes: int, group: int) -> int:
    """Returns the actual window size, which is a multiple of both `lanes` and `group`."""
    unit = math.lcm(max(lanes, 1), group)
    return -(-max(window, lanes * MIN_ROWS_PER_LANE) // unit) * unit


def window_order(lengths: Ints, number: int, lanes: int, group: int, key: int | None) -> Ints:
    """Returns the indices that sort window `number`. A key shuffles the order of its groups."""
    # Even windows are in descending order, so a run that cannot fit the longest rows fails early.
    sort_values = lengths if number % 2 else -lengths
    order = np.empty(len(lengths), np.int64)
    for lane in range(lanes := min(max(lanes, 1), len(lengths))):
        order[lane::lanes] = np.argsort(sort_values[lane::lanes], kind="stable") * lanes + lane
    if key is not None and (group_count := len(order) // group):
        grouped = order[: group_count * group].reshape(group_count, group)
        grouped[:] = grouped[
            permute(np.arange(group_count), group_count, key_of(key, "groups", number))
        ]
    return order
