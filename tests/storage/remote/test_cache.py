"""The chunk cache, indexes that machines share, and how much is downloaded."""

import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

import stoker
from stoker.errors import OptionError
from stoker.storage.cache import cache_limit
from stoker.storage.remote import connection
from stoker.storage.remote.chunk_cache import CacheUnavailableError, ChunkCache
from stoker.storage.remote.protocol import CacheConfig

from support import checksums, write_noise, write_tar


@pytest.fixture(scope="module")
def noise(tmp_path_factory, s3_server):
    """128 MB in four shards: the local data, its URL and its size."""
    folder = write_noise(tmp_path_factory.mktemp("noise"), shards=4, count=320)
    size = sum(path.stat().st_size for path in folder.iterdir())
    return stoker.open(folder), s3_server.upload(folder), size


@pytest.fixture(scope="module")
def small(tmp_path_factory, s3_server):
    folder = write_noise(tmp_path_factory.mktemp("small"), shards=2, count=60)
    return stoker.open(folder), s3_server.upload(folder)


def epoch(data, **options):
    with stoker.Loader(data, 20, shuffle=True, **options) as loader:
        return checksums(loader)


def cached_bytes(cache):
    files = [path for path in (cache / "chunks-v2").iterdir() if path.name != "ledger"]
    return sum(path.stat().st_size for path in files)


def test_data_is_downloaded_once_in_merged_requests(s3, noise):
    local, url, size = noise
    loader = stoker.Loader(s3.open(url), 20, shuffle=True)
    assert checksums(loader) == epoch(local)
    assert s3.downloaded == size and len(s3.downloads) < 40
    s3.log.clear()
    assert len(checksums(loader)) == len(local) and s3.log == []
    assert epoch(s3.open(url)) == epoch(local) and s3.downloads == []


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_four_machines_share_an_index_and_download_different_bytes(
    s3, noise, tmp_path, monkeypatch, kind
):
    local, url, size = noise
    index_dir = tmp_path / "indexes" if kind == "folder" else s3.folder()
    stoker.Loader(s3.open(url, index_dir=index_dir), 20).state_dict()
    s3.log.clear()
    row_checksums = {}
    for rank in range(4):
        monkeypatch.setenv("STOKER_CACHE", str(tmp_path / f"machine-{rank}"))
        data = s3.open(url, index_dir=index_dir)
        with stoker.Loader(data, 20, shuffle=True, rank=rank, world_size=4) as loader:
            loader.state_dict()
            row_checksums |= dict(checksums(loader))
    assert row_checksums == dict(epoch(local))
    assert size <= s3.downloaded < 1.2 * size


def test_four_ranks_on_one_machine_download_the_data_once(s3, noise):
    code = f"""if True:
        import sys, stoker
        data = stoker.open({noise[1]!r}, storage_options={s3.options!r})
        loader = stoker.Loader(data, 20, shuffle=True, rank=int(sys.argv[1]), world_size=4)
        assert sum(len(batch.ids) for batch in loader) == 320
    """
    s3.latency = 0.03
    jobs = [subprocess.Popen([sys.executable, "-c", code, str(rank)]) for rank in range(4)]
    assert [job.wait() for job in jobs] == [0] * 4
    assert s3.downloaded == noise[2]


def test_later_steps_are_downloaded_while_the_trainer_is_busy(s3, noise, empty_chunks):
    data = s3.open(noise[1])
    empty_chunks()
    s3.log.clear()
    with stoker.Loader(data, 4) as loader:
        next(batches := iter(loader))
        while s3.downloaded < noise[2]:
            time.sleep(0.05)
        assert sum(1 for _ in batches) == len(loader) - 1
    assert s3.downloaded == noise[2]


def test_a_huge_remote_index_is_read_without_a_local_copy(s3, small, cache, monkeypatch):
    index_dir = s3.folder()
    s3.open(small[1], index_dir=index_dir)
    shutil.rmtree(cache)
    monkeypatch.setattr("stoker.storage.index._MAX_DOWNLOAD_BYTES", 0)
    data = pickle.loads(pickle.dumps(s3.open(small[1], index_dir=index_dir)))
    assert not [path for path in (cache / "indexes").iterdir() if path.suffix != ".lock"]
    assert epoch(data) == epoch(small[0]) and data["__key__"] == small[0]["__key__"]


def test_an_index_dir_never_gives_a_stale_or_damaged_index(s3, tmp_path, cache, caplog):
    url, index_dir = s3.upload(write_tar(tmp_path / "a.tar", {"a.txt": b"1"})), tmp_path / "shared"
    s3.open(url)
    s3.open(url, index_dir=index_dir)
    (entry,) = index_dir.iterdir()
    intact = entry.read_bytes()
    entry.write_bytes(intact[:-9])
    shutil.rmtree(cache)
    assert s3.open(url, index_dir=index_dir)["txt"] == ["1"] and entry.read_bytes() == intact
    s3.put(url, write_tar(tmp_path / "a.tar", {"b.txt": b"22"}).read_bytes())
    assert s3.open(url, index_dir=index_dir)["txt"] == ["22"]
    assert s3.open(url, index_dir=tmp_path / "a.tar" / "x")["txt"] == ["22"]
    assert "kept on this machine only" in caplog.text


def test_shards_with_the_same_name_in_different_folders_are_cached_separately(s3, tmp_path):
    for word in ("one", "two"):
        write_tar(tmp_path / word / "shard.tar", {"a.txt": word.encode()})
    url = s3.upload(tmp_path)
    for _ in range(2):
        assert s3.open(f"{url}/{{one,two}}/shard.tar")["txt"] == ["one", "two"]
        assert s3.open(f"{url}/two/shard.tar")["txt"] == ["two"]


@pytest.mark.parametrize("limit", ["0", "1.5MB", "5MB"])
def test_a_cache_smaller_than_the_data_in_flight_does_not_block_reads(
    s3, small, cache, monkeypatch, limit
):
    monkeypatch.setenv("STOKER_CACHE_SIZE", limit)
    for _ in range(2):
        assert epoch(s3.open(small[1]), lanes=0) == epoch(small[0])
        assert not cache_limit() or 0 < cached_bytes(cache) <= cache_limit()


def test_the_least_recently_used_chunks_are_evicted_first(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_SIZE", "3.5MB")
    urls = [
        s3.upload(write_tar(tmp_path / f"{n}.tar", {"a.bin": bytes(900_000)})) for n in range(4)
    ]
    for url in urls:
        s3.open(url)
    for number, downloads in ((3, 0), (2, 0), (1, 0), (0, 1)):
        s3.log.clear()
        s3.open(urls[number])[0]
        assert len(s3.downloads) == downloads


def test_the_cache_is_usable_after_its_writer_is_killed(s3, small, cache, monkeypatch):
    stalled = threading.Event()
    s3.fault = lambda seen: stalled.set() or "stall in body" if seen.range else None
    code = f"import stoker; stoker.open({small[1]!r}, storage_options={s3.options!r})"
    job = subprocess.Popen([sys.executable, "-c", code])
    stalled.wait()
    for process in (*psutil.Process(job.pid).children(), job):
        process.kill()
    job.wait()
    assert list(cache.rglob("*.partial"))
    s3.fault = lambda seen: None
    monkeypatch.setenv("STOKER_CACHE_SIZE", "8MB")
    assert epoch(s3.open(small[1]), lanes=0) == epoch(small[0])
    assert cached_bytes(cache) <= 8e6


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs prlimit")
def test_the_cache_is_bypassed_when_its_disk_is_full(s3, small, cache, empty_chunks, caplog):
    data = s3.open(small[1])
    empty_chunks()
    resource.prlimit(connection._fetcher.process.pid, resource.RLIMIT_FSIZE, (300_000, 300_000))
    assert epoch(data, prefetch=0) == epoch(small[0])
    assert "Reading past the cache" in caplog.text and cached_bytes(cache) == 0
    assert epoch(data) == epoch(small[0]) and cached_bytes(cache) > 12e6


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_in_the_middle_of_a_chunk_leaves_no_fragment(tmp_path):
    chunk_cache = ChunkCache(CacheConfig(str(tmp_path), 10**9))
    for name in "abc":
        writer = chunk_cache.start_writing(name, 5000)
        writer.write(memoryview(bytes(5000)))
        writer.finish()
    writer = chunk_cache.start_writing("d", 5000)
    with open("/dev/full", "wb") as full:
        os.dup2(full.fileno(), writer.descriptor)
    with pytest.raises(CacheUnavailableError), chunk_cache.convert_write_errors():
        writer.write(memoryview(bytes(5000)))
    writer.abort()
    assert sorted(os.listdir(tmp_path)) == ["b", "c", "ledger"]


def test_the_cache_leaves_room_on_the_disk(tmp_path):
    chunk_cache = ChunkCache(
        CacheConfig(str(tmp_path), 10**9, min_free=shutil.disk_usage(tmp_path).total)
    )
    with pytest.raises(CacheUnavailableError):
        chunk_cache.start_writing("a", 5000)
    assert chunk_cache.write_error == "its disk is nearly full" and os.listdir(tmp_path) == [
        "ledger"
    ]


@pytest.mark.parametrize("lingers", [False, True])
def test_a_killed_fetcher_is_replaced(s3, small, empty_chunks, lingers):
    data = s3.open(small[1])
    empty_chunks()
    process = connection._fetcher.process
    if lingers:  # A killed process seems alive until its last thread has ended.
        process.poll = lambda: None
    kill_once = iter([process.kill])
    s3.fault = lambda seen: next(kill_once, lambda: None)()
    assert epoch(data) == epoch(small[0])
    assert process.returncode == -signal.SIGKILL and next(kill_once, None) is None


def test_the_cache_size_variable_is_parsed(monkeypatch):
    for text, size in {"0": 0, "12": 12, "1.5 GB": 15 * 10**8, "2g": 2e9, "1TiB": 2**40}.items():
        monkeypatch.setenv("STOKER_CACHE_SIZE", text)
        assert cache_limit() == size
    monkeypatch.setenv("STOKER_CACHE_SIZE", "much")
    with pytest.raises(OptionError, match="STOKER_CACHE_SIZE must be a size"):
        cache_limit()
