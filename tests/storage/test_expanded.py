"""Compressed shards are expanded on demand, within the disk budget."""

import gzip
import json
import os
import pickle
import re
import shutil
from collections import Counter
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pytest
from cached import FORMATS, WORDS, entries, overwrite, words_of

import stoker
from stoker.storage import copies, expanded, samples, shard_copies
from stoker.storage.compression import expand_declared
from stoker.storage.locate import locate

from servers.files import FileServer

SHARDS, ROWS = 50, 40


def write_shards(folder, shards=SHARDS):
    """Writes shards that expand to about 100 kB each, and returns their total plain size."""
    folder.mkdir()
    random, total = np.random.default_rng(0), 0
    for shard in range(shards):
        rows = ({"n": shard * ROWS + n, "text": random.bytes(1250).hex()} for n in range(ROWS))
        text = "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        (folder / f"{shard:03}.jsonl.zst").write_bytes(pa.compress(text, "zstd", asbytes=True))
        total += len(text)
    return total


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("shards") / "data"), write_shards(folder)


@pytest.fixture
def expansions(monkeypatch):
    """Counts how often each file is expanded in full, and under "heads" the partial reads."""
    counts, plain_chunks = Counter(), shard_copies.plain_chunks

    def counted(files, number, codec, charset, check, head_bytes=None):
        counts["heads" if head_bytes else files.name(number)] += 1
        return plain_chunks(files, number, codec, charset, check, head_bytes)

    monkeypatch.setattr(shard_copies, "plain_chunks", counted)
    return counts


def bytes_held(cache):
    """Returns the bytes of the cache's files, including deleted ones that are still open."""
    paths = [f"{folder}/{name}" for folder, _, names in os.walk(cache) for name in names]
    with suppress(FileNotFoundError):
        paths += [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    sizes = {}
    for path in paths:
        with suppress(OSError):
            if not path.startswith("/proc") or os.readlink(path).startswith(str(cache)):
                status = os.stat(path)
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


@pytest.fixture
def usage(cache, monkeypatch):
    """Records the cache's size at each moment when it has just grown."""
    sizes, truncate = [], os.ftruncate

    def measuring_truncate(descriptor, size):
        grows = size > os.fstat(descriptor).st_size
        truncate(descriptor, size)
        if grows:  # The ledger is locked, so no other file grows or is evicted meanwhile.
            sizes.append(bytes_held(cache))

    monkeypatch.setattr(os, "ftruncate", measuring_truncate)
    return sizes


def rows_of(loader):
    with loader:
        return [n for batch in loader for n in batch["n"].tolist()]


def test_epochs_over_five_times_the_budget_stay_within_it(shards, usage, expansions, monkeypatch):
    folder, size = shards
    monkeypatch.setenv("STOKER_CACHE_SIZE", str(size // 5))
    # A task would otherwise grow to span several of these tiny shards in each lane.
    monkeypatch.setattr("stoker.loader.prefetch._MAX_STEPS_PER_TASK", 2)
    data = stoker.open(folder)
    assert expansions.pop("heads") == SHARDS and expansions.total() <= 1.1 * SHARDS
    for shuffle in (False, True):
        expansions.clear()
        rows = rows_of(stoker.Loader(data, 8, shuffle=shuffle, threads=2))
        assert sorted(rows) == [*range(SHARDS * ROWS)] and (rows != sorted(rows)) == shuffle
        assert expansions.total() <= 1.2 * SHARDS
    assert len(usage) > 2 * SHARDS and size // 10 < max(usage) <= size // 5


def test_one_read_may_span_more_shards_than_fit(shards, usage, expansions, monkeypatch):
    folder, size = shards
    monkeypatch.setenv("STOKER_CACHE_SIZE", str(size // 10))
    data, rows = stoker.open(folder), np.random.default_rng(0).integers(SHARDS * ROWS, size=500)
    expansions.clear()
    assert np.array_equal(data[rows]["n"], rows)
    assert max(expansions.values()) == 1 and max(usage) <= size // 10


def test_a_shard_larger_than_the_budget_is_read_with_one_warning(
    tmp_path, cache, expansions, monkeypatch, caplog
):
    write_shards(tmp_path / "data", 3)
    monkeypatch.setenv("STOKER_CACHE_SIZE", "50kB")
    data = stoker.open(tmp_path / "data")
    assert sorted(rows_of(stoker.Loader(data, 8, shuffle=True, prefetch=0))) == [*range(3 * ROWS)]
    assert caplog.text.count("Raise STOKER_CACHE_SIZE") == 1
    assert expansions.pop("heads") and expansions.total() <= 6
    assert len(entries(cache / "expanded")) == 1


def test_an_order_that_keeps_expanding_shards_gets_a_warning(shards, cache, monkeypatch, caplog):
    monkeypatch.setenv("STOKER_CACHE_SIZE", "300kB")
    data = stoker.open(sorted(shards[0].iterdir())[:4])
    assert [data[row % 4 * ROWS]["n"] for row in range(20)] == [0, 40, 80, 120] * 5
    assert caplog.text.count("expanded again and again") == 1


def test_a_copy_is_not_evicted_while_it_is_open(shards, cache, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE_SIZE", "500kB")
    files = stoker.open(shards[0])._node.source.files
    with files.open(0) as held:
        paths = [files.local_path(number) for number in range(1, 12)]
        assert os.path.exists(held.name) and not os.path.exists(paths[0])


def test_the_shard_in_use_outlives_those_that_were_read_once(
    shards, cache, expansions, monkeypatch
):
    monkeypatch.setenv("STOKER_CACHE_SIZE", "600kB")
    data = stoker.open(shards[0])
    expansions.clear()
    for shard in range(1, 15):
        assert data[[0, shard * ROWS]]["n"].tolist() == [0, shard * ROWS]
    assert expansions["000.jsonl.zst"] == 1


def write_compressed(folder, suffix, count=3):
    for kind in ("plain", "gz"):
        (folder / kind).mkdir()
    for number, words in enumerate(np.array_split(WORDS, count)):
        FORMATS[suffix][1](path := folder / "plain" / f"{number}.{suffix}", words.tolist())
        (folder / "gz" / f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
    return folder / "plain", folder / "gz"


def states_of(data):
    blend = stoker.blend({"a": data, "b": data}, weights={"a": 1, "b": 2}, length=10)
    states = [stoker.Loader(part, 10).state_dict() for part in (data, blend)]
    return re.sub(r'"blocks": "\w*"', "", str(states))  # A compressed file is a single block.


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "txt", "tar", "tfrecord", "arrow"])
def test_a_new_machine_opens_and_saves_without_expanding(tmp_path, cache, expansions, suffix):
    plain, compressed = write_compressed(tmp_path, suffix)
    expected = states_of(stoker.open(plain))
    stoker.open(compressed, index_dir=tmp_path / "shared")
    shutil.rmtree(cache)
    expansions.clear()
    data = pickle.loads(pickle.dumps(stoker.open(compressed, index_dir=tmp_path / "shared")))
    assert states_of(data) == expected and not expansions
    assert data[150] == stoker.open(plain)[150] and expansions == {f"1.{suffix}.gz": 1}
    assert words_of(data, suffix) == WORDS


def test_large_data_is_sampled_during_the_indexing_pass(shards, tmp_path, expansions, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("STOKER_CACHE_SIZE", "1MB")
    monkeypatch.setattr(expanded, "TOTAL_BYTES", 1 << 20)
    monkeypatch.setattr(expanded, "SOURCE_BYTES", 1 << 17)
    files = stoker.open(shards[0])._node.source.files
    assert expansions.pop("heads") and expansions.total() == SHARDS
    (tmp_path / "plain").mkdir()
    for path in shards[0].iterdir():
        (tmp_path / "plain" / path.stem).write_bytes(pa.input_stream(path).read())
    plain = locate([str(tmp_path / "plain")])
    for total in (1 << 20, 1 << 17):
        sampling = samples.sampling_of(SHARDS, shards[1], total)
        assert files.known_hash(*sampling) == samples.hash_samples(plain, *sampling)
    assert files.content_digest() == plain.content_digest()


def test_each_compressed_file_is_one_block(tmp_path, cache, monkeypatch):
    monkeypatch.setattr("stoker.order.lanes._BLOCK_BYTES", 600)
    plain, compressed = write_compressed(tmp_path, "txt")
    blocks = stoker.open(
        [compressed / "0.txt.gz", plain / "1.txt", compressed / "2.txt.gz"]
    )._node.blocks
    assert blocks.expanded and blocks.starts.tolist() == [0, 100, 150, 200, 300]
    assert np.array_equal(blocks.released_starts, stoker.open(plain)._node.blocks.starts)


def test_remote_shards_are_kept_once_and_each_rank_takes_its_own(
    shards, tmp_path, cache, expansions, monkeypatch
):
    with FileServer(shards[0]) as server:
        urls, rows = f"{server.url}/{{000..019}}.jsonl.zst", []
        stoker.open(urls, index_dir=tmp_path / "shared")
        expansions.clear()
        server.sent.clear()
        for rank in range(3):
            monkeypatch.setenv("STOKER_CACHE", str(machine := tmp_path / f"machine-{rank}"))
            data = stoker.open(urls, index_dir=tmp_path / "shared")
            rows += rows_of(stoker.Loader(data, 16, shuffle=True, rank=rank, world_size=3))
            assert os.listdir(machine / "chunks-v2") == ["ledger"]
    assert {*rows} == {*range(20 * ROWS)} and expansions.total() <= 20 + 4
    assert sum(server.sent) < 1.25 * 20 * (shards[0] / "000.jsonl.zst").stat().st_size


def test_a_copy_is_verified_after_a_restart(tmp_path, cache, monkeypatch):
    stoker.open(compressed := write_compressed(tmp_path, "txt", 1)[1])
    (copy,) = entries(cache / "expanded")
    signature, signature_of = copies.signature_of(copy), copies.signature_of
    overwrite(copy, bytes(size := copy.stat().st_size))  # As if its pages were never written.

    def unchanged_signature(path):
        is_damaged = path == str(copy) and copy.read_bytes() == bytes(size)
        return signature if is_damaged else signature_of(path)

    monkeypatch.setattr(copies, "signature_of", unchanged_signature)
    monkeypatch.setattr(copies, "_boot_id", lambda: "another")
    assert stoker.open(compressed)["text"] == WORDS


@pytest.mark.parametrize("codec", ["brotli", "snappy", "zstd"])
def test_declared_sizes_need_no_pass_and_are_verified(tmp_path, cache, expansions, codec):
    (path := tmp_path / "shard").write_bytes(pa.compress(b"abc" * 100, codec, asbytes=True))
    files = expand_declared(locate([str(path)]), [codec], np.array([300]))
    assert files.content_digest() and not expansions
    assert pickle.loads(pickle.dumps(files)).read_bytes(0) == b"abc" * 100
    for size in (299, 301):
        with pytest.raises(stoker.DataError, match=f"does not expand to the {size} bytes"):
            expand_declared(locate([str(path)]), [codec], np.array([size])).read_bytes(0)
    path.write_bytes(b"\xff" * 20)
    with pytest.raises(stoker.DataError, match=f"not a whole {codec} file"):
        expand_declared(locate([str(path)]), [codec], np.array([300])).read_bytes(0)
