"""Chooses the rows that a split holds out.

Users rely on getting the same validation set again, so these exact results must not change. They
use only Stoker's own permutations, stable sorts and exactly rounded arithmetic.
"""

import numpy as np
from numpy.typing import NDArray

from stoker.columns import Ints, offsets_of
from stoker.order.keys import key_of, permute

# Whole groups may overshoot the wanted number of rows by this part of it.
_TOLERANCE_DIVISOR = 20


def class_quotas(sizes: Ints, count: int, key: int) -> Ints:
    """Divides `count` among classes in proportion to their sizes, rounding each up or down.

    The largest remainders are rounded up, except that a class's last row is taken last.
    """
    total = int(sizes.sum())
    products = sizes * count if total < 1 << 31 else sizes.astype(object) * count
    quotas, remainders = (products // total).astype(np.int64), (products % total).astype(np.int64)
    ties = permute(np.arange(len(sizes)), len(sizes), key)
    order = np.lexsort((ties, -remainders, quotas + 1 >= sizes, remainders == 0))
    quotas[order[: count - int(quotas.sum())]] += 1
    return quotas


def group_strata(groups: Ints, classes: Ints) -> tuple[Ints, Ints]:
    """Returns each group's rarest class and its number of rows in it, given those of each row."""
    by_size = np.argsort(np.bincount(classes), kind="stable")
    ranks = np.argsort(by_size)[classes]
    strata = np.full(int(groups.max()) + 1, len(by_size))
    np.minimum.at(strata, groups, ranks)
    return strata, np.bincount(groups[ranks == strata[groups]], minlength=len(strata))


def choose_groups(sizes: Ints, strata: Ints, weights: Ints, count: int, key: int) -> Ints:
    """Chooses groups with about `count` rows in all, and the same share of each stratum's weight.

    At least one group is chosen.
    """
    order = _by_priority(strata, weights, count / int(sizes.sum()), key)
    smallest = order[[np.argmin(sizes[order])]]
    chosen, wanted, slack = [order[:0]], count, count // _TOLERANCE_DIVISOR
    while wanted > 0:
        # A group that is too large is passed over, and later ones fill the rest.
        order = order[(sizes[order] <= wanted + slack) & (sizes[order] <= 2 * wanted)]
        ends = np.cumsum(sizes[order])
        taken = int(((ends <= wanted + slack) & (2 * ends - sizes[order] <= 2 * wanted)).sum())
        if not taken:
            break
        chosen.append(order[:taken])
        order, wanted = order[taken:], wanted - int(ends[taken - 1])
    return smallest if wanted == count else np.concatenate(chosen)


def _by_priority(strata: Ints, weights: Ints, share: float, key: int) -> Ints:
    """Sorts the groups by how far their stratum is from its quota when their turn comes."""
    totals = np.bincount(strata, weights)
    quotas: NDArray[np.floating] = totals[strata] * share
    ranks = permute(np.arange(len(strata)), len(strata), key_of(key, "groups"))
    order = np.lexsort((ranks, weights > 2 * quotas, strata))
    strata, weights, quotas = strata[order], weights[order], quotas[order]
    ends = np.cumsum(weights) - offsets_of(totals.astype(np.int64))[strata]
    excess = (ends - weights / 2 - quotas) / weights
    # Taking a stratum's last group would leave none of it to train on.
    return order[np.lexsort((ranks[order], excess, ends == totals[strata]))]
