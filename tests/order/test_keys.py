"""Keys and permutations are valid, and statistically uniform."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.order.keys import key_of, mix, permute, uniform

KEYS = st.integers(0, 2**64 - 1)


@given(st.integers(1, 3000), KEYS)
def test_permute_is_a_permutation(length, key):
    assert sorted(permute(np.arange(length), length, key).tolist()) == list(range(length))


@given(st.integers(2**20, 2**63 - 1), KEYS)
def test_huge_permutations_stay_in_range(length, key):
    rows = permute(np.arange(length - 200, length), length, key)
    assert len(set(rows.tolist())) == 200 and rows.min() >= 0 and rows.max() < length


def test_an_index_outside_the_range_is_refused():
    with pytest.raises(ValueError, match="outside"):
        permute(np.array([5]), 5, 0)


def chi_square_score(counts):
    """Returns how many standard deviations the counts are from a uniform distribution."""
    counts = np.asarray(counts, float)
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    return abs(statistic - (counts.size - 1)) / np.sqrt(2 * (counts.size - 1))


def test_every_order_of_five_rows_is_equally_likely():
    keys = np.repeat(mix(1, np.arange(60_000)), 5)
    orders = permute(np.tile(np.arange(5), 60_000), 5, keys).reshape(-1, 5)
    counts = Counter(map(bytes, orders.astype(np.uint8)))
    assert len(counts) == 120 and chi_square_score(list(counts.values())) < 4


@pytest.mark.parametrize("length", [256, 1000, 1_281_167])
def test_neighbouring_positions_are_unrelated(length):
    keys = mix(2, np.arange(100_000))
    first, second = (permute(np.full(len(keys), index), length, keys) for index in (0, 1))
    distances = (second - first) % length - 1
    assert chi_square_score(np.bincount(distances * 3 // (length - 1))) < 4
    assert chi_square_score(np.bincount(first * 8 // length)) < 4


def test_each_pair_of_seed_and_epoch_has_a_distinct_key():
    assert len({key_of("order", seed, epoch) for seed in range(30) for epoch in range(30)}) == 900


def test_uniform_numbers():
    numbers = uniform(mix(3, np.arange(50_000)), draw=2)
    assert 0 <= numbers.min() < numbers.max() < 1
    assert chi_square_score(np.bincount((numbers * 50).astype(int))) < 4
