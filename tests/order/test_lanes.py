"""The block shuffle, the lanes of each rank, and the default number of lanes."""

from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.loader.lanes import default_lanes
from stoker.order.lanes import DISK_BYTES_PER_RANK, Blocks, choose_lanes, lane_rows, open_bytes
from stoker.storage.files import digest

from support import numbers, ranks


def blocks_of(row_counts, block_bytes=1 << 26, **options):
    total = block_bytes * len(row_counts)
    return Blocks(np.cumsum([0, *row_counts]), block_bytes, total, **options)


@given(
    st.lists(st.integers(0, 40), min_size=1).filter(sum),
    st.integers(1, 70),
    st.integers(0, 9),
    st.integers(0, 99),
)
def test_each_row_comes_once(sizes, lanes, window, key):
    rows = lane_rows(np.arange(sum(sizes)), blocks_of(sizes, window_rows=window), lanes, key)
    assert sorted(rows.tolist()) == list(range(sum(sizes)))


def test_a_block_is_in_use_for_one_stretch_of_the_epoch():
    turns = lane_rows(np.arange(9600), blocks_of([160] * 60), 16, key=5).reshape(-1, 16) // 160
    for block in range(60):
        assert (np.diff(np.flatnonzero((turns == block).any(axis=1))) == 1).all()


def test_a_lane_keeps_to_one_window_of_a_block_at_a_time():
    rows = lane_rows(np.arange(1000), blocks_of([1000], window_rows=50), 1, key=5)
    windows = (rows - rows[:50].min()) % 1000 // 50
    assert rows[:50].min() and (windows == np.arange(1000) // 50).all()
    assert (np.diff(rows[:50]) < 0).sum() > 10


def blocks_read(loader, steps=None):
    return [set((batch.ids // 100).tolist()) for batch in islice(loader, steps)]


@pytest.mark.parametrize("world", [2, 6, 8, 11])
def test_fresh_ranks_share_no_lane_even_with_one_row_in_a_step(world):
    loaders = ranks(numbers(world * 400, block=100), 1, world, shuffle=True)
    assert [len(set().union(*blocks_read(loader))) for loader in loaders] == [4] * world


@pytest.mark.parametrize(("before", "after"), [(8, 7), (8, 2), (8, 16), (1, 16), (7, 8), (3, 5)])
def test_a_resume_on_other_ranks_mixes_well_and_reads_each_block_about_once(before, after):
    data = numbers(100_000, block=100)
    first = stoker.Loader(data, 256 // before, shuffle=True, rank=0, world_size=before)
    first.skip(30)
    size, total = 256 // after, 0
    for loader in ranks(data, size, after):
        loader.load_state_dict(first.state_dict())
        steps = blocks_read(loader)
        true_shuffle = 1000 * (1 - 0.999**size)
        assert np.mean([len(step) for step in steps[:-1]]) > 0.9 * true_shuffle
        total += len(set().union(*steps))
    assert total < 1.15 * 1000


@pytest.mark.parametrize("rows", [np.random.default_rng(0).permutation(9000), range(8999, 0, -2)])
def test_a_selection_in_any_order_keeps_the_blocks(rows):
    data = numbers(9000, block=100)
    batches = list(stoker.Loader(data.select(rows), 80, shuffle=True, lanes=4))
    assert max(len(set(batch["x"] // 100)) for batch in batches) <= 8
    assert all((np.asarray(rows)[batch.ids] == batch["x"]).all() for batch in batches)
    assert sorted(np.concatenate([batch["x"] for batch in batches])) == sorted(rows)


def test_a_part_of_a_shuffled_selection_keeps_the_blocks():
    rows = np.random.default_rng(0).permutation(9000)
    data = numbers(9000, block=100).select(rows).rename_columns({"x": "y"}).select(range(90, 9000))
    batches = list(stoker.Loader(data, 80, shuffle=True, lanes=4))
    assert max(len(set(batch["y"] // 100)) for batch in batches) <= 8
    assert sorted(np.concatenate([batch["y"] for batch in batches])) == sorted(rows[90:])


def test_ranks_must_agree_on_lanes_but_two_loaders_need_not(monkeypatch):
    distributed = pytest.importorskip("torch.distributed.distributed_c10d")
    store = pytest.importorskip("torch.distributed").HashStore()
    monkeypatch.setattr(distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(distributed, "_get_default_store", lambda: store)
    sources = [numbers(90_000, block=100), numbers(90_001, block=100)]
    even, uneven = (stoker.blend(sources, weights)._node for weights in ([1, 1], [9, 1]))
    assert default_lanes(even, 2, 64) != default_lanes(uneven, 2, 64)
    monkeypatch.setenv("STOKER_CACHE_SIZE", "2GB")
    with pytest.raises(ValueError, match="Set the same STOKER_CACHE_SIZE"):
        default_lanes(even, 2, 64)


def test_small_data_gets_a_true_shuffle():
    shards = blocks_of([10] * 100, in_memory=False, expanded=True)
    for blocks in ([], [blocks_of([10] * 8, 1 << 20)], [shards]):
        assert choose_lanes(blocks, 4, 32, None) == 0
    assert choose_lanes([shards], 4, 32, 10**9) > 0


@given(
    st.lists(st.sampled_from([1, 10, 130, 1000]), min_size=1, max_size=12),
    st.integers(1, 100),
    st.integers(1, 1000),
    st.sampled_from([None, 20 * 10**9, 10**12]),
)
def test_default_lanes_fit_the_budget_for_all_sources(megabytes, world, batch_size, limit):
    blocks = [blocks_of([1] * 5000, size * 10**6, share=1 / len(megabytes)) for size in megabytes]
    lanes = choose_lanes(blocks, world, batch_size, limit)
    budget = DISK_BYTES_PER_RANK if limit is None else limit / min(world, 8)
    assert lanes and lanes % world == 0
    assert lanes == world or open_bytes(blocks, lanes, world) <= budget


def test_a_batch_of_256_has_a_lane_for_each_row_with_row_groups_of_130_mb():
    blocks = [blocks_of([1300] * 10_000, 130 * 10**6)]
    assert [choose_lanes(blocks, world, 256, None) for world in (1, 8)] == [256, 2048]
    assert choose_lanes(blocks, 8, 32, None) == 256


@pytest.mark.parametrize(
    ("lanes", "window", "expected"),
    [(256, 0, "3a019149f4e1"), (28, 0, "c810a72c8298"), (6, 16, "b0f3ddd213fb")],
)
def test_the_order_is_frozen(lanes, window, expected):
    """Saved states depend on these values. If the test fails, fix the code."""
    blocks = blocks_of(np.arange(300) * 37 % 101, window_rows=window)
    rows = lane_rows(np.arange(blocks.starts[-1]), blocks, lanes, key=7)
    assert digest(rows.astype("<i8").tobytes())[:12] == expected
