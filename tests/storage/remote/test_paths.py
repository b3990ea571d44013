"""Manifests whose files are remote, or that are remote themselves."""

import time
from collections import Counter

import numpy as np
import pytest

import stoker

from servers.mocks import Mock, Streams, Web, WholeFiles

pytestmark = pytest.mark.usefixtures("offline")

FILES = {f"{n}.bin": np.random.default_rng(n).bytes(100 * n) for n in range(9)}
FILES["large.bin"] = bytes(range(256)) * 9000
TABLE = ("name,n\n" + "".join(f"{name},0\n" for name in FILES)).encode()
OPTIONS = {"files": {"file": "{name}"}}


def epoch(data, **options):
    loader = stoker.Loader(data, 3, shuffle=True, **options)
    return {name: file for b in loader for name, file in zip(b["name"], b["file"], strict=True)}


@pytest.fixture
def table(tmp_path):
    (tmp_path / "a.csv").write_bytes(TABLE)
    return tmp_path / "a.csv"


@pytest.fixture
def folder(s3):
    url = s3.folder()
    for name, file in {**FILES, "a.csv": TABLE}.items():
        s3.put(f"{url}/{name}", file)
    return url


def requests_of(s3):
    """Returns and forgets the methods of the requests for the files that are not empty."""
    names = [(r.method, r.path.rpartition("/")[2]) for r in s3.log if r.path.endswith(".bin")]
    s3.log.clear()
    return Counter(pair for pair in names if pair[1] != "0.bin")


def once_each(method):
    return Counter((method, name) for name in FILES if name != "0.bin")


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_one_request_for_each_file(executor, s3, folder, table):
    data = s3.open(table, media_root=folder, **OPTIONS)
    assert requests_of(s3) == {}
    assert epoch(data, executor=executor, threads=1) == FILES
    assert requests_of(s3) == once_each("GET")
    assert epoch(data) == FILES
    assert requests_of(s3) == {}


def test_opening_again_notices_changes(s3, folder):
    assert epoch(s3.open(f"{folder}/a.csv", **OPTIONS)) == FILES
    s3.put(f"{folder}/1.bin", changed := bytes(100))
    s3.delete(f"{folder}/2.bin")
    requests_of(s3)
    data = s3.open(f"{folder}/a.csv", **OPTIONS)
    expected = {name: file for name, file in FILES.items() if name != "2.bin"} | {"1.bin": changed}
    assert epoch(data, on_error="skip") == expected
    assert requests_of(s3) == once_each("HEAD") + Counter([("GET", "1.bin")])
    with pytest.raises(stoker.DataError, match=r"a\.csv, line 4, field 'file'.*s3://.*/2\.bin"):
        data[2]


def test_files_are_downloaded_ahead(s3, folder, table):
    data = s3.open(table, media_root=folder, **OPTIONS)
    batches = iter(stoker.Loader(data, 1, threads=1, prefetch=1))
    next(batches)
    deadline = time.monotonic() + 60
    while not any(r.path.endswith("large.bin") for r in s3.log):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_failed_requests_and_a_cache_without_room(s3, folder, table, monkeypatch):
    faults = iter(["cut", "503", "drop", None, "cut"])
    s3.fault = lambda request: next(faults, None)
    assert epoch(s3.open(table, media_root=folder, **OPTIONS)) == FILES
    monkeypatch.setenv("STOKER_CACHE_SIZE", "0")
    monkeypatch.setenv("STOKER_CACHE", str(table.with_name("cache")))
    assert epoch(s3.open(table, media_root=folder, **OPTIONS)) == FILES


def test_a_remote_table_is_confined_too(s3, folder, tmp_path):
    (tmp_path / "own.bin").write_bytes(b"mine")
    paths = [f"{folder}/1.bin", "../1.bin", "%2e%2e/1.bin", f"{tmp_path}/own.bin"]
    s3.put(f"{folder}/inner/a.csv", "".join(f"{path},0\n" for path in ["name", *paths]).encode())
    data = s3.open(f"{folder}/inner/a.csv", header=0, **OPTIONS)
    for row in range(4):
        with pytest.raises(stoker.DataError, match="outside"):
            data[row]
    assert requests_of(s3) == {}
    data = s3.open(f"{folder}/inner/a.csv", header=0, media_root=[tmp_path, folder], **OPTIONS)
    assert data[[0, 1, 3]]["file"] == [FILES["1.bin"], FILES["1.bin"], b"mine"]


def test_cached_lengths_notice_a_changed_object(s3, folder, table):
    def longest():
        data = s3.open(table, files={"file": folder + "/{name}"}).select(range(1, 4))
        return next(iter(stoker.Loader(data, stoker.Budget("file", 600)))).ids.tolist()

    before = longest()
    s3.put(f"{folder}/1.bin", bytes(550))
    assert longest() != before


@pytest.mark.parametrize("handler", [Web, WholeFiles, Streams])
def test_web_servers(handler, tmp_path):
    objects = {"data/a 100%?.bin": b"one", "signed/b.bin": b"two", "data/empty.bin": b""}
    with Mock(handler, objects) as web:
        signed = f"{web.url}/signed/b.bin?sig="
        names = ["a 100%?.bin", signed + "sesame", "empty.bin", "lost.bin", signed + "wrong"]
        roots = [f"{web.url}/data", f"{web.url}/signed/"]
        data = stoker.open({"name": names}, media_root=roots, **OPTIONS)
        assert data[:3]["file"] == [b"one", b"two", b""]
        for row in (3, 4):
            with pytest.raises(stoker.DataError, match="names no file") as error:
                data[row]
            assert "wrong" not in str(error.value)
