"""Damaged downloads in the cache, servers that omit sizes or versions, and bugs in libraries."""

import os
import random
import shutil
import signal
import threading
import time

import numpy as np
import pytest

import stoker
from stoker.storage.locate import find_sibling, locate
from stoker.storage.remote.chunk_cache import ChunkCache
from stoker.storage.remote.protocol import CHUNK, CHUNK_FOLDER, CacheConfig

from servers.mocks import Google, Mock, Streams, Web, WholeFiles

pytestmark = pytest.mark.usefixtures("offline")

DATA = random.Random(0).randbytes(2 * CHUNK + 5000)


def chunks(cache):
    return sorted(path for path in (cache / CHUNK_FOLDER).iterdir() if path.name != "ledger")


def flipped(data, offset):
    changed = bytearray(data)
    changed[offset] ^= 16
    return changed


DAMAGE = {
    "first bit": lambda data, other: flipped(data, 0),
    "last block": lambda data, other: flipped(data, CHUNK - 1),
    "checksum": lambda data, other: flipped(data, -1),
    "zeros": lambda data, other: bytes(len(data)),
    "cut": lambda data, other: data[:-1],
    "empty": lambda data, other: b"",
    "swapped blocks": lambda data, other: data[4096:8192] + data[:4096] + data[8192:],
    "another chunk": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_only_the_damaged_chunk_is_downloaded_again(cache, damage):
    with Mock(Web, {"a": DATA}) as server:
        files = locate([f"{server.url}/a"])
        assert files.read_bytes(0) == DATA
        other, damaged, _ = chunks(cache)
        before = damaged.stat()
        damaged.write_bytes(DAMAGE[damage](damaged.read_bytes(), other.read_bytes()))
        os.utime(damaged, ns=(before.st_atime_ns, before.st_mtime_ns))
        server.log.clear()
        assert files.read_bytes(0) == files.read_bytes(0) == DATA
        assert [h["Range"] for _, h in server.log] == [f"bytes={CHUNK}-{2 * CHUNK - 1}"]


def test_random_ranges_are_read_correctly_whichever_bit_is_flipped(cache):
    rng = np.random.default_rng(0)
    with Mock(Web, {"a": DATA[:30_000]}) as server:
        files = locate([f"{server.url}/a"])
        files.read_bytes(0)
        (chunk,) = chunks(cache)
        for _ in range(40):
            chunk.write_bytes(flipped(chunk.read_bytes(), rng.integers(chunk.stat().st_size)))
            starts = rng.integers(30_000, size=6)
            lengths = np.minimum(rng.choice([0, 1, 100, 4096, 9000], 6), 30_000 - starts)
            expected = [
                DATA[start:][:length] for start, length in zip(starts, lengths, strict=True)
            ]
            assert list(files.read([0] * 6, starts, lengths)) == expected


def test_the_chunks_of_the_first_format_are_removed(cache):
    (old := cache / "chunks-v1").mkdir()
    (old / "chunk").write_bytes(DATA)
    with Mock(Web, {"a": b"a"}) as server:
        assert locate([f"{server.url}/a"]).read_bytes(0) == b"a"
    while old.exists():
        time.sleep(0.01)


@pytest.mark.parametrize("handler", [Web, Streams])
def test_the_cache_can_be_cleared_while_a_file_downloads(cache, caplog, handler):
    with Mock(handler, {"a": DATA}) as server:
        files = locate([f"{server.url}/a"])
        shutil.rmtree(cache)
        server.intercept = lambda request: shutil.rmtree(cache, ignore_errors=True)
        assert files.read_bytes(0) == DATA
        server.intercept = lambda request: None
        assert files.read_bytes(0) == DATA and len(chunks(cache)) == 3 and not caplog.text


def test_a_writer_does_not_publish_another_writers_chunk_after_the_cache_is_cleared(tmp_path):
    config = CacheConfig(str(tmp_path / "chunks"), 10**9)
    first = ChunkCache(config).start_writing("a", 5)
    shutil.rmtree(config.folder)
    second = ChunkCache(config).start_writing("a", 5)
    for writer, published in ((first, False), (second, True)):
        writer.write(memoryview(b"hello"))
        writer.finish()
        assert ChunkCache(config).touch("a", 5) == published


@pytest.mark.parametrize("handler", [WholeFiles, Streams])
def test_a_file_without_range_support_is_cached_and_verified(cache, monkeypatch, handler):
    monkeypatch.setenv("STOKER_CACHE_SIZE", "0")
    with Mock(handler, {"d/a": DATA}) as server:
        files = locate([f"{server.url}/d/a"])
        assert (files.path(0), files.read_bytes(0)) == (f"{server.url}/d/a", DATA)
        (copy,) = cache.glob("expanded/download-*[0-9]")
        intact = copy.read_bytes()
        for content, downloads in ((intact, 0), (flipped(intact, -9), 1), (intact[:-1], 1)):
            copy.write_bytes(content)
            server.log.clear()
            assert files.read([0], [CHUNK - 3], [CHUNK + 5003])[0] == DATA[CHUNK - 3 :]
            assert len(server.log) == downloads
        server.objects["d/a"] = DATA[::-1]
        copy.unlink()
        with pytest.raises(stoker.StorageError, match="has changed since it was indexed"):
            files.read_bytes(0)


@pytest.mark.parametrize("handler", [Web, Streams])
def test_a_file_without_a_version_is_never_stale(handler):
    with Mock(handler, {}) as server:
        server.extra = {"ETag": None, "Last-Modified": None}
        for word in ("old", "new"):
            server.objects["a.txt"] = word.encode()
            assert stoker.open(f"{server.url}/a.txt")["text"] == [word]


def test_a_local_copy_of_a_remote_file_is_checked():
    with Mock(Web, {"a": DATA}) as server:
        files = locate([f"{server.url}/a"])
        with open(files.local_path(0), "r+b") as copy:
            copy.write(b"damage")
        with open(files.local_path(0), "rb") as copy:
            assert copy.read() == DATA


def test_a_file_that_was_not_listed_is_read_with_the_same_login():
    with Mock(Web, {"a": b"a", "b": b"b"}) as server:
        server.intercept = lambda request: not request.headers["Authorization"] and (401,)
        files = locate([server.url.replace("//", "//user:dummy@") + "/a"])
        assert find_sibling(files, "b").read_bytes(0) == b"b"


@pytest.mark.parametrize(
    ("scheme", "broken"),
    [("s3", "obstore.store.S3Store.get_async"), ("http", "aiohttp.ClientSession.request")],
)
def test_a_bug_in_a_library_is_not_reported_as_a_failed_connection(fetcher_with, scheme, broken):
    fetcher_with(f"""
        import aiohttp, obstore.store
        def fail(*arguments, **options):
            raise TypeError("HUSH".lower())  # A traceback may quote this line.
        {broken} = fail
    """)
    with Mock(Google, {"a.txt": b"a"}) as server:
        s3 = "s3://bucket/a.txt", {"endpoint_url": server.url, "anon": True}
        url, options = s3 if scheme == "s3" else (f"{server.url}/a.txt", {})
        with pytest.raises(RuntimeError, match=r"(?s)raised TypeError.*in fail") as caught:
            stoker.open(url, storage_options=options)
    assert "hush" not in str(caught.value)


def test_a_timeout_from_a_signal_handler_reaches_the_caller():
    def give_up(*details):
        raise TimeoutError("the user's own")

    def stall(request):
        time.sleep(0.02)  # The caller is waiting by then.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        request.server.closing.wait()

    previous_handler = signal.signal(signal.SIGUSR1, give_up)
    try:
        with Mock(Web, {"a": DATA}) as server:
            files = locate([f"{server.url}/a"], {"retries": 0})
            server.intercept = stall
            with pytest.raises(TimeoutError, match="the user's own"):
                files.read_bytes(0)
            with pytest.raises(TimeoutError, match="the user's own"):
                stoker.open(f"{server.url}/a")
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
