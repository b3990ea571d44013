"""`stoker.blend`: weights, passes, and sources with different fields."""

import os
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.errors import FieldError, OptionError
from stoker.extend import Ragged, Source

from documents import documents
from support import comparable, numbers, ranks, write_shards, write_tar


def epoch(data, batch_size=1000, number=0, **options):
    """Returns the source, and the row within it, at each position of epoch `number`."""
    loader = stoker.Loader(data, batch_size, **options)
    loader.set_epoch(number)
    batches = list(loader)
    return tuple(
        np.concatenate([getattr(batch, name) for batch in batches])
        for name in ("sources", "source_ids")
    )


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=12), st.booleans())
def test_weights_are_met_throughout_an_epoch(weights, shuffle):
    data = stoker.blend([numbers(500)] * len(weights), weights, 4000)
    sources, _ = epoch(data, 4000, shuffle=shuffle)
    for source, weight in enumerate(weights):
        surplus = np.cumsum(sources == source) - np.arange(1, 4001) * weight / sum(weights)
        assert np.abs(surplus).max() < 5
        assert not surplus[sum(weights) - 1 :: sum(weights)].round(6).any()


@pytest.mark.parametrize("weights", [[8, 2], [5, 3, 2], [1, 1], [83, 17]])
def test_many_lanes_together_meet_round_weights_and_each_rank_gets_a_mix(weights):
    data = stoker.blend([numbers(5000 + n, block=9) for n in range(len(weights))], weights, 2000)
    sources, _ = epoch(data, shuffle=True, lanes=256)
    surplus = np.cumsum(sources == 0) - np.arange(1, 2001) * weights[0] / sum(weights)
    assert np.abs(surplus).max() < 8
    one_rank, _ = epoch(data, 128, shuffle=True, lanes=256, rank=0, world_size=2)
    assert abs((one_rank[:128] == 0).mean() - weights[0] / sum(weights)) < 0.15


def test_a_source_that_runs_out_starts_a_newly_shuffled_pass():
    sources, rows = epoch(stoker.blend([numbers(20), numbers(500)], [1, 1], 200), shuffle=True)
    passes = rows[sources == 0].reshape(5, 20)
    assert (np.sort(passes) == np.arange(20)).all()
    assert len({tuple(pass_rows) for pass_rows in passes}) == 5


def test_an_empty_source_is_an_error():
    with pytest.raises(OptionError, match="Dataset 1 of the blend has no rows"):
        stoker.blend([numbers(3), numbers(0)], [1, 1])


@pytest.mark.parametrize("lanes", [0, 4])
def test_a_source_larger_than_its_share_continues_in_the_next_epoch(lanes):
    inner = stoker.blend([numbers(96, block=7), numbers(6)], [1, 1], 64)
    for data in (inner, stoker.blend([inner], length=32)):
        data = data.map(lambda row: row)
        loader = stoker.Loader(data, 60, shuffle=True, lanes=lanes)
        seen = Counter(x for _ in range(192 // len(data)) for b in loader for x in b["x"].tolist())
        assert seen == {x: 17 if x < 6 else 1 for x in range(96)}


def test_repetitions_set_how_often_each_row_is_read():
    data = stoker.blend([numbers(10), numbers(50), numbers(7)], repetitions=[2, 1.2, 0])
    assert len(data) == 80
    total = np.zeros(50, int)
    for number in range(5):
        sources, rows = epoch(data, number=number, shuffle=True)
        assert np.bincount(rows[sources == 0]).tolist() == [2] * 10
        total += np.bincount(rows[sources == 1], minlength=50)
        assert total.sum() == 60 * (number + 1) and np.ptp(total) <= 1
    assert (total == 6).all()


@pytest.mark.parametrize("lanes", [0, 7, 256, 2048])
@pytest.mark.parametrize("weights", [None, [3, 10]])
def test_weights_like_the_sizes_give_every_row_once(lanes, weights):
    data = stoker.blend([numbers(300, block=9), numbers(1000)], weights)
    sources, rows = epoch(data, number=2, shuffle=True, lanes=lanes)
    assert sorted(zip(sources, rows, strict=True)) == [
        (source, row) for source, count in enumerate([300, 1000]) for row in range(count)
    ]


def test_indexing_gives_the_unshuffled_blend():
    data = stoker.blend([numbers(3), numbers(60)], [1, 2], 90, source_field="from")
    sources, rows = epoch(data)
    assert (data["from"] == sources).all() and (data["x"] == rows).all()
    assert rows[sources == 0].tolist() == [0, 1, 2] * 10
    assert rows[sources == 1].tolist() == list(range(60))
    assert data[-1] == {"x": rows[-1], "from": sources[-1]}
    assert len(data[:0]["x"]) == 0
    chosen = data.filter(lambda row: row["from"] == 1, columns=["from"])
    assert sorted(epoch(chosen, shuffle=True)[1]) == list(range(60))


def test_rows_cannot_be_chosen_from_a_blend_that_reads_part_of_a_source():
    partial = stoker.blend([documents([2] * 90), documents([2] * 10)], [1, 1])
    for data in (partial, partial.pack("tokens", 4), stoker.blend([partial], repetitions=[3])):
        with pytest.raises(OptionError, match=r"only 50 rows of source 0.*select on the sources"):
            data.select([0])
        with pytest.raises(OptionError, match="filter on the sources"):
            data.filter(bool)


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_rank_gets_a_mix_of_the_sources(shuffle):
    data = stoker.blend([numbers(1000), numbers(1000)])
    for rank in range(2):
        assert 0.4 < epoch(data, rank=rank, world_size=2, shuffle=shuffle)[0].mean() < 0.6


def test_with_lanes_a_rank_reads_its_own_blocks_a_few_at_a_time():
    data = stoker.blend([numbers(20_000, block=100), numbers(9_001, block=100), numbers(3)])
    for loader in ranks(data, 50, 4, shuffle=True, lanes=8):
        batches = [
            set(zip(batch.sources.tolist(), (batch.source_ids // 100).tolist(), strict=True))
            for batch in loader
        ]
        # The sources have 291 blocks, and each of the 4 ranks should read about a quarter of them.
        assert len(set().union(*batches)) < 1.2 * 291 / 4
        # 2 lanes each read up to 2 blocks of the 2 large sources. The small source adds one more.
        assert max(map(len, batches)) <= 2 * 2 * 2 + 1


def test_a_huge_blend_resumes_at_its_last_batch():
    data = stoker.blend([numbers(10**15), numbers(7), numbers(10**9)], [5, 3, 2], 10**18)
    loader = stoker.Loader(data, 6400, shuffle=True)
    loader.load_state_dict(loader.state_dict() | {"epoch": 10**6, "position": 10**18 - 6400})
    (batch,) = loader
    assert np.abs(np.bincount(batch.sources) - [3200, 1920, 1280]).max() <= 2
    assert (batch["x"] == batch.source_ids).all()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files in /proc")
def test_hundreds_of_sources_keep_few_files_open(tmp_path):
    def open_files():
        return len(os.listdir("/proc/self/fd"))

    before = open_files()
    paths = [write_tar(tmp_path / f"{n}.tar", {"a.cls": b"%d" % n}) for n in range(300)]
    seen = []
    for batch in stoker.Loader(stoker.blend(map(stoker.open, paths)), 50, shuffle=True, threads=2):
        assert (batch["cls"] == batch.sources).all()
        assert open_files() < before + 20
        seen += batch.sources.tolist()
    assert sorted(seen) == list(range(300))


def test_sources_may_differ_in_fields_features_and_maps(tmp_path):
    images = stoker.open(write_shards(tmp_path, 6)).select_columns(["jpg", "cls"])
    words = numbers(6).map(lambda row: {"cls": f"word {row['x']}", "twice": row["x"] * 2})
    data = stoker.blend([images, words]).decode(jpg=stoker.Image(size=8))
    assert list(data.features) == ["jpg", "cls", "x", "twice"]
    for batch_size in (1, 12):
        for batch in stoker.Loader(data, batch_size, shuffle=True):
            assert list(batch) == ["jpg", "cls", "x", "twice"]
            for i, (source, row) in enumerate(zip(batch.sources, batch.source_ids, strict=True)):
                assert batch["cls"][i] == (f"word {row}" if source else row)
                assert batch["twice"][i] == (2 * row if source else None)
                assert batch["jpg"][i] is None if source else batch["jpg"][i].shape == (8, 8, 3)
    assert Counter(data["twice"]) == {None: 6, **dict.fromkeys(range(0, 12, 2), 1)}
    with pytest.raises(FieldError, match="Did you mean 'jpg'"):
        data.decode(jpeg=stoker.Raw())


class Pairs(Source):
    def __init__(self, value, dtype):
        self.value = np.array(value, dtype)
        self.features = {"x": stoker.Sequence(stoker.Value(dtype))}

    def __len__(self):
        return 4

    def read(self, rows, fields, reading):
        return {"x": Ragged(np.full(2 * len(rows), self.value), np.arange(len(rows) + 1) * 2)}


def test_numbers_are_widened_only_where_that_is_exact():
    uint16, int16, uint64 = (
        stoker.open(Pairs(*value_and_dtype))
        for value_and_dtype in [(65535, "uint16"), (-1, "int16"), (2**64 - 1, "uint64")]
    )
    column = stoker.blend([uint16, int16])["x"]
    assert column.dtype == np.int32 and set(column.ravel()) == {65535, -1}
    assert {int(row[0]) for row in stoker.blend([uint64, int16])["x"]} == {2**64 - 1, -1}


@pytest.mark.parametrize(
    ("other", "layout"),
    [
        ({"x": [[0.5], [1.5, 2.5]] * 20}, {}),
        ({"y": list(range(40))}, {"layout": "padded", "mask": True}),
    ],
)
def test_batches_of_different_sources_do_not_depend_on_prefetch(monkeypatch, other, layout):
    monkeypatch.setattr("stoker.loader.task_size._TASK_SECONDS", 1e9)
    first = stoker.open({"x": [[1], [2, 3]] * 20}).decode(x=stoker.Sequence(**layout))
    data = stoker.blend([first, stoker.open(other)])
    assert comparable([*stoker.Loader(data, 1)]) == comparable(
        [*stoker.Loader(data, 1, prefetch=0)]
    )


@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_bad_samples_keep_sources_aligned_with_values(on_error):
    data = stoker.blend([numbers(20, bad=[3, 4]), numbers(20)], source_field="from")
    for batch_size in (1, 8):
        batches = list(stoker.Loader(data, batch_size, shuffle=True, on_error=on_error))
        assert sum(batch.valid.sum() for batch in batches) == 38
        for batch in batches:
            assert (batch["x"] == batch.source_ids).all() and (batch["from"] == batch.sources).all()
    with pytest.raises(stoker.DataError, match=r"row [34], field 'x'"):
        list(stoker.Loader(data, 8, shuffle=True))


def test_a_state_is_accepted_only_by_a_blend_with_the_same_shares():
    sources = [numbers(10), numbers(20)]
    state = stoker.Loader(stoker.blend(sources, [0.7, 0.3], 45), 4).state_dict()
    same = pickle.loads(pickle.dumps(stoker.blend(sources, np.array([7, 3]), 45)))
    stoker.Loader(same, 4).load_state_dict(state)
    assert comparable(same[:]) == comparable(stoker.blend(sources, [7, 3], 45)[:])
    for other in (stoker.blend(sources, [6, 4], 45), stoker.blend(sources[::-1], [7, 3], 45)):
        with pytest.raises(stoker.StateError):
            stoker.Loader(other, 4).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1]}, "list of 2 finite numbers"),
        ({"weights": [1, -1]}, "none negative"),
        ({"weights": [0, 0]}, "not all zero"),
        ({"weights": [1, float("nan")]}, "finite"),
        ({"weights": 3}, "list of 2"),
        ({"length": 0}, "at least 1"),
        ({"length": 2**63}, "2\\*\\*62"),
        ({"repetitions": [0.01, 0.01]}, "not 0"),
        ({"repetitions": [1, 1], "length": 5}, "alone"),
        ({"source_field": "x"}, "another source_field"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(OptionError, match=message):
        stoker.blend([numbers(3), numbers(4)], **options)[0]


@pytest.mark.parametrize(
    "options", [{"weights": [1000, 1]}, {"length": 1}, {"repetitions": [1, 0.2]}]
)
def test_a_source_whose_share_rounds_to_no_row_is_an_error(options):
    with pytest.raises(OptionError, match=r"Datasets \[1\] of a blend would never be read"):
        stoker.blend([numbers(5), numbers(4)], **options)
    assert len(stoker.blend([numbers(5), numbers(4)], [1, 0])) == 9


def values_by_source(data, field, batch_size):
    """Returns an epoch's values of a field, sorted by source and then by row."""
    samples = (
        (source, row, value)
        for batch in stoker.Loader(data, batch_size)
        for source, row, value in zip(batch.sources, batch.source_ids, batch[field], strict=True)
    )
    return [value for *_, value in sorted(samples, key=lambda sample: sample[:2])]


@pytest.mark.parametrize("fills", [(0, None), (None, -100), (0, -100), (7, 7)])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_each_source_fills_its_own_nulls(fills, batch_size):
    sources = [stoker.open({"y": [1, None]}).decode(y=stoker.Value(fill=fill)) for fill in fills]
    assert values_by_source(stoker.blend(sources), "y", batch_size) == [1, fills[0], 1, fills[1]]


def test_a_mask_in_only_some_sources_is_refused():
    data = stoker.open({"y": [1, None]})
    with pytest.raises(OptionError, match="mask=True in only some"):
        stoker.blend([data, data.decode(y=stoker.Value(mask=True))])[0]


def test_timestamps_are_converted_to_one_unit_at_any_batch_size():
    def days(day, unit):
        return stoker.open({"t": np.array([day] * 4, f"datetime64[{unit}]")})

    data = stoker.blend([days("2020-01-01", "ms"), days("2020-01-01", "ns")]).with_format("torch")
    for batch_size in (1, 8):
        assert {int(t) for t in values_by_source(data, "t", batch_size)} == {1577836800 * 10**9}
    with pytest.raises(OptionError, match="cannot hold every value"):
        stoker.blend([days("9999-01-01", "ms"), days("2020-01-01", "ns")])[:]
