import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from voices import wav

import stoker

from support import numbers


def table(**fields):
    count = len(next(iter(fields.values())))
    return stoker.open(pa.table({"x": range(count), **fields}))


def rows_of(parts):
    return [part["x"].tolist() for part in parts]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 5), min_size=8, max_size=60), st.integers(0, 9), st.data())
def test_parts_cover_every_row_once(labels, seed, draw):
    counts = draw.draw(st.lists(st.integers(1, len(labels) // 3), min_size=1, max_size=2))
    data, labels = table(label=labels), np.array(labels)
    for stratify in None, "label":
        parts = rows_of(data.split(counts, seed=seed, stratify=stratify))
        assert [len(rows) for rows in parts[1:]] == counts
        assert sorted(np.concatenate(parts)) == list(range(len(data)))
        assert all(rows == sorted(rows) for rows in parts)
    quotas = np.bincount(labels, minlength=6) * counts[0] / len(labels)
    assert (abs(np.bincount(labels[parts[1]], minlength=6) - quotas) < 1).all()


@settings(max_examples=25)
@given(st.lists(st.integers(1, 30), min_size=3, max_size=20), st.sampled_from([None, "label"]))
def test_groups_stay_together_and_no_part_is_empty(sizes, stratify):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    data = table(group=groups, label=np.arange(len(groups)) % 3)
    parts = data.split([0.3, 0.1], group="group", stratify=stratify)
    assert all(parts) and sum(map(len, parts)) == len(data)
    assert sum(len(set(part["group"].tolist())) for part in parts) == len(sizes)


def test_groups_and_classes_get_their_shares():
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(601), [3000, *rng.integers(1, 20, 600)]))
    rare = (groups % 10 == 1) & (rng.random(len(groups)) < 0.5)
    data, seen = table(group=groups, label=np.where(rare, 2, groups % 2)), set()
    for seed in range(4):
        _, plain = data.split(0.2, seed=seed, group="group")
        _, both = data.split(0.2, seed=seed, group="group", stratify="label")
        assert abs(len(plain) / len(data) - 0.2) < 0.002 > abs(len(both) / len(data) - 0.2)
        assert abs((both["label"] == 2).sum() / rare.sum() - 0.2) < 0.04
        seen.add(tuple(both["x"]))
    assert len(seen) == 4


def test_every_row_is_equally_likely():
    data = table(label=[0] * 7 + [1] * 3, group=np.arange(10) // 2)
    for options in {}, {"stratify": "label"}, {"group": "group"}:
        held = [data.split(0.2, seed=seed, **options)[1]["x"] for seed in range(50)]
        assert np.bincount(np.concatenate(held), minlength=10).min() >= 3


def test_the_rows_never_change():
    data = table(label=["a", "b", None] * 10, group=np.arange(30) // 2)
    assert rows_of(data.split(4))[1] == [15, 20, 24, 29]
    assert rows_of(data.split(0.2, seed=1, stratify="label"))[1] == [3, 5, 11, 16, 21, 28]
    assert rows_of(data.split(0.2, group="group", stratify="label"))[1] == [2, 3, 12, 13, 20, 21]
    as_numbers = table(label=[7, 3, None] * 10).split(0.2, seed=1, stratify="label")
    assert rows_of(as_numbers)[1] == [3, 5, 11, 16, 21, 28]


def test_a_class_keeps_a_row_to_train_on():
    train, _ = table(label=[0, 1, *[2] * 9, *[3] * 9]).split(0.6, stratify="label")
    assert set(train["label"].tolist()) == {0, 1, 2, 3}


def test_parts_keep_their_blocks(tmp_path):
    pq.write_table(pa.table({"x": range(400)}), tmp_path / "a.parquet", row_group_size=20)
    shuffled = stoker.open(tmp_path / "a.parquet").select(np.arange(400) * 7 % 400)
    first = next(iter(stoker.Loader(shuffled.split(0.1)[0], 16, shuffle=True, lanes=2)))
    assert len(set(first["x"] // 20)) <= 4


def test_blends_are_split_by_their_unshuffled_rows():
    first, second = numbers(30).select(range(10)), numbers(30).select(range(10, 30))
    train, validation = stoker.blend([first, second]).split(0.3)
    loader = stoker.Loader(validation, 9, shuffle=True)
    for _ in range(2):
        assert [set(batch["x"]) for batch in loader] == [set(range(30)) - set(train["x"])]
    assert validation.config()["views"][-1]["view"] == "split"
    with pytest.raises(ValueError, match="Call split on the sources"):
        stoker.blend([first, second], length=9).split(0.3)
    with pytest.raises(ValueError, match="repeats some rows"):
        stoker.blend([first, second], repetitions=[2, 1]).split(0.3)
    for options in {}, {"source_field": "source"}:
        with pytest.raises(ValueError, match="repeats some rows"):
            stoker.blend([first, second, second], **options).split(0.3)


@pytest.mark.parametrize("size", [0, 1.0, -1, 10, True, "0.1", [], [0.8, 0.2], float("nan")])
def test_impossible_sizes(size):
    with pytest.raises(ValueError, match="size"):
        numbers(10).split(size)


def test_unusable_fields():
    data = table(group=["a", None, "b"], one=[1, 1, 1], tags=[[1], [2], [3]])
    with pytest.raises(stoker.DataError, match=r"no value in 'group'.*row 1"):
        data.split(1, group="group")
    with pytest.raises(ValueError, match="too few"):
        data.split(1, group="one")
    with pytest.raises(ValueError, match="stratify cannot use 'tags'"):
        data.split(1, stratify="tags")


def test_keys_must_be_values_that_a_loader_would_also_give():
    data = table(path=["a.wav"] * 40).map(lambda row, rng: {"y": rng.integers(9)}, random=True)
    assert len(data.split(4, group="x")[1]) == 4
    for call in (
        lambda: data.split(4, group="y"),
        lambda: data.balance("y"),
        lambda: data.join(table(z=range(9)), on="y", other_on="x", many_to_one=True, replace=True),
    ):
        with pytest.raises(ValueError, match="'y', because a random map changes it"):
            call()


def test_paths_that_are_decoded_are_no_keys(tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(np.zeros(9)))
    (tmp_path / "rows.csv").write_text("path,x\na.wav,1\na.wav,2\n")
    data = stoker.open(tmp_path / "rows.csv").decode(path=stoker.Audio(8000, pad=True))
    with pytest.raises(ValueError, match="call decode afterwards"):
        data.split(1, group="path")
