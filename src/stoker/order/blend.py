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
    total_weight = sum(weights)
    quotas = [divmod(weight * total, total_weight) for weight in weights]
    counts = [int(count) for count, _ in quotas]
    by_remainder = sorted(range(len(counts)), key=lambda source: -quotas[source][1])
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
    """Groups the given draws of one source by the pass over the source that they belong to.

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
    complete_passes, rest_rows = divmod(share, rows)
    # Earlier epochs finished `rest_passes` passes of "rest", and `rest_offset` more rows.
    rest_passes, rest_offset = divmod(epoch * rest_rows, rows)
    pass_numbers, positions = np.divmod(
        np.where(numbers < complete_passes * rows, numbers, numbers + rest_offset), rows
    )
    is_single_pass = pass_numbers.min() == pass_numbers.max()
    for number, indices in (
        [(int(pass_numbers[0]), np.arange(len(pass_numbers)))]
        if is_single_pass
        else groups(pass_numbers)
    ):
        if number < complete_passes:
            yield "whole", epoch * complete_passes + number, indices, positions[indices]
        else:
            yield "rest", rest_passes + number - complete_passes, indices, positions[indices]
