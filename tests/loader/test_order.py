"""The order of samples is the same across batch sizes, ranks, threads and resumes."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import stoker

from support import comparable, cut_into, numbers, ranks, sequence_of, steps_of, write_shards

LAST = st.sampled_from(["short", "drop", "pad"])


def with_random_field(count, **options):
    return numbers(count, **options).map(lambda _, rng: {"noise": rng.random()}, random=True)


def valid_rows(batches):
    return sorted(row for batch in batches for row in batch.ids[batch.valid].tolist())


@settings(max_examples=120)
@given(
    st.integers(1, 150),
    st.integers(1, 12),
    st.integers(1, 6),
    LAST,
    st.booleans(),
    st.integers(1, 3),
    st.just(0) | st.integers(1, 40),
)
def test_each_row_once_and_equal_steps(count, size, world, last, shuffle, threads, lanes):
    assume(last != "drop" or count >= size * world)
    options = {"shuffle": shuffle, "last": last, "threads": threads, "lanes": lanes}
    loaders = ranks(numbers(count, block=7), size, world, **options)
    epochs = [list(loader) for loader in loaders]
    steps = count // (size * world) if last == "drop" else -(-count // (size * world))
    assert {len(epoch) for epoch in epochs} == {len(loader) for loader in loaders} == {steps}
    rows = [row for step in zip(*epochs, strict=True) for row in valid_rows(step)]
    assert len(rows) == len(set(rows)) == (steps * size * world if last == "drop" else count)
    assert shuffle or rows == sorted(rows)
    for batch in (batch for epoch in epochs for batch in epoch):
        assert batch["x"].tolist() == batch.ids.tolist()
        assert len(batch.ids) == size or (last == "short" and 1 <= len(batch.ids) < size)
        assert batch.valid.all() or last == "pad" or len(batch.ids) == 1


@settings(max_examples=120)
@given(
    st.integers(1, 90),
    st.tuples(st.integers(1, 9), st.integers(1, 5), st.integers(1, 3)),
    st.tuples(st.integers(1, 9), st.integers(1, 5), st.integers(1, 3)),
    st.sampled_from(["short", "pad"]),
    st.sampled_from([None, 7]),
    st.none() | st.integers(1, 40),
    st.sampled_from([numbers, with_random_field]),
    st.data(),
)
def test_resume_on_any_world_size_gives_the_same_values(
    count, old, new, last, block, lanes, make, draw
):
    data = make(count, block=block)
    first = ranks(data, *old[:2], threads=old[2], shuffle=True, seed=3, last=last, lanes=lanes)
    order = {"shuffle": True, "seed": 3, "lanes": first[0].state_dict()["lanes"]}
    before = steps_of(first, draw.draw(st.integers(0, len(first[0]) - 1)))
    (state,) = {json.dumps(loader.state_dict()) for loader in first}
    second = ranks(data, *new[:2], threads=new[2], seed=99, last=last)
    for loader in second:
        loader.load_state_dict(json.loads(state))
    for epoch, steps in enumerate([before + steps_of(second), steps_of(second)]):
        assert steps == cut_into(sequence_of(data, epoch, **order), steps)


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    data = stoker.open(write_shards(tmp_path_factory.mktemp("shards"), count=32))
    return data.decode(jpg=stoker.Image(size=12, crop="random", flip=0.5))


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 4), st.integers(0, 3))
def test_pixels_depend_on_neither_batch_ranks_nor_threads(crops, size, world, threads, prefetch):
    def pixels(loaders):
        batches = [batch for loader in loaders for batch in loader]
        return {
            row: image.tobytes()
            for batch in batches
            for row, image in zip(batch.ids[batch.valid], batch["jpg"][batch.valid], strict=True)
        }

    options = {"shuffle": True, "threads": threads, "prefetch": prefetch}
    assert pixels(ranks(crops, size, world, **options)) == pixels(ranks(crops, 32, 1, shuffle=True))


def test_epochs_and_seeds_differ(crops):
    loader = stoker.Loader(crops, 32)
    (first,), (second,) = loader, loader
    (other,) = stoker.Loader(crops, 32, seed=1)
    assert len({batch["jpg"].tobytes() for batch in (first, second, other)}) == 3
    orders = set()
    for seed in range(3):
        loader = stoker.Loader(numbers(50), 50, shuffle=True, seed=seed)
        orders |= {batch.ids.tobytes() for _ in range(3) for batch in loader}
    assert len(orders) == 9


def test_each_random_operation_has_its_own_numbers():
    data = with_random_field(20).map(lambda _, rng: {"more": rng.random()}, random=True)
    (batch,) = stoker.Loader(data, 20)
    assert len({*batch["noise"], *batch["more"]}) == 40


def test_a_single_shard_is_divided_evenly_among_ranks(tmp_path):
    data = stoker.open(write_shards(tmp_path, count=32, shards=1)).select_columns("cls")
    shares = [np.concatenate([b["cls"] for b in one]) for one in ranks(data, 4, 4, shuffle=True)]
    assert [len(share) for share in shares] == [8] * 4
    assert sorted(np.concatenate(shares)) == list(range(32))


def test_resuming_yields_the_remaining_batches():
    reference, first, second = (stoker.Loader(numbers(12), 1, shuffle=True) for _ in range(3))
    list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    assert comparable(list(second)) == comparable(list(reference)[3:])


@pytest.mark.parametrize("last", ["short", "drop", "pad"])
def test_a_state_after_the_last_batch_resumes_at_the_next_epoch(last):
    loader = stoker.Loader(numbers(10), 3, shuffle=True, last=last)
    final_state = [loader.state_dict() for _ in loader][-1]
    assert final_state == loader.state_dict()
    resumed = stoker.Loader(numbers(10), 3, last=last)
    resumed.load_state_dict(final_state)
    following = list(resumed)
    assert len(following) == len(loader) and comparable(following) == comparable(list(loader))


def test_a_remainder_too_small_for_the_new_world_size_is_dropped():
    old = stoker.Loader(numbers(10), 2, last="drop")
    list(islice(old, 4))
    new = stoker.Loader(numbers(10), 2, last="drop", rank=0, world_size=2)
    new.load_state_dict(old.state_dict())
    assert new.epoch == 1 and len(list(new)) == 2


def test_break_and_set_epoch():
    loader, reference = (stoker.Loader(numbers(12), 2, shuffle=True) for _ in range(2))
    epochs = [comparable(list(reference)) for _ in range(4)]
    assert comparable(next(iter(loader))) == epochs[0][0]
    loader.set_epoch(0)
    assert comparable(list(loader)) == epochs[0][1:]
    next(iter(loader))
    loader.set_epoch(3)
    assert comparable(list(loader)) == epochs[3]


def test_a_state_loaded_inside_a_loop_takes_effect_immediately():
    loader = stoker.Loader(numbers(6), 1)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    next(batches), next(batches)
    loader.load_state_dict(state)
    assert [int(batch.ids[0]) for batch in batches] == [1, 2, 3, 4, 5]


def test_resuming_reads_nothing_before_the_position():
    """Replaying 10^15 rows would never end."""
    loader = stoker.Loader(numbers(10**15), 4, shuffle=True)
    loader.load_state_dict(loader.state_dict() | {"position": 10**15 - 4})
    assert [len(batch.ids) for batch in loader] == [4]


@given(
    st.integers(1, 30), st.integers(1, 7), st.integers(0, 25), st.sampled_from(["short", "drop"])
)
def test_skip_leaves_out_exactly_those_steps(count, size, steps, last):
    assume(size <= count)
    skipped, read = (stoker.Loader(numbers(count), size, shuffle=True, last=last) for _ in "ab")
    skipped.skip(steps)
    for _ in range(steps):
        next(iter(read))
    assert skipped.state_dict() == read.state_dict()


def test_skip_within_a_loop_takes_effect_immediately_and_can_end_it():
    loader, seen = stoker.Loader(numbers(10), 1), []
    for batch in loader:
        seen += batch.ids.tolist()
        loader.skip(3)
    assert seen == [0, 4, 8] and loader.epoch == 1
    loader.skip(10**15)
    assert (loader.epoch, next(iter(loader)).ids.tolist()) == (10**14 + 1, [2])


@pytest.mark.parametrize("lanes", [None, 6])
def test_a_growing_batch_size_keeps_the_sequence(lanes):
    data = with_random_field(200, block=9)
    loaders, steps = ranks(data, 1, 3, shuffle=True, lanes=lanes), []
    order = {"shuffle": True, "lanes": loaders[0].state_dict()["lanes"]}
    loops = [iter(loader) for loader in loaders]
    while step := steps_of(loops, 1):
        steps += step
        for loader in loaders:
            loader.batch_size *= 3
    assert [len(step) for step in steps] == [3, 9, 27, 81, 80]
    assert steps == cut_into(sequence_of(data, **order), steps)


def test_a_refused_batch_size_changes_nothing():
    loader = stoker.Loader(numbers(10), 2, last="drop")
    for size in (0, 11, "4"):
        with pytest.raises(ValueError, match=r"batch_size|no step"):
            loader.batch_size = size
    assert loader.batch_size == 2 and len(list(loader)) == 5
