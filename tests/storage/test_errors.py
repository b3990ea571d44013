"""A failed read says which file it concerns, so that the dataset can add the record."""

import pickle

import numpy as np
import pytest

import stoker
from stoker.storage.compression import expand
from stoker.storage.locate import locate


def failed_label(files, number):
    with pytest.raises(stoker.StorageError) as caught:
        files.read(np.array([0, number]), np.zeros(2), np.ones(2))
    return pickle.loads(pickle.dumps(caught.value)).file_label


@pytest.fixture
def paths(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
    return [tmp_path / "a.txt", tmp_path / "b.txt"]


@pytest.mark.parametrize("change", ["deleted", "longer"])
def test_the_error_names_the_local_file(paths, change):
    files = locate([str(path) for path in paths])
    paths[1].unlink() if change == "deleted" else paths[1].write_text("longer")
    assert not files.remote and failed_label(files, 1) == files.label(1) == str(paths[1])


def test_a_copy_in_the_cache_is_named_after_its_original(paths, cache):
    files = expand(locate([str(path) for path in paths]), encoding="cp1252")
    paths[1].unlink()
    assert failed_label(files, 1) == str(paths[1])


@pytest.mark.parametrize("change", ["deleted", "unavailable"])
def test_the_error_names_the_remote_file(s3, paths, change):
    urls = [s3.upload(path) for path in paths]
    files = locate(urls, s3.options | {"retries": 0})
    if change == "deleted":
        s3.delete(urls[1])
    else:
        s3.fault = lambda seen: "503" if "b.txt" in seen.path else None
    assert files.remote and failed_label(files, 1) == files.label(1) == urls[1]
