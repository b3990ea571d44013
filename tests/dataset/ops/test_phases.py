"""`stoker.phases`, named blends, and the states that survive a change of mixture."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.errors import OptionError
from stoker.storage.files import digest

from documents import documents
from support import cut_into, numbers, ranks, sequence_of, steps_of

SIZES = {"web": 900, "code": 400, "math": 23}
WEIGHTS = st.dictionaries(st.sampled_from([*SIZES]), st.integers(1, 4), min_size=1)
PHASES = st.lists(st.tuples(WEIGHTS, st.integers(12, 60)), min_size=1, max_size=3)
ORDERS = st.fixed_dictionaries({"shuffle": st.booleans(), "lanes": st.sampled_from([0, 4, 6])})


def source(name):
    return numbers(SIZES[name], block=10).map(lambda row: {"name": name})


def blend(weights, length):
    return stoker.blend({name: source(name) for name in weights}, weights, length)


def run_of(phases):
    return stoker.phases([blend(*phase) for phase in phases])


@given(WEIGHTS, st.integers(12, 99), ORDERS)
def test_draws_depend_on_neither_the_length_nor_the_order_of_the_names(weights, length, order):
    longer = blend(dict(reversed(weights.items())), 100)
    assert sequence_of(blend(weights, length), **order) == sequence_of(longer, **order)[:length]


@given(PHASES, ORDERS)
def test_each_lane_of_a_source_goes_on_where_it_stopped(phases, order):
    lanes = max(order["lanes"] * order["shuffle"], 1)
    epochs = range(1 + order["shuffle"])
    samples = [row for epoch in epochs for row in sequence_of(run_of(phases), epoch, **order)]
    for name in {"web", "code"} & {name for weights, _ in phases for name in weights}:
        alone = [x for _, x, _ in sequence_of(blend({name: 1}, SIZES[name]), **order)]
        drawn = [x for _, x, other in samples if other == name]
        for lane in range(lanes):
            stream = alone[lane::lanes]
            in_lane = [x for x in drawn if x in stream]
            assert len(in_lane) >= len(stream) or in_lane == stream[: len(in_lane)]


@settings(max_examples=40)
@given(PHASES, PHASES, ORDERS, st.integers(1, 4), st.integers(1, 4), st.data())
def test_a_run_resumes_with_any_other_future(phases, later, order, before, after, draw):
    first = ranks(run_of(phases), 3, before, **order)
    steps = steps_of(first, draw.draw(st.integers(1, len(first[0]))))
    (state,) = {json.dumps(loader.state_dict()) for loader in first}
    left, kept = sum(map(len, steps)), []
    for weights, length in phases:
        if left > length:
            kept.append((weights, length))
        elif left > 0:  # The current phase is cut short, or lengthened.
            kept.append((weights, max(left + draw.draw(st.sampled_from([0, 5, 70])), 12)))
        left -= length
    second = ranks(data := run_of(kept + later), 2, after)
    for loader in second:
        loader.load_state_dict(json.loads(state))
    steps += steps_of(second)
    assert steps == cut_into(sequence_of(data, **order), steps)


def test_a_plain_blend_goes_on_as_a_longer_one_or_as_a_first_phase():
    weights = {"web": 3, "code": 1}
    loader = stoker.Loader(blend(weights, 40), 8, shuffle=True, lanes=4)
    loader.skip(12)
    expected = loader.rebuild(2, epoch=2)["x"]
    for data in (blend(weights, 1000), run_of([(weights, 200), ({"math": 1}, 50)])):
        resumed = stoker.Loader(data, 8)
        resumed.load_state_dict(loader.state_dict())
        assert next(iter(resumed))["x"].tolist() == expected.tolist()


def test_a_list_of_sources_goes_on_under_their_numbers_as_names():
    sources = [numbers(30 + n) for n in range(11)]
    loader = stoker.Loader(stoker.blend(sources), 40, shuffle=True)
    loader.skip(2)
    named = stoker.blend({str(n): source for n, source in enumerate(sources)})
    resumed = stoker.Loader(stoker.phases([named, blend({"web": 1}, 20)]), 40)
    resumed.load_state_dict(loader.state_dict())
    assert next(iter(resumed))["x"].tolist() == next(iter(loader))["x"].tolist()


@pytest.mark.parametrize("lanes", [0, 6, 64])
def test_phases_without_weights_give_each_row_once_in_every_phase_and_epoch(lanes):
    both = stoker.blend({"a": numbers(23, block=4), "b": numbers(40, block=4)})
    loader = stoker.Loader(stoker.phases([both] * 3), 63, shuffle=True, lanes=lanes)
    for batch in (*loader, *loader):
        assert len(set(zip(batch.sources, batch.source_ids, strict=True))) == 63


def test_a_phase_can_be_cut_short_before_a_rare_source_has_had_a_row(caplog):
    weights = {"web": 999, "math": 1}
    loader = stoker.Loader(blend(weights, 5000), 8, shuffle=True)
    loader.skip(1)
    resumed = stoker.Loader(run_of([(weights, 8), ({"code": 1}, 16)]), 8)
    resumed.load_state_dict(loader.state_dict())
    assert [set(batch["name"]) for batch in resumed] == [{"code"}] * 2
    assert "['math'] have a share of under one row" in caplog.text


def test_a_new_phase_keeps_the_class_numbers_of_the_earlier_ones():
    def pets(*names):
        return stoker.open({"pet": list(names)}).decode(pet=stoker.ClassLabel(names))

    first = stoker.blend({"a": pets("dog", "fish"), "b": pets("cat")})
    run = stoker.phases([first, stoker.blend({"c": pets("ant", "dog"), "d": pets("bee")})])
    assert run.features["pet"].names == ("cat", "dog", "fish", "ant", "bee")
    assert run["pet"][:3].tolist() == first["pet"].tolist()
    assert sorted(run["pet"][3:]) == [1, 3, 4]


def test_more_repetitions_are_refused_with_the_reason():
    once, twice = (stoker.blend([numbers(5), numbers(7)], repetitions=[n, n]) for n in (1, 2))
    with pytest.raises(stoker.StateError, match="same proportions, but from other weights or rep"):
        stoker.Loader(twice, 2).load_state_dict(stoker.Loader(once, 2).state_dict())


def test_ranks_keep_their_blocks_across_phases_and_epochs():
    web, code = numbers(80_000, block=1000), numbers(40_000, block=1000)
    both = stoker.blend({"web": web, "code": code}, [3, 1], 301)
    for data in (
        both,
        stoker.phases([both, stoker.blend({"web": web, "code": code}, [1, 1], 299)]),
    ):
        loader = stoker.Loader(data, 5, shuffle=True, lanes=8, rank=1, world_size=4)
        batches = [batch for _ in range(3) for batch in loader]
        rows = np.concatenate([(b.sources * 10**6 + b.source_ids)[b.valid] for b in batches])
        assert len(set(rows // 1000)) == 2 * 2


MAIN, FINAL = ({"web": 3, "code": 1}, 40), ({"web": 1, "math": 1}, 40)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: run_of([({"web": 1, "code": 1}, 40), FINAL]), r"phase 0 had the weights .*0\.75"),
        (lambda: run_of([MAIN, ({"web": 1}, 40)]), "phase 1 had the weights .*row 50"),
        (lambda: run_of([(MAIN[0], 44), FINAL]), "phase 0 ended after 40 rows"),
        (lambda: run_of([MAIN, (FINAL[0], 4), MAIN]), "phase 1 has delivered 10 rows"),
        (lambda: run_of([MAIN, (FINAL[0], 4)]), "delivered 50 rows, and this dataset has 44"),
        (
            lambda: stoker.blend({"web": numbers(901), "code": source("code")}, [3, 1], 80),
            "in source 'web', it had 900 rows, not 901",
        ),
        (lambda: numbers(80), "it was a blend"),
    ],
)
def test_a_refused_state_says_what_differs(data, message):
    loader = stoker.Loader(run_of([MAIN, FINAL]), 10, shuffle=True)
    loader.skip(5)
    with pytest.raises(stoker.StateError, match=message):
        stoker.Loader(data(), 10).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    "change", [{"phases": []}, {"phases": [1]}, {"sources": {}}, {"sources": {"web": {}}}]
)
def test_a_damaged_history_is_refused(change):
    loader = stoker.Loader(blend({"web": 1}, 20), 10)
    state = loader.state_dict()
    state["identity"] = json.dumps(json.loads(state["identity"]) | change)
    with pytest.raises(stoker.StateError, match="damaged"):
        loader.load_state_dict(state)


@pytest.mark.parametrize("order", [{}, {"shuffle": True}, {"shuffle": True, "lanes": 6}])
def test_stats_count_what_all_ranks_have_drawn_even_before_a_resume(order):
    packs = {"a": documents([8] * 30).pack("tokens", 8), "b": documents([4] * 14).pack("tokens", 8)}
    data = stoker.phases([stoker.blend(packs, [3, 1], 31), stoker.blend(packs, [1, 2], 29)])
    loaders = ranks(data, 5, 2, **order)
    batches = [batch for one in loaders for batch in (*one, *islice(one, 4))]
    a, b = np.bincount(np.concatenate([batch.sources for batch in batches])).tolist()
    (resumed := stoker.Loader(data, 1)).load_state_dict(loaders[0].state_dict())
    assert resumed.stats()["sources"] == {
        "a": {"rows": a, "tokens": 8 * a, "passes": a / 30},
        "b": {"rows": b, "tokens": 8 * b, "passes": b / 7},
    }
    assert f"Source 'a': {8 * a} tokens" in str(resumed.stats())


def test_a_source_has_one_number_in_all_phases_and_each_phase_its_own_functions():
    web, code = numbers(9), numbers(5)
    negated = web.map(lambda row: {"x": -row["x"]})
    first = stoker.blend({"web": web}, length=2, source_field="from")
    second = stoker.blend({"code": code, "web": negated}, [1, 1], 4, source_field="from")
    (batch,) = stoker.Loader(stoker.phases([first, second]), 6)
    assert (batch["from"] == batch.sources).all()
    assert batch["x"][batch.sources == 0].tolist() == [0, 1, -2, -3]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: stoker.phases([]), "one or more blends"),
        (lambda: stoker.phases([stoker.blend([numbers(3)])]), "not a blend of named"),
        (lambda: stoker.phases([stoker.blend({"a": numbers(n)}) for n in (3, 4)]), "a new name"),
        (lambda: stoker.blend({"a": numbers(3)}, {"b": 1}), r"the keys \['a'\], not \['b'\]"),
        (lambda: stoker.blend({1: numbers(3)}), "must be text"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(OptionError, match=message):
        build()


@pytest.mark.parametrize(("lanes", "expected"), [(0, "b2af8cca93f8"), (6, "50d2c3429bb8")])
def test_the_order_is_frozen(lanes, expected):
    """Saved states depend on these values. If the test fails, fix the code."""
    whole = stoker.blend({name: source(name) for name in SIZES}, repetitions=[0.1, 0.25, 2])
    data = stoker.phases([blend({"web": 0.7, "code": 0.3}, 101), whole, blend(*FINAL)])
    samples = sequence_of(data, 1, shuffle=True, seed=7, lanes=lanes)
    assert digest(json.dumps(samples).encode())[:12] == expected
