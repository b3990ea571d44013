"""A user's own format, written with nothing but `stoker.extend`."""

import json
import threading

import numpy as np
import pytest

import stoker
from stoker import extend
from stoker.formats import registry

RECORD_BYTES = 8


class Counters(extend.RecordSource):
    """Files of little-endian int64 records."""

    def __init__(self, files):
        self.files, self.features = files, {"value": stoker.Value("int64")}

    @property
    def file_starts(self):
        return np.cumsum([0, *self.files.sizes // RECORD_BYTES])

    def __len__(self):
        return int(self.file_starts[-1])

    def extents(self, rows, fields):
        numbers = np.searchsorted(self.file_starts, rows, "right") - 1
        starts = (rows - self.file_starts[numbers]) * RECORD_BYTES
        return extend.Extents(numbers, starts, np.full_like(rows, RECORD_BYTES))

    def read(self, rows, fields, reading):
        records = self.files.read(*self.extents(rows, fields), reading.runtime)
        return {name: records.data.view("<i8") for name in fields}

    def describe(self, row):
        numbers, starts, _ = self.extents(np.array([row]), [])
        return f"{self.files.label(numbers[0])}, record {starts[0] // RECORD_BYTES}"


class LargeBlocks(Counters):
    def blocks(self, fields):
        return extend.Blocks(self.file_starts, 1 << 28, len(self.files) << 28)


class Survey(extend.Source):
    def __init__(self, files):
        numbers = {files.name(number): number for number in range(len(files))}
        with files.open(numbers["survey.json"]) as file:
            self.count = json.load(file)["count"]
        self.files, self.features = files, {"row": stoker.Value("int64")}

    def __len__(self):
        return self.count

    def read(self, rows, fields, reading):
        return {name: rows.copy() for name in fields}


@pytest.fixture(autouse=True)
def formats(monkeypatch):
    monkeypatch.setattr(registry, "FORMATS", dict(registry.FORMATS))
    extend.register_format("counters", Counters, suffixes="counts")
    extend.register_format("large-blocks", LargeBlocks)


@pytest.fixture
def folder(tmp_path):
    for number, values in enumerate(np.arange(200, dtype="<i8").reshape(8, 25)):
        values.tofile(tmp_path / f"part-{number}.counts")
    return tmp_path


def shuffled(data, **options):
    return np.concatenate([b["value"] for b in stoker.Loader(data, 10, shuffle=True, **options)])


def test_a_record_source_gives_each_rank_its_own_files(folder):
    data = stoker.open(folder)
    assert data["value"].tolist() == list(range(200))
    ranks = [shuffled(data, lanes=2, rank=rank, world_size=2) for rank in range(2)]
    assert sorted(np.concatenate(ranks)) == list(range(200))
    assert not set(ranks[0] // 25) & set(ranks[1] // 25)


def test_large_blocks_are_shuffled_in_lanes(folder, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_SIZE", "1GiB")
    values = shuffled(stoker.open(folder / "*.counts", format="large-blocks"))
    assert sorted(values) == list(range(200)) != values.tolist()
    assert len(set(values[:50] // 25)) == 2
    assert len(set(shuffled(stoker.open(folder))[:50] // 25)) == 8


def test_remote_read_ahead_uses_the_extents(folder, s3, monkeypatch):
    data = s3.open(s3.upload(folder))
    planned, extents = threading.Event(), Counters.extents

    def recording(self, rows, fields):
        planned.set()
        return extents(self, rows, fields)

    def read(self, rows, fields, reading):
        assert planned.wait(60)
        return {"value": rows.copy()}

    monkeypatch.setattr(Counters, "extents", recording)
    monkeypatch.setattr(Counters, "read", read)
    assert sorted(shuffled(data)) == list(range(200))


def test_markers_take_precedence_over_suffixes(tmp_path):
    extend.register_format("survey", Survey, markers=[["old.json"], ["survey.json", "a.csv"]])
    (tmp_path / "a.csv").write_text("x\n1\n")
    assert list(stoker.open(tmp_path).features) == ["x"]
    (tmp_path / "survey.json").write_text('{"count": 3}')
    assert stoker.open(tmp_path)["row"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("markers", ["survey.json", ["survey.json"], [[]]])
def test_markers_are_lists_of_names(markers):
    with pytest.raises(ValueError, match="a list of lists of file names"):
        extend.register_format("survey", Survey, markers=markers)


def test_a_failed_read_names_a_record_of_that_file(folder):
    data = stoker.open(folder)
    (folder / "part-3.counts").unlink()
    with pytest.raises(stoker.StorageError, match=r"part-3.counts .*\(Reading record 4\.\)"):
        data[[0, 79, 199]]
