"""How many rows each class gives in each epoch, and where the repeats of a row go in lanes.

The classes divide a line that is as long as an epoch, and an epoch draws at points that are one row
apart. The first point moves from epoch to epoch, so a share of 1.5 rows gives 1 or 2 in turn.

Saved states depend on these exact results, so they must not change.
"""

from decimal import Context, Decimal

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, offsets_of
from stoker.order.keys import permute

# The line has this many units for each row. The step is the golden ratio of it, and is odd.
_UNITS, _STEP = 4096, 2531
MAX_LENGTH = 1 << 40


def powers(sizes: Ints, power: float) -> NDArray[np.float64]:
    """Returns `sizes ** power`, with the same bits on every machine. It is 0 for a size of 0."""
    distinct, which = np.unique(sizes, return_inverse=True)
    context, exponent = Context(prec=20), Decimal(str(power))
    values = [float(context.power(size, exponent)) if size else 0.0 for size in distinct.tolist()]
    return np.array(values)[which]


def class_bounds(weights: NDArray[np.float64], length: int) -> Ints:
    """Returns where each class starts on the line, followed by the line's end."""
    ends = np.cumsum(weights)
    return np.append(0, np.rint(ends / ends[-1] * (length * _UNITS))).astype(np.int64)


def drawn_before(bounds: Ints, epoch: int) -> Ints:
    """Counts the rows that each class has given in all earlier epochs."""
    rounds, rest = divmod(epoch, _UNITS)
    firsts_below = offsets_of(np.bincount(np.arange(rest) * _STEP % _UNITS, minlength=_UNITS))
    return np.diff(rounds * bounds + bounds // _UNITS * rest + firsts_below[bounds % _UNITS])


def spread_repeats(rows: Ints, key: int) -> Ints:
    """For sorted rows, returns the row beside which each is read: itself, or any for a repeat."""
    is_repeat = np.append(False, rows[1:] == rows[:-1])
    firsts, repeats = rows[~is_repeat], np.flatnonzero(is_repeat)
    anchors = rows.copy()
    places = permute(np.arange(len(repeats)), len(repeats), key) * (
        len(firsts) / max(len(repeats), 1)
    )
    anchors[repeats] = firsts[places.astype(np.int64)]
    return anchors
