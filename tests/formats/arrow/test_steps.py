"""Columns that decode to far more than their stored size stay within the memory limit."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from arrow_tables import python, write_arrow

import stoker
from stoker.formats.arrow import parquet
from stoker.formats.arrow.block_store import Part
from stoker.storage.blocks import BLOCK_CACHE

LIMIT, LONG = 2 << 20, "long " * 1000
# The long values come last, so the first rows say nothing about them.
TEXTS = ["a", "z"] * 500 + [LONG] * 1000
PLAIN = {"use_dictionary": False}
PARQUET = {
    "dictionary": (TEXTS, {}),
    "uncompressed": (TEXTS, {"compression": "none", "write_statistics": False}),
    "lz4": (TEXTS, {"compression": "lz4", "data_page_version": "1.0"}),
    "plain": (TEXTS, {**PLAIN, "compression": "zstd"}),
    "prefixes": (TEXTS, {**PLAIN, "column_encoding": "DELTA_BYTE_ARRAY"}),
    "struct": ([{"n": 1, "text": text} for text in TEXTS], {}),
    "lists of text": ([[text] for text in TEXTS], {}),
    "lists of zeros": ([[]] * 1500 + [[0] * 1000] * 500, {}),
    "fixed size": (pa.array([bytes(2500)] * 2000, pa.binary(2500)), {}),
}
RUNS = pa.RunEndEncodedArray.from_arrays([1000, 2000], ["a", LONG])
_, VIEW, VIEWED = pa.array([LONG], pa.string_view()).buffers()
ARROW = {
    "runs": RUNS,
    "runs in a struct": pa.StructArray.from_arrays([RUNS], ["text"]),
    "text views": pa.Array.from_buffers(
        pa.string_view(), 2000, [None, pa.py_buffer(VIEW.to_pybytes()[:16] * 2000), VIEWED]
    ),
    "list views": pa.ListViewArray.from_arrays([0] * 2000, [0, 500] * 1000, np.arange(500)),
}


def check_bounded(path, column, monkeypatch):
    sizes, part_of = [], Part.of

    def measuring(*arguments):
        sizes.append((part := part_of(*arguments)).nbytes)
        return part

    BLOCK_CACHE.clear()
    monkeypatch.setattr(Part, "of", measuring)
    monkeypatch.setenv("STOKER_MEMORY_SIZE", str(LIMIT))
    rows = [1999, 0, 1500, 999, 1000]
    assert python(stoker.open(path)[rows]["x"]) == [column[row].as_py() for row in rows]
    assert sum(sizes) > LIMIT and max(sizes) < LIMIT / 4 and BLOCK_CACHE.nbytes < LIMIT / 2


@pytest.mark.parametrize("kind", PARQUET)
def test_parquet_is_decoded_in_bounded_steps(kind, tmp_path, monkeypatch):
    values, options = PARQUET[kind]
    table = pa.table({"x": values})
    pq.write_table(table, path := tmp_path / "a.parquet", **options)
    check_bounded(path, table["x"], monkeypatch)


@pytest.mark.parametrize("kind", ARROW)
@pytest.mark.parametrize("codec", [None, "zstd"])
def test_arrow_is_expanded_in_bounded_steps(kind, codec, tmp_path, monkeypatch):
    path = write_arrow(tmp_path / "a.arrow", pa.table({"x": ARROW[kind]}), compression=codec)
    check_bounded(path, ARROW[kind], monkeypatch)


def test_a_block_is_a_whole_row_group_and_released_pieces_are_known(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_MAX_GROUP_BYTES", 800)
    table = pa.table({"x": np.arange(100), "y": np.arange(100)})
    with pq.ParquetWriter(path := tmp_path / "a.parquet", table.schema) as writer:
        for rows in (50, 0, 51, 3):
            writer.write_table(table.slice(0, rows))
    blocks = stoker.open(path)._node.source.blocks(["x"])
    assert blocks.starts.tolist() == [0, 50, 101, 104]
    assert blocks.released_starts.tolist() == [0, *range(50, 101, 7), 101, 104]
