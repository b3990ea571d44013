"""Parquet files whose footers claim a different number of rows than their pages hold."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker

ROWS = 1111
COLUMNS = {
    "numbers": np.arange(ROWS) * 10**6,
    "lists": [[n * 10**6] * (n % 4) for n in range(ROWS)],
    "singles": [[n * 10**6] for n in range(ROWS)],
}


def field(number):
    """Encodes a Thrift i64 field whose id follows the previous one, as a footer's counts do."""
    remaining, encoded = number << 1, b"\x16"
    while remaining > 127:
        encoded, remaining = encoded + bytes([remaining & 127 | 128]), remaining >> 7
    return encoded + bytes([remaining])


def write_wrong_counts(path, table, claim, places, **options):
    """Writes a table, and replaces the footer's counts of `ROWS` at `places` (default: all).

    The first count is the file's, and the last is the row group's.
    """
    pq.write_table(table, path, **options)
    content = path.read_bytes()
    start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    footer, *rest = content[start:-8].split(field(ROWS))
    changed = [place % len(rest) for place in places or range(len(rest))]
    for place, piece in enumerate(rest):
        footer += field(claim if place in changed else ROWS) + piece
    path.write_bytes(content[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    return path


@pytest.mark.parametrize("claim", [0, 1000, ROWS - 1, ROWS + 1, 2**31, 2**60])
@pytest.mark.parametrize("places", [None, [-1], [0, -1]])
@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_a_wrong_count_is_an_error(claim, places, name, version, tmp_path):
    options = {"data_page_version": version, "data_page_size": 1, "write_batch_size": 100}
    table = pa.table({name: COLUMNS[name]})
    path = write_wrong_counts(tmp_path / "a.parquet", table, claim, places, **options)
    with pytest.raises(stoker.DataError, match=r"a\.parquet.*its footer claims"):
        data = stoker.open(path)
        assert 0 < len(data) < 10_000
        data[0]


@pytest.mark.parametrize("claim", [1000, 2000])
def test_pieces_and_partitions_are_checked_too(claim, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_MEMORY_SIZE", "8kB")
    for name, selected in (("lists", "lists"), ("numbers", "year")):
        (folder := tmp_path / name / "year=1").mkdir(parents=True)
        write_wrong_counts(folder / "a.parquet", pa.table({name: COLUMNS[name]}), claim, None)
        with pytest.raises(stoker.DataError, match="its footer claims"):
            stoker.open(folder.parent).select_columns(selected)[0]


def test_correct_counts_pass_in_tiny_files_and_with_long_page_headers(tmp_path):
    pq.write_table(pa.table({"x": np.zeros(10**6, "i1")}), tmp_path / "a.parquet")
    assert stoker.open(tmp_path / "a.parquet")["x"].shape == (10**6,)
    texts = [letter * 4000 for letter in "abcdefghij"]
    options = {"use_dictionary": False, "data_page_size": 1, "write_batch_size": 1}
    pq.write_table(pa.table({"s": texts}), tmp_path / "b.parquet", **options)
    assert stoker.open(tmp_path / "b.parquet")["s"] == texts


def test_counting_lists_does_not_import_pandas(tmp_path):
    pq.write_table(pa.table({"x": [[1], [], None]}), tmp_path / "a.parquet")
    code = "import sys, stoker; stoker.open(sys.argv[1])[0]; assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
