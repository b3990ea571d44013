"""The fingerprint that ties saved states and lists of bad rows to the files' contents."""

import json
import shutil

import numpy as np
import pytest

import stoker
from stoker.dataset import fingerprint
from stoker.dataset.ops.exclude import bad_row_list
from stoker.formats.base import Source
from stoker.loader import state_data
from stoker.storage.local import LocalStore

from support import numbers, write_shards


def write(folder, count, size=64):
    """Creates a folder with `count` files of random bytes."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(count):
        (folder / f"{number:04}.jpg").write_bytes(rng.bytes(size))
    return folder


def flip_bits(path, index=slice(None)):
    data = np.fromfile(path, np.uint8)
    data[index] ^= 1
    data.tofile(path)


def state_of(data):
    return stoker.Loader(data, 2).state_dict()


def load(state, data):
    stoker.Loader(data, 2).load_state_dict(state)


def as_version_1(stored):
    if "bad" in stored:  # It is a list of bad rows, and not a state.
        return {name: value for name, value in stored.items() if name != "content"} | {"format": 1}
    return stored | {
        "format": 1,
        "algorithm": 1,
        "identity": json.loads(stored["identity"])["identity"],
    }


def content_of(state):
    return json.loads(state["identity"])["content"]


@pytest.mark.parametrize(("count", "size"), [(1, 1 << 20), (70, 5000), (1500, 300)])
def test_one_changed_bit_in_small_data_is_refused(tmp_path, count, size):
    folder = write(tmp_path / "a", count, size)
    views = [lambda data: data, lambda data: stoker.blend([numbers(3), data.select([0])])]
    states = [state_of(view(stoker.open(folder))) for view in views]
    flip_bits(folder / f"{min(count - 1, 1):04}.jpg", size // 7)
    for view, state in zip(views, states, strict=True):
        with pytest.raises(stoker.StateError, match="other data"):
            load(state, view(stoker.open(folder)))


@pytest.mark.parametrize("pieces", [1, 200])
def test_every_file_of_large_data_is_sampled(tmp_path, monkeypatch, pieces):
    monkeypatch.setattr(state_data.describe, "__defaults__", (1000,))
    monkeypatch.setattr("stoker.storage.samples._TOTAL_PIECES", pieces)
    folder = write(tmp_path / "a", 40, 9000)
    seen = {content_of(state_of(stoker.open(folder)))}
    for path in folder.iterdir():
        flip_bits(path)
        seen.add(content_of(state_of(stoker.open(folder))))
    assert len(seen) == 41


def test_the_fingerprint_never_changes(tmp_path):
    """Saved states hold these values: a failure means that the code is wrong."""
    for name, size in {"a": 100, "b": 70 << 20}.items():
        (tmp_path / name).mkdir()
        pattern = np.resize(np.arange(251, dtype=np.uint8), size)
        for number, length in enumerate([size, 0, 50]):
            pattern[:length].tofile(tmp_path / name / f"{number}.jpg")
    fingerprints = [content_of(state_of(stoker.open(tmp_path / name))) for name in "ab"]
    assert fingerprints == ["7557f210b63e14df283d82d64c9a0f72", "d69fea39416b4e79f3eb012f77d49310"]


@pytest.mark.parametrize("max_files", [10, 100])
def test_the_same_data_loads_from_any_location(tmp_path, s3, monkeypatch, max_files):
    monkeypatch.setattr(fingerprint, "_MAX_FILES", max_files)
    monkeypatch.setattr(fingerprint, "_SAMPLED_FILES", 4)
    folder = write(tmp_path / "a", 40)
    copy = shutil.copytree(folder, tmp_path / "b", copy_function=shutil.copyfile)
    copies = [stoker.open(folder), stoker.open(copy), s3.open(s3.upload(folder))]
    for saved in copies:
        for data in copies:
            load(state_of(saved), data)
    state = state_of(copies[0])
    flip_bits(copy / "0004.jpg")
    with pytest.raises(stoker.StateError, match="same sizes, but other contents"):
        load(state, stoker.open(copy))


def test_many_files_are_read_once_on_each_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_CACHED_FILES", 10)
    folder, peek, files_read = write(tmp_path / "a", 300), LocalStore.peek, set()
    state, reopened = state_of(stoker.open(folder)), stoker.open(folder)

    def recording_peek(store, files, numbers, *ranges):
        files_read.update(numbers.tolist())
        return peek(store, files, numbers, *ranges)

    monkeypatch.setattr(LocalStore, "peek", recording_peek)
    assert state_of(reopened) == state and len(files_read) == 32
    monkeypatch.setenv("STOKER_CACHE", str(folder / "0000.jpg" / "unwritable"))
    assert state_of(reopened) == state and len(files_read) == 300


def test_a_version_1_state_says_why_it_is_refused(monkeypatch):
    state = state_of(numbers(10).select([1, 5]))
    load(as_version_1(state), numbers(10).select([1, 5]))
    with pytest.raises(stoker.StateError, match=r"2 rows, not 10.*differently.*changelog"):
        load(as_version_1(state), numbers(10))
    monkeypatch.setattr(Source, "corrections", lambda self: ["its title is not a row"])
    with pytest.raises(stoker.StateError, match=r"0\.1\.0.*its title is not a row"):
        load(as_version_1(state), numbers(10).select([1, 5]))
    load(state, numbers(10).select([1, 5]))


def test_a_list_of_bad_rows_is_refused_on_other_contents(tmp_path):
    folder, path = write(tmp_path / "a", 70), tmp_path / "bad.json"
    path.write_text(json.dumps(bad_row_list(stoker.open(folder)._node, {1: "bad"})))
    assert len(stoker.open(folder, exclude=path)) == 69
    flip_bits(folder / "0001.jpg")
    with pytest.raises(stoker.DataError, match="other data"):
        stoker.open(folder, exclude=path)


def test_a_version_1_list_never_silently_excludes_other_rows(tmp_path, monkeypatch, caplog):
    data, path = stoker.open(write_shards(tmp_path / "a", bad=[3])), tmp_path / "bad.json"
    with pytest.raises(stoker.DataError) as caught:
        data[3]
    lists = {
        row: as_version_1(bad_row_list(data._node, {row: str(caught.value)})) for row in (3, 4)
    }
    moved = shutil.move(tmp_path / "a", tmp_path / "b")

    def open_excluding(row):
        path.write_text(json.dumps(lists[row]))
        return stoker.open(moved, exclude=path)

    assert 3 not in open_excluding(3)["cls"] and not caplog.text
    assert len(open_excluding(4)) == 23 and "which can be read" in caplog.text
    source_class = type(data._node.source)
    monkeypatch.setattr(source_class, "corrections", lambda self: ["its rows have moved"])
    assert 3 not in open_excluding(3)["cls"]
    with pytest.raises(stoker.DataError, match="its rows have moved"):
        open_excluding(4)


def test_the_cached_hash_of_large_local_files_follows_their_content(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("stoker.dataset.fingerprint._CACHED_BYTES", 10)
    path = tmp_path / "a.txt"
    states = []
    for text in ("first line\n", "first line\n", "other line\n"):
        path.write_text(text * 3)
        states.append(stoker.Loader(stoker.open(path), 1).state_dict())
    assert list(cache.glob("indexes/fingerprint-*"))
    assert states[0] == states[1] and content_of(states[1]) != content_of(states[2])
