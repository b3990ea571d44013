"""Parquet and Arrow files: many of them, damaged ones, and the memory that reading takes."""

import gzip
import os
import pickle
import threading
from collections import Counter

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from arrow_tables import LEAVES, expected_rows, python, random_table, rows_of, write_arrow

import stoker
from stoker.formats.arrow import parquet
from stoker.order import lanes
from stoker.storage.blocks import BLOCK_CACHE, memory_limit

from support import comparable, optional, ranks


def numbered(start, stop, width=8):
    rows = np.arange(start, stop)
    return pa.table({"id": rows, "tokens": (rows[:, None] + np.arange(width)).tolist()})


def write(path, table, rows=10):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=rows, write_page_checksum=True)
    else:
        write_arrow(path, table, rows, stream=path.suffix == ".arrow")
    return path


def limit_memory(monkeypatch, size):
    """Limits both the block cache and the memory that the block shuffle plans for."""
    monkeypatch.setenv("STOKER_MEMORY_SIZE", str(size))
    monkeypatch.setattr(lanes, "LANE_BUDGET_BYTES", size)


SUFFIXES = pytest.mark.parametrize("suffix", ["parquet", "arrow", "feather"])


@pytest.fixture
def decodes(monkeypatch):
    """Counts how often each row group is decoded, for each set of fields."""
    counts, decode = Counter(), parquet.ParquetSource.decode

    def counting(self, number, file, fields):
        counts[number, *fields] += 1
        assert BLOCK_CACHE.nbytes <= memory_limit()
        return decode(self, number, file, fields)

    BLOCK_CACHE.clear()
    monkeypatch.setattr(parquet.ParquetSource, "decode", counting)
    return counts


@SUFFIXES
def test_reading_many_files_leaves_none_open(suffix, tmp_path):
    for part in range(60):
        write(tmp_path / f"{part:02}.{suffix}", numbered(part * 3, part * 3 + 3), 2)
    write(tmp_path / f"30-empty.{suffix}", numbered(0, 1).slice(0, 0))
    before = psutil.Process().num_fds()
    data = pickle.loads(pickle.dumps(stoker.open(tmp_path)))
    batches = list(stoker.Loader(data, 7, shuffle=True))
    assert all((batch["id"] == batch.ids).all() for batch in batches)
    assert sorted(np.concatenate([batch["id"] for batch in batches])) == list(range(180))
    assert psutil.Process().num_fds() <= before


def test_a_second_open_reads_no_footer(tmp_path, monkeypatch):
    write(tmp_path / "a.parquet", numbered(0, 25))
    stoker.open(tmp_path)
    monkeypatch.setattr(parquet, "_open", None)
    assert len(stoker.open(tmp_path)) == 25


def test_only_chosen_columns_are_decoded(tmp_path, decodes):
    data = stoker.open(write(tmp_path / "a.parquet", numbered(0, 20)))
    list(stoker.Loader(data.select_columns("id"), 3, shuffle=True, threads=4))
    assert decodes == {(0, "id"): 1, (1, "id"): 1}


def test_lanes_decode_each_row_group_about_once(tmp_path, monkeypatch, decodes):
    limit_memory(monkeypatch, 1 << 20)
    data = stoker.open(write(tmp_path / "a.parquet", numbered(0, 8000, 64), 100))
    seen = []
    for loader in ranks(data, 16, 2, shuffle=True, prefetch=0):
        BLOCK_CACHE.clear()
        for batch in loader:
            assert (batch["tokens"][:, 0] == batch.ids).all()
            seen += batch.ids.tolist()
    assert sorted(seen) == list(range(8000))
    assert len({row // 100 for row in seen[:16]}) > 4
    assert decodes.total() < 80 * 1.3


@pytest.mark.parametrize(("rows", "ahead"), [([2, 3], True), ([3, 2], False)])
def test_a_thread_decodes_ahead_rather_than_wait(rows, ahead, tmp_path, monkeypatch, decodes):
    data = stoker.open(write(tmp_path / "a.parquet", numbered(0, 30))).select_columns("id")
    started, waiting, get = threading.Event(), threading.Event(), BLOCK_CACHE.get
    decode = parquet.ParquetSource.decode

    def slow(self, number, file, fields):
        if not number:
            started.set()
            assert waiting.wait(60)
        return decode(self, number, file, fields)

    def watched(key, load, wait=True, *rest):
        if wait and key[1] == 0:
            waiting.set()
        return get(key, load, wait, *rest)

    monkeypatch.setattr(parquet.ParquetSource, "decode", slow)
    monkeypatch.setattr(BLOCK_CACHE, "get", watched)
    (first := threading.Thread(target=lambda: data[:2])).start()
    assert started.wait(60)
    assert data[rows]["id"].tolist() == rows
    first.join()
    assert decodes == {(number, "id"): 1 for number in range(1 + ahead)}


def test_a_batch_larger_than_the_cache_decodes_each_block_once(tmp_path, monkeypatch, decodes):
    limit_memory(monkeypatch, 1 << 17)
    table = numbered(0, 2000, 64).append_column("s", pa.array(map(str, range(2000))))
    data = stoker.open(write(tmp_path / "a.parquet", table, 50))
    rows = np.random.default_rng(0).permutation(2000)
    assert comparable(data[rows]) == comparable(stoker.open(table)[rows])
    assert decodes.total() == 40


def test_a_row_group_decoded_in_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_STEP_BYTES", 64)
    table = random_table([*LEAVES, pa.list_(pa.struct({"a": LEAVES[-1]}))], 50, 0, nulls=0.2)
    path = write(tmp_path / "a.parquet", table, 50)
    expected, order = expected_rows(pq.read_table(path)), [49, 3, 3, 20, 0]
    assert rows_of(stoker.open(path)[:]) == expected
    assert rows_of(stoker.open(path)[order]) == [expected[row] for row in order]


def test_mapped_files_get_a_true_shuffle(tmp_path, monkeypatch):
    limit_memory(monkeypatch, 1 << 16)
    table = numbered(0, 2000, 64)
    mapped = stoker.open(write(tmp_path / "a.arrow", table, 100))
    compressed = stoker.open(write_arrow(tmp_path / "b.arrow", table, 100, compression="lz4"))
    first_batches = [
        next(iter(stoker.Loader(data, 50, shuffle=True))).ids.tolist()
        for data in (stoker.open(table), mapped, compressed)
    ]
    assert first_batches[0] == first_batches[1] != first_batches[2]


@SUFFIXES
def test_files_with_different_columns(suffix, tmp_path, caplog):
    write(tmp_path / f"a.{suffix}", pa.table({"x": pa.array([1], pa.int8()), "s": [None]}))
    write(tmp_path / f"b.{suffix}", pa.table({"new": [[1.5]], "s": ["t"], "x": [300]}))
    data = stoker.open(tmp_path)
    assert python(data[:]) == {"x": [1, 300], "s": [None, "t"], "new": [None, [1.5]]}
    assert python(data["new"]) == [None, [1.5]]
    assert "differ in the columns new" in caplog.text
    write(tmp_path / f"c.{suffix}", pa.table({"x": ["text"]}))
    with pytest.raises(stoker.DataError, match=rf"c\.{suffix} does not match.*'x'"):
        stoker.open(tmp_path)


def test_partition_folders_are_columns(tmp_path):
    table = pa.table({"x": [0, 1, 2], "year": [2024, None, 2025], "id": ["007", "a b", "007"]})
    pq.write_to_dataset(table, tmp_path, ["year", "id"])
    data = stoker.open(tmp_path)
    assert sorted(map(python, data), key=lambda row: row["x"]) == table.to_pylist()
    assert sorted(data["id"]) == ["007", "007", "a b"]


def test_partition_columns_match_pyarrow(tmp_path):
    keys = {"the year": [2024, -1, None, 2024], "_k": ["a/b=c", "ä %", "1.5", "true"]}
    pq.write_to_dataset(pa.table({"x": range(4), **keys}), tmp_path, list(keys))
    expected = pyarrow.dataset.dataset(tmp_path, partitioning="hive", ignore_prefixes=["."])
    actual = sorted(map(python, stoker.open(tmp_path)), key=lambda row: row["x"])
    assert actual == expected.to_table().sort_by("x").to_pylist()


@pytest.mark.parametrize("deltas", [False, True])
def test_dictionaries_that_change_along_a_stream(deltas, tmp_path):
    def batch(i):
        growing = pa.DictionaryArray.from_arrays([i // 2, 0], list("abcd")[: i // 2 + 1])
        return pa.record_batch({"a": growing, "b": pa.array([str(i // 3)] * 2).dictionary_encode()})

    table = pa.Table.from_batches(map(batch, range(8)))
    data = stoker.open(write_arrow(tmp_path / "a.arrow", table, emit_dictionary_deltas=deltas))
    assert [data[row] for row in range(16)] == table.to_pylist()
    assert data["b"] == table["b"].to_pylist()


def test_files_from_other_writers(tmp_path):
    pl = optional("polars")
    values = {"s": ["a" * 30, None, "b"], "n": [[1], [], [2, 3]], "c": ["u", "v", "u"]}
    frame = pl.DataFrame(values, schema_overrides={"c": pl.Categorical})
    frame.write_ipc(tmp_path / "a.ipc")
    frame.write_ipc_stream(tmp_path / "b.arrows", compression="zstd")
    frame.write_parquet(tmp_path / "c.PARQUET")
    (tmp_path / "d.arrow.gz").write_bytes(gzip.compress((tmp_path / "a.ipc").read_bytes()))
    for path in tmp_path.iterdir():
        assert python(stoker.open(path)[:]) == values


@SUFFIXES
@pytest.mark.parametrize("damage", ["cut", "empty"])
def test_the_error_for_a_damaged_file_names_it(suffix, damage, tmp_path):
    path = write(tmp_path / f"a.{suffix}", numbered(0, 30))
    path.write_bytes({"cut": path.read_bytes()[:-99], "empty": b""}[damage])
    with pytest.raises(stoker.DataError, match=rf"a\.{suffix} is damaged"):
        stoker.open(path)


def test_a_damaged_row_group_loses_only_its_rows(tmp_path):
    path = write(tmp_path / "a.parquet", numbered(0, 30))
    chunk = pq.read_metadata(path).row_group(1).column(1)
    content = bytearray(path.read_bytes())
    content[chunk.dictionary_page_offset + chunk.total_compressed_size - 2] ^= 1
    path.write_bytes(content)
    data = stoker.open(path)
    with pytest.raises(stoker.DataError, match=r"a\.parquet, row 12: the block of 10 rows"):
        data[[3, 12]]
    batches = list(stoker.Loader(data, 15, shuffle=True, on_error="skip"))
    kept = np.concatenate([batch["tokens"][:, 0] for batch in batches])
    assert sorted(kept) == [*range(10), *range(20, 30)]
    assert len(data["id"]) == 30


@SUFFIXES
def test_corrupted_bytes_never_cause_a_crash(suffix, tmp_path):
    table = numbered(0, 9).append_column("s", pa.array(list("abcabcabc")).dictionary_encode())
    table = table.append_column("r", pa.array([{"t": "text", "b": True}, None, {}] * 3))
    content = write(tmp_path / f"a.{suffix}", table, 5).read_bytes()
    random, refused = np.random.default_rng(0), 0
    for attempt in range(80):
        changed = np.frombuffer(content, np.uint8).copy()
        changed[random.integers(len(changed), size=2)] = random.choice([0, 1, 127, 255], 2)
        (path := tmp_path / f"{attempt}.{suffix}").write_bytes(changed)
        try:
            stoker.open(path)[:9]
        except stoker.DataError as error:
            refused += path.name in str(error)
    assert refused > 10


@SUFFIXES
def test_a_file_truncated_during_a_run_is_an_error(suffix, tmp_path):
    path = write(tmp_path / f"a.{suffix}", numbered(0, 3000), 1000)
    data = stoker.open(path)
    first = data[1500]
    os.truncate(path, 10)
    with pytest.raises(stoker.StorageError, match="has changed"):
        data[[1500, 2999]]
    assert first["tokens"][-1] == 1507
    assert stoker.open(write(path, numbered(7, 9)))["id"].tolist() == [7, 8]


@SUFFIXES
def test_other_processes_make_the_same_batches(suffix, tmp_path):
    data = stoker.open(write(tmp_path / f"a.{suffix}", numbered(0, 40)))
    with stoker.Loader(data, 8, shuffle=True, executor="processes", threads=1) as loader:
        assert comparable(list(loader)) == comparable(list(stoker.Loader(data, 8, shuffle=True)))


@pytest.mark.parametrize("kind", [TypeError, pa.ArrowTypeError, pa.ArrowNotImplementedError])
def test_a_pyarrow_error_is_not_skipped_as_damage(kind, tmp_path, monkeypatch):
    def broken(*arguments, **options):
        raise kind("no such codec")

    data = stoker.open(write(tmp_path / "a.parquet", numbered(0, 30)))
    monkeypatch.setattr(pq, "ParquetFile", broken)
    with pytest.raises((TypeError, OSError), match="no such codec"):
        list(stoker.Loader(data, 15, on_error="skip"))
