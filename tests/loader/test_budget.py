"""Batches that fill a `Budget`."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import Budget
from stoker.storage.files import digest

from documents import documents, log_normal
from support import picture, ranks, write_tar


def batches_by_step(loaders, count=10**9):
    """Returns the rows of every rank's batch, for each step. Fillers are left out."""
    epochs = [[batch for _, batch in zip(range(count), one, strict=False)] for one in loaders]
    return [
        sorted(batch.ids.tolist() for batch in step if batch.valid.all())
        for step in zip(*epochs, strict=True)
    ]


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=120),
    st.integers(20, 70),
    st.sampled_from([None, 5]),
    st.fixed_dictionaries({"shuffle": st.booleans(), "lanes": st.sampled_from([0, 4, 6, 32])}),
    st.tuples(st.integers(1, 4), st.integers(1, 5)),
    st.sampled_from(["short", "pad"]),
    st.data(),
)
def test_one_sequence_of_batches_on_any_ranks(lengths, limit, window, order, worlds, last, draw):
    data, budget = documents(lengths, block=7), Budget("tokens", limit, window=window)
    expected = [rows for (rows,) in batches_by_step([stoker.Loader(data, budget, **order)])]
    assert sorted(row for rows in expected for row in rows) == list(range(len(lengths)))
    assert all(len(rows) * max(lengths[row] for row in rows) <= limit for rows in expected)

    first = ranks(data, budget, worlds[0], last=last, **order)
    assert {len(loader) for loader in first} == {-(-len(expected) // worlds[0])}
    steps = batches_by_step(first, draw.draw(st.integers(0, len(first[0]) - 1)))
    (state,) = {json.dumps(loader.state_dict()) for loader in first}
    second = [pickle.loads(pickle.dumps(one)) for one in ranks(data, budget, worlds[1], last=last)]
    for loader in second:
        loader.load_state_dict(json.loads(state))
    for step in steps + batches_by_step(second):
        assert step == sorted(expected[: len(step)])
        del expected[: len(step)]
    assert not expected


@pytest.mark.parametrize(("median", "limit"), [(60, 4096), (300, 16_384), (20, 100_000)])
@pytest.mark.parametrize("lanes", [0, 256])
def test_batches_are_nine_tenths_full_on_log_normal_lengths(median, limit, lanes):
    lengths = np.minimum(log_normal(400 * limit // median, median), limit)
    data = documents(lengths, block=1000)
    loader = stoker.Loader(data, Budget("tokens", limit), shuffle=True, lanes=lanes)
    assert lengths.sum() / (len(loader) * limit) > 0.9


def test_ranks_keep_to_their_own_blocks_and_epochs_differ():
    data = documents(log_normal(16_000, 10), block=100)
    for loader in ranks(data, Budget("tokens", 10_000), 4, shuffle=True):
        first, second = ([batch.ids.tolist() for batch in loader] for _ in "ab")
        assert len({row // 100 for rows in first for row in rows}) < 0.4 * 160
        assert first != second


def test_a_blend_is_measured_by_the_rows_that_each_epoch_draws():
    data = stoker.blend([documents([3] * 50), documents([40, 9] * 20)], [1, 1], 30)
    loader = stoker.Loader(data, Budget("tokens", 90), shuffle=True, lanes=4)
    for _ in range(3):
        batches = [batch["tokens"] for batch in loader]
        assert sum(map(len, batches)) == 30
        assert all(len(batch) * max(map(len, batch)) <= 90 for batch in batches)


def test_seconds_and_pixels(tmp_path):
    seconds = stoker.open({"duration": [0.1] * 20 + [None, 0.5004, 0.5]})
    assert [len(b.ids) for b in stoker.Loader(seconds, Budget("duration", 1))] == [1, 2, 10, 10]
    files = {f"{n}.jpg": picture(n, size) for n, size in enumerate([(20, 10)] * 3 + [(10, 10)] * 7)}
    photos = stoker.open(write_tar(tmp_path / "x.tar", files))
    assert [len(b.ids) for b in stoker.Loader(photos, Budget("jpg", 600))] == [3, 6, 1]


def test_durations_may_be_float32_or_partly_whole():
    tenths = stoker.open({"seconds": np.array([10.1] + [0.1] * 101, np.float32)})
    assert [len(b.ids) for b in stoker.Loader(tenths, Budget("seconds", 10.1))] == [1, 101]
    mixed = stoker.blend([stoker.open({"seconds": part}) for part in ([1] * 30, [1.5] * 2)])
    assert [len(b.ids) for b in stoker.Loader(mixed, Budget("seconds", 3))] == [2] + [3] * 10


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("window", [1, 100])
def test_rows_over_the_limit_are_bad_and_no_replacement_passes_it(on_error, window):
    data = documents([10, 1, 11, 1, 1, 10, 10, 1], bad=[3])
    budget = Budget("tokens", 10, window=window)
    batches = list(stoker.Loader(data, budget, on_error=on_error))
    assert sorted(row for batch in batches for row in batch.ids[batch.valid]) == [0, 1, 4, 5, 6, 7]
    assert all(len(b.ids) * max(map(len, b["tokens"])) <= 10 for b in batches)
    with pytest.raises(stoker.DataError, match="row 1, field 'tokens': its size of 11 exceeds"):
        list(stoker.Loader(documents([10, 11]), budget))


def crop(row, rng):
    return {"tokens": row["tokens"][rng.integers(2) :], "extra": 1}


def test_rows_are_measured_before_a_random_map():
    plain, budget = documents(range(2, 30)), Budget("ids", 60)
    expected = batches_by_step([stoker.Loader(plain, Budget("tokens", 60))])
    cropped = plain.map(crop, random=True).rename_columns({"tokens": "ids", "extra": "other"})
    for data in (cropped, stoker.blend([cropped.select_columns("ids")])):
        assert batches_by_step([stoker.Loader(data, budget)]) == expected
    with pytest.raises(ValueError, match="before a random map, where there is no field 'other'"):
        stoker.Loader(cropped, Budget("other", 60))


@pytest.mark.parametrize(("value", "limit"), [([1, 2], 8), (0.5, 2)])
def test_a_row_that_a_random_map_makes_too_large_for_its_batch_is_bad(value, limit):
    data = stoker.open({"x": [value] * 4, "n": [1, 1, 2, 1]})
    data = data.map(
        lambda row, rng: {"x": [1] * 2 * row["n"] if limit == 8 else row["n"] / 2}, random=True
    )
    (batch,) = stoker.Loader(data, Budget("x", limit), on_error="skip")
    assert batch.ids.tolist() == [0, 1, 3]
    with pytest.raises(stoker.DataError, match="row 2, field 'x': map has raised its size"):
        list(stoker.Loader(data, Budget("x", limit)))


def test_an_epoch_whose_batches_are_all_dropped_is_an_error():
    data, budget = documents([5, 5, 1, 1]), Budget("tokens", 9, window=2)
    order = {"shuffle": True, "lanes": 0, "seed": 0}
    loader = stoker.Loader(data, budget, last="drop", rank=0, world_size=4, **order)
    with pytest.raises(ValueError, match="leaves no step"):
        for _ in range(50):
            list(loader)


def test_worker_processes_give_the_same_batches():
    data, budget = documents(range(1, 60), block=7), Budget("tokens", 99, window=9)
    options = {"shuffle": True, "lanes": 4, "threads": 1}
    with stoker.Loader(data, budget, executor="processes", **options) as loader:
        assert batches_by_step([loader]) == batches_by_step(
            [stoker.Loader(data, budget, **options)]
        )


def test_a_budget_changes_only_between_epochs():
    data = documents(range(1, 30))
    loader = stoker.Loader(data, Budget("tokens", 60))
    next(iter(loader))
    state = loader.state_dict()
    for other in (Budget("tokens", 61), Budget("x", 60), 4):
        with pytest.raises(stoker.StateError, match=r"began with Budget\('tokens', 60"):
            stoker.Loader(data, other).load_state_dict(state)
        with pytest.raises(stoker.StateError, match="began with"):
            loader.batch_size = other
    with pytest.raises(stoker.StateError, match="other sizes of the rows"):
        stoker.Loader(documents(range(2, 31)), Budget("tokens", 60)).load_state_dict(state)
    list(loader)
    fixed = stoker.Loader(data, 29)
    fixed.load_state_dict(loader.state_dict())
    loader.batch_size = Budget("tokens", 29 * 29)
    assert (len(loader), len(list(loader)), fixed.epoch, len(list(fixed))) == (1, 1, 1, 1)


def test_skip_and_rebuild_count_batches():
    loader = stoker.Loader(documents(range(1, 60)), Budget("tokens", 99, window=9), shuffle=True)
    first, second = ([batch.ids.tolist() for batch in loader] for _ in "ab")
    loader.set_epoch(0)
    loader.skip(len(first) + 2)
    assert next(iter(loader)).ids.tolist() == second[2]
    assert loader.rebuild(3).ids.tolist() == first[3]


@pytest.mark.parametrize("limit", [0, -1, float("nan"), float("inf"), "5"])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="positive number"):
        Budget("tokens", limit)


@pytest.mark.parametrize(("lanes", "expected"), [(0, "4571e0aac8a2"), (48, "5f3ec45adae2")])
def test_the_batches_are_frozen(lanes, expected):
    """Saved states depend on these values. If the test fails, fix the code."""
    data = documents(np.arange(5000) * 37 % 101, block=50)
    loader = stoker.Loader(data, Budget("tokens", 900), shuffle=True, seed=7, lanes=lanes)
    assert digest(json.dumps(batches_by_step([loader])).encode())[:12] == expected
