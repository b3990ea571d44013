"""The order of a blend.

Saved states depend on these exact results, so they must not change.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from stoker import _native
from stoker.columns import Ints, groups


def shares(weights: Sequence[Fraction], total: int) -> list[int]:
    """Divides `total` in proportion to the weights, by the largest remainder method."""
    whole = sum(weights)
    exact = [divmod(weight * total, whole) for weight in weights]
    counts = [int(count) for count, _ in exact]
    by_remainder = sorted(range(len(counts)), key=lambda source: -exact[source][1])
    for source in by_remainder[: total - sum(counts)]:
        counts[source] += 1
    return counts


def draws(rows: Ints, offsets: Ints, lanes: int, key: int) -> tuple[Ints, Ints]:
    """Returns the source of each of a blend's rows, and its number among that source's draws.

    A draw is one row that a source contributes to the epoch. `offsets` holds the cumulative shares.
    """
    return _native.blend_draws(
        rows.astype(np.uint64), offsets.astype(np.uint64), max(lanes, 1), key
    )


def passes(
    numbers: Ints, share: int, rows: int, epoch: int
) -> Iterator[tuple[str, int, Ints, Ints]]:
    """Groups some of a source's draws by the pass over the source that they belong to.

    Each epoch first makes as many complete passes as fit, so that it misses no row. These form
    the series "whole". The remaining draws come from the series "rest", which continues where the
    previous epoch stopped.

    Args:
        numbers: The draws' numbers within the epoch.
        share: The number of draws from this source in each epoch.
        rows: The number of rows in the source.
        epoch: The epoch.

    Yields:
        For each pass: its series, its number in the series, the indices of its draws in
        `numbers`, and their positions within the pass.
    """
    whole, rest = divmod(share, rows)
    rest_passes, rest_offset = divmod(epoch * rest, rows)
    pass_numbers, positions = np.divmod(
        np.where(numbers < whole * rows, numbers, numbers + rest_offset), rows
    )
    one_pass = pass_numbers.min() == pass_numbers.max()
    for number, indices in (
        [(int(pass_numbers[0]), np.arange(len(pass_numbers)))] if one_pass else groups(pass_numbers)
    ):
        if number < whole:
            yield "whole", epoch * whole + number, indices, positions[indices]
        else:
            yield "rest", rest_passes + number - whole, indices, positions[indices]
