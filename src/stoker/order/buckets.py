"""An order in which neighbours have similar lengths. Saved states depend on every bit of it.

A window of the sequence is sorted by length, and the next one the other way round. So any run of
positions is alike in length, wherever a step begins and however long it is. Each lane is sorted on
its own, which leaves its rows with the rank that reads their blocks.
"""

import math

import numpy as np

from stoker.columns import Ints
from stoker.order.keys import key_of, permute

# With fewer rows than this, lanes disagree too much on the length at one turn.
LEAST_TURNS = 256


def window_span(window: int, lanes: int, group: int) -> int:
    """The positions in a window: whole turns of the lanes, and whole groups."""
    unit = math.lcm(max(lanes, 1), group)
    return -(-max(window, lanes * LEAST_TURNS) // unit) * unit


def window_order(lengths: Ints, number: int, lanes: int, group: int, key: int | None) -> Ints:
    """The places of window `number` in their new order. Groups are shuffled if there is a key."""
    # The longest rows come first, so that a run that lacks the memory for them fails at once.
    signed = lengths if number % 2 else -lengths
    order = np.empty(len(lengths), np.int64)
    for lane in range(lanes := min(max(lanes, 1), len(lengths))):
        order[lane::lanes] = np.argsort(signed[lane::lanes], kind="stable") * lanes + lane
    if key is not None and (count := len(order) // group):
        whole = order[: count * group].reshape(count, group)
        whole[:] = whole[permute(np.arange(count), count, key_of(key, "groups", number))]
    return order
