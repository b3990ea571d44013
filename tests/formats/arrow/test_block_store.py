"""Blocks that do not fit in memory: they are decoded once, and read back from the disk cache."""

import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from arrow_tables import TYPES, expected_rows, random_table, rows_of, write_arrow
from cached import flipped
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.formats.arrow import block_store
from stoker.formats.arrow.files import FileSource
from stoker.storage.blocks import BLOCK_CACHE, memory_limit

from servers.files import FileServer


@pytest.fixture
def decodes(cache, monkeypatch):
    """Counts how often each block of each source is decoded."""
    counts, decode_parts = Counter(), FileSource.decode_parts

    def counting(self, number, fields):
        counts[self.token, number] += 1
        yield from decode_parts(self, number, fields)

    BLOCK_CACHE.clear()
    monkeypatch.setattr(FileSource, "decode_parts", counting)
    monkeypatch.setenv("STOKER_MEMORY_SIZE", "256KiB")
    return counts


def write_tokens(path, rows, group_rows):
    """Row i has the tokens i, i + 1, and so on."""
    tokens = (np.arange(rows)[:, None] + np.arange(64)).ravel()
    table = pa.table({"tokens": pa.ListArray.from_arrays(np.arange(rows + 1) * 64, tokens)})
    if path.suffix == ".arrow":
        return write_arrow(path, table, group_rows, compression="zstd")
    pq.write_table(table, path, group_rows)
    return path


def entries(cache):
    return sorted((cache / "decoded").glob("*"))


@settings(max_examples=15)
@given(st.lists(TYPES, min_size=1, max_size=3), st.sampled_from([0, 0.3]), st.integers(0, 99))
def test_any_type_comes_back_from_the_disk(tmp_path_factory, types, nulls, seed):
    table = random_table(types, 12, seed, nulls)
    path = write_arrow(tmp_path_factory.mktemp("a") / "a.arrow", table, 4, compression="lz4")
    expected, order = expected_rows(table), [11, 0, 5, 6, 7, 0, 3]
    data = stoker.open(path)
    data[[1, 0]]  # The first block stays in memory.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BLOCK_CACHE, "_make_room", lambda *_: False)
        patch.setattr(block_store.row_files, "_STEP_BYTES", 100)
        assert rows_of(data[order]) == [expected[row] for row in order]
        assert rows_of(data[[9, 4]]) == [expected[9], expected[4]]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_open_blocks_beyond_the_memory_are_decoded_once(suffix, tmp_path, decodes, cache):
    data, seen = stoker.open(write_tokens(tmp_path / f"a.{suffix}", 4000, 100)), []
    for batch in stoker.Loader(data, 50, shuffle=True, lanes=40, threads=2):
        assert (batch["tokens"] == batch.ids[:, None] + np.arange(64)).all()
        assert BLOCK_CACHE.nbytes <= memory_limit()
        seen += batch.ids.tolist()
    assert sorted(seen) == list(range(4000))
    assert len(decodes) == 40 and decodes.total() < 45 and 30 < len(entries(cache)) < 40


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_blend_of_many_sources_does_not_thrash(shuffle, tmp_path, decodes):
    sources = [stoker.open(write_tokens(tmp_path / f"{n}.parquet", 100, 100)) for n in range(12)]
    loader = stoker.Loader(stoker.blend(sources), 48, shuffle=shuffle, prefetch=0)
    firsts = Counter(token for batch in loader for token in batch["tokens"][:, 0].tolist())
    assert firsts == dict.fromkeys(range(100), 12)
    assert max(decodes.values()) <= 2


def test_ordered_epochs_of_one_rank_write_nothing(tmp_path, decodes, cache):
    data = stoker.open(write_tokens(tmp_path / "a.parquet", 2000, 100))
    loader = stoker.Loader(data, 10, rank=1, world_size=2, prefetch=0)
    assert [sum(map(bool, loader)) for _ in range(2)] == [100, 100]
    assert not entries(cache)


def test_another_process_reads_the_files_without_decoding(tmp_path, decodes):
    path, rows = write_tokens(tmp_path / "a.parquet", 1200, 400), [900, 3, 500]
    for _ in range(2):
        BLOCK_CACHE.clear()
        assert stoker.open(path)[rows]["tokens"][:, 0].tolist() == rows
    assert decodes.total() == 3


def test_the_files_of_finished_blocks_are_removed(tmp_path, decodes, cache, monkeypatch):
    monkeypatch.setattr(block_store, "_IDLE_ROWS", 100)
    data = stoker.open(write_tokens(tmp_path / "a.parquet", 6000, 300))
    loader = stoker.Loader(data, 50, shuffle=True, lanes=2, prefetch=0)
    assert 2 <= max(len(entries(cache)) for _ in loader) <= 4
    assert decodes.total() == 20


def test_finished_blocks_make_room_for_open_ones(tmp_path, decodes, cache, monkeypatch):
    monkeypatch.setattr(block_store, "_IDLE_ROWS", 10)
    data = stoker.open(write_tokens(tmp_path / "a.parquet", 1000, 25))  # Twice the memory.
    assert sum(len(b.ids) for b in stoker.Loader(data, 10, shuffle=True, lanes=2, prefetch=0))
    assert decodes.total() == 40 and not entries(cache)


@pytest.mark.parametrize("codec", ["snappy", "none", "zstd", "lz4"])
def test_large_values_are_read_from_the_original_file(codec, tmp_path, decodes, cache, monkeypatch):
    monkeypatch.setenv("STOKER_MEMORY_SIZE", "4MB")
    random = np.random.default_rng(0)
    values = [b"header" * 9 + random.bytes(random.integers(30_000, 90_000)) for _ in range(50)]
    values[3], values[7], values[8], values[12] = None, values[5], b"", b"short"
    images = [{"data": value, "name": str(row)} for row, value in enumerate(values)]
    pq.write_table(
        pa.table({"image": images}), path := tmp_path / "a.parquet", 10, compression=codec
    )
    order = random.permutation(50)
    assert rows_of(stoker.open(path)[order]) == [{"image": images[row]} for row in order]
    assert len(entries(cache)) == 5
    assert sum(entry.stat().st_size for entry in entries(cache)) < path.stat().st_size / 10


def test_remote_groups_are_downloaded_and_decoded_once(tmp_path, decodes, monkeypatch):
    monkeypatch.setenv("STOKER_MEMORY_SIZE", "2MB")
    values = [np.random.default_rng(row).bytes(40_000) for row in range(100)]
    pq.write_table(pa.table({"x": values}), path := tmp_path / "a.parquet", 10)
    with FileServer(tmp_path) as server:
        data = stoker.open(f"{server.url}/a.parquet")
        for batch in stoker.Loader(data, 10, shuffle=True, lanes=10):
            assert batch["x"] == [values[row] for row in batch.ids]
    assert decodes.total() == 10 and sum(server.sent) < 1.3 * path.stat().st_size


def test_a_damaged_or_missing_file_is_written_again(tmp_path, decodes, cache):
    data = stoker.open(write_tokens(tmp_path / "a.parquet", 600, 300))
    order = np.random.default_rng(0).permutation(600)
    data[order]
    first, second = entries(cache)
    intact = first.read_bytes()
    damaged = [flipped(intact, at) for at in (0, 999, len(intact) - 9, len(intact) - 800)]
    for content in (*damaged, b"", intact[:-8], bytes(len(intact)), second.read_bytes(), None):
        shutil.rmtree(cache / "decoded") if content is None else first.write_bytes(content)
        assert (data[order]["tokens"] == order[:, None] + np.arange(64)).all()
        assert first.read_bytes() == intact


def test_rows_are_right_if_files_are_evicted_at_once(tmp_path, decodes, monkeypatch):
    monkeypatch.setattr(block_store, "write_entry", lambda *_: None)
    data, rows = stoker.open(write_tokens(tmp_path / "a.parquet", 600, 300)), [599, 2, 300, 299, 2]
    assert data[rows]["tokens"][:, 0].tolist() == rows


def test_a_damaged_group_leaves_no_file(tmp_path, decodes, cache):
    table = pa.table({"x": np.arange(40_000)})
    pq.write_table(table, path := tmp_path / "a.parquet", 20_000, write_page_checksum=True)
    path.write_bytes(flipped(path.read_bytes(), 1000))
    data = stoker.open(path)
    with pytest.raises(stoker.DataError, match="row 5: the block of 20,000 rows"):
        data[[30_000, 5]]
    assert data[30_000]["x"] == 30_000 and len(entries(cache)) == 1


def test_packs_of_blocks_on_the_disk(tmp_path, decodes):
    path = write_tokens(tmp_path / "a.parquet", 1000, 100)
    packs, expected = (stoker.open(one).pack("tokens", 100) for one in (path, pq.read_table(path)))
    order = np.random.default_rng(0).permutation(len(packs))[:60]
    assert rows_of(packs[order]) == rows_of(expected[order])


def test_unions_stay_in_memory(tmp_path, decodes, cache, monkeypatch):
    monkeypatch.setenv("STOKER_MEMORY_SIZE", "10")
    kinds = pa.array([0, 1, 0], pa.int8())
    column = pa.UnionArray.from_sparse(kinds, [pa.array([1, 2, 3]), pa.array(list("abc"))])
    path = write_arrow(tmp_path / "a.arrow", pa.table({"u": column}), 2, compression="lz4")
    assert rows_of(stoker.open(path)[[2, 1]]) == [{"u": 3}, {"u": "b"}] and not entries(cache)


def test_the_memory_size_must_be_a_size(monkeypatch):
    monkeypatch.setenv("STOKER_MEMORY_SIZE", "plenty")
    with pytest.raises(ValueError, match="STOKER_MEMORY_SIZE must be a size"):
        memory_limit()
