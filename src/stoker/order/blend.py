"""The order of a blend. Saved states depend on every bit computed here."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from stoker import _native
from stoker.columns import Ints, groups


def shares(weights: Sequence[Fraction], total: int) -> list[int]:
    """`total` divided by weight. What rounding down leaves goes to the largest remainders."""
    whole = sum(weights)
    exact = [divmod(weight * total, whole) for weight in weights]
    counts = [int(count) for count, _ in exact]
    neediest = sorted(range(len(counts)), key=lambda source: -exact[source][1])
    for source in neediest[: total - sum(counts)]:
        counts[source] += 1
    return counts


def draws(slots: Ints, offsets: Ints, lanes: int, key: int) -> tuple[Ints, Ints]:
    """The source in each slot, and which of that source's draws of the epoch it is."""
    return _native.blend_draws(
        slots.astype(np.uint64), offsets.astype(np.uint64), max(lanes, 1), key
    )


def passes(
    numbers: Ints, share: int, rows: int, epoch: int
) -> Iterator[tuple[str, int, Ints, Ints]]:
    """The passes over a source of `rows` rows that some of its `share` draws an epoch fall in.

    Gives each pass's series, its number there, the places of its draws and their positions in it.
    An epoch first makes as many "whole" passes as fit, so that it misses no row. The "rest" comes
    from a second series, which goes on where the last epoch left it.
    """
    whole, rest = divmod(share, rows)
    begun, used = divmod(epoch * rest, rows)
    turns, positions = np.divmod(np.where(numbers < whole * rows, numbers, numbers + used), rows)
    alike = turns.min() == turns.max()
    for turn, places in [(int(turns[0]), np.arange(len(turns)))] if alike else groups(turns):
        if turn < whole:
            yield "whole", epoch * whole + turn, places, positions[places]
        else:
            yield "rest", begun + turn - whole, places, positions[places]
