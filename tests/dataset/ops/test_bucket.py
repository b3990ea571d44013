"""`Dataset.bucket`."""

import numpy as np
import pytest

import stoker
from stoker.errors import OptionError

from documents import documents, log_normal
from support import numbers, ranks, write_tar

LENGTHS = log_normal(30_000, 100)


def padding(batches):
    """Returns the share of padding when each array of lengths is padded to its longest."""
    return 1 - sum(b.sum() for b in batches) / sum(b.max() * len(b) for b in batches)


def steps(data, batch_size, world_size=1, **options):
    """Returns the batches of all ranks for one shuffled epoch."""
    loaders = ranks(data.select_columns("x"), batch_size, world_size, shuffle=True, **options)
    return [batch for loader in loaders for batch in loader]


@pytest.mark.parametrize(
    ("batch_size", "world_size", "group", "lanes"),
    [(32, 1, None, 0), (7, 5, None, 0), (16, 2, 32, 0), (16, 4, None, 4)],
)
def test_batches_waste_little_padding(batch_size, world_size, group, lanes):
    source = documents(LENGTHS, block=500)
    batches = steps(source.bucket("tokens", group=group), batch_size, world_size, lanes=lanes)
    assert padding([LENGTHS[batch["x"]] for batch in batches]) < 0.1
    assert padding([LENGTHS[batch["x"]] for batch in steps(source, batch_size, lanes=0)]) > 0.6
    assert sorted(np.concatenate([b.ids[b.valid] for b in batches])) == list(range(len(LENGTHS)))


def test_groups_are_shuffled_within_a_window():
    def share_of_increases(data):
        means = np.array([LENGTHS[batch["x"]].mean() for batch in steps(data, 64)])
        return (np.diff(means[:128]) > 0).mean()

    assert share_of_increases(documents(LENGTHS).bucket("tokens")) == 0
    assert 0.35 < share_of_increases(documents(LENGTHS).bucket("tokens", group=64)) < 0.65


def test_each_epoch_makes_different_batches():
    loader = stoker.Loader(documents(LENGTHS[:2000]).bucket("tokens", window=256), 16, shuffle=True)
    first, second = ({frozenset(batch.ids.tolist()) for batch in loader} for _ in range(2))
    assert len(first & second) == 0


def test_a_blend_is_bucketed_by_the_lengths_of_the_rows_that_the_epoch_draws():
    sources = [documents(LENGTHS[:3000]), documents(LENGTHS[3000:] // 2)]
    data = stoker.blend(sources, [1, 1], 16_384).rename_columns({"tokens": "t"}).bucket("t")
    batches = list(stoker.Loader(data, 32, shuffle=True))
    assert padding([np.array([len(row) for row in batch["t"]]) for batch in batches]) < 0.1
    assert sum(batch.sources.sum() for batch in batches) == 8192


def test_a_selection_stays_bucketed():
    data = documents(LENGTHS).bucket("tokens").filter(lambda b: b["x"] % 3 > 0, ["x"], batched=True)
    assert padding([LENGTHS[batch["x"]] for batch in steps(data.select(slice(9, None)), 32)]) < 0.1


def test_with_lanes_a_rank_reads_only_its_share_of_the_blocks():
    data = documents(LENGTHS, block=300).bucket("tokens").select_columns("x")
    for loader in ranks(data, 64, 4, shuffle=True, lanes=8):
        assert len({block for batch in loader for block in batch["x"] // 300}) <= 100 / 4 + 4


@pytest.mark.parametrize(
    "make",
    [
        lambda n: "é" * n,
        bytes,
        int,
        lambda n: n / 100,
        lambda n: np.zeros((2, n)),
        lambda n: [0] * n,
    ],
)
def test_anything_with_a_size_can_be_bucketed(make):
    sizes = [3, None, 9, 1, 4]
    data = numbers(5).map(lambda row: {"v": sizes[row["x"]] and make(sizes[row["x"]])}).bucket("v")
    assert next(iter(stoker.Loader(data, 5))).ids.tolist() == [2, 4, 0, 3, 1]
    assert data["x"].tolist() == [0, 1, 2, 3, 4]


def test_bad_rows_are_reported_by_the_loader_and_not_by_bucket(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.txt": b"x", "b.txt": b"\xff", "c.txt": b"xyz"})
    data = stoker.open(path).bucket("txt")
    assert [batch["txt"] for batch in stoker.Loader(data, 3, on_error="skip")] == [["xyz", "x"]]
    with pytest.raises(stoker.DataError, match="not UTF-8"):
        list(stoker.Loader(data, 3))


def test_a_value_without_a_size_is_refused():
    with pytest.raises(OptionError, match="holds a dict, which has no length"):
        numbers(3).map(lambda row: {"v": {"a": 1}}).bucket("v")
