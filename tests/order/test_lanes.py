"""The block shuffle, and the default number of lanes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stoker.order.lanes import LANE_BUDGET_BYTES, Blocks, choose_lanes, lane_rows


def blocks_of(row_counts, block_bytes=1 << 26):
    return Blocks(np.cumsum([0, *row_counts]), block_bytes, block_bytes * len(row_counts))


@given(st.lists(st.integers(0, 40), min_size=1).filter(sum), st.integers(1, 70), st.integers(0, 99))
def test_each_row_comes_once(sizes, lanes, key):
    rows = lane_rows(np.arange(sum(sizes)), blocks_of(sizes), lanes, key)
    assert sorted(rows.tolist()) == list(range(sum(sizes)))


def test_ranks_read_their_own_blocks_a_few_at_a_time():
    block_numbers = lane_rows(np.arange(6400), blocks_of([100] * 64), 8, key=5) // 100
    assert [len(set(block_numbers[rank::4])) for rank in range(4)] == [16] * 4
    assert max(len(set(block_numbers[start : start + 80])) for start in range(0, 6400, 80)) <= 16


def test_default_lanes_fit_memory_and_ranks():
    assert choose_lanes([], 4) == choose_lanes([blocks_of([10] * 8, 1 << 20)], 4) == 0
    lanes = choose_lanes([blocks_of([10] * 1000)], 3)
    assert lanes % 3 == 0 and 0 < lanes // 3 * (1 << 26) <= LANE_BUDGET_BYTES
    assert choose_lanes([blocks_of([10] * 9, 4 << 30)], 3) == 3
