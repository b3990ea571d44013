"""A text file gives the same rows, types and messages however it is divided for indexing."""

import csv
import io
import json
import logging
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker.formats.text import indexed, pieces

from support import comparable


def outcome(path, piece_chunks, chunk=16, lead=24, **options):
    """Opens a file with an empty cache, and returns all that a user could see of it."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    sizes = {
        "_CHUNK_BYTES": chunk,
        "_MIN_PIECE_CHUNKS": piece_chunks,
        "_MAX_PIECE_CHUNKS": piece_chunks,
    }
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, STOKER_CACHE=cache),
        mock.patch.multiple(pieces, **sizes, _LEAD_BYTES=lead, _QUOTED_LEAD_BYTES=lead),
        mock.patch.object(logging.getLogger("stoker"), "handlers", [handler]),
    ):
        try:
            data = stoker.open(path, **options)
        except stoker.StokerError as error:
            return str(error)
        source = data._node.source
        try:
            values = comparable(data[:])
        except stoker.DataError as error:
            values = str(error)
        lines = [source.describe(row) for row in range(len(data))]
        index = source.index
        return values, lines, messages, index.meta, index._file.checksum


def assert_same_when_divided(name, text, **options):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(text.encode())
        whole = outcome(path, 1 << 20, **options)
        assert outcome(path, 1, **options) == whole
        return whole


CELLS = ["1", "2.5", "", "x", '"a,b"', '"a\nb"', '"\n1,2\n3,4\n5,6\n7,8\n9,10\n11,12\n13,14\n"']
ODD_ROWS = ["a,b", "", ",", "#c", '"', 'x"y,1', '1,"open', "Total,3", "1\r2,3", "y" * 70 + ",1"]
csv_rows = st.tuples(*[st.sampled_from(CELLS)] * 2).map(",".join) | st.sampled_from(ODD_ROWS)
csv_options = st.fixed_dictionaries(
    {"quoted_newlines": st.sampled_from([True, True, None])},
    optional={
        "skip_rows": st.integers(0, 9),
        "skip_footer": st.integers(0, 9),
        "comment": st.just("#"),
        "max_line_length": st.just(60),
        "header": st.sampled_from([None, 0]),
    },
)
line_ends = st.sampled_from(["\n", "\r\n", "\r"])


@settings(max_examples=15)
@given(st.lists(csv_rows, min_size=5, max_size=25), line_ends, st.booleans(), csv_options)
def test_csv(lines, end, has_bom, options):
    assert_same_when_divided("a.csv", "\ufeff" * has_bom + end.join(["a,b", *lines]), **options)


JSON_ROWS = [
    *({"a": 1}, {"a": 2.5, "b": None}, {"b": [1, 2**63]}, {"c": {"d": "x" * 50}}, {"a": "é"}),
    *({"c": {"e": [{"f": True}]}}, {"b": [-1]}, {"b": []}),
]
json_lines = st.sampled_from([*map(json.dumps, JSON_ROWS), "", "{", '{"a": 1,}', "3"])


@settings(max_examples=15)
@given(st.lists(json_lines, min_size=3, max_size=20), line_ends, st.sampled_from([50, 999]))
def test_json_lines(lines, end, limit):
    assert_same_when_divided("a.jsonl", end.join(['{"a": 0}', *lines]), max_line_length=limit)


@settings(max_examples=15)
@given(st.lists(st.sampled_from(["word", "w" * 40, "\n", "\r", "\r\n"]), min_size=9, max_size=40))
def test_lines(parts):
    assert_same_when_divided("a.txt", "".join(parts))


def test_keys_that_are_too_many_only_together_make_a_mapping():
    lines = [json.dumps({"m": {f"k{n}-{k}": k for k in range(100)}}) for n in range(3)]
    for count, is_mapping in (2, False), (3, True):
        meta = assert_same_when_divided("a.jsonl", "\n".join(lines[:count]), chunk=512)[3]
        assert (meta["type"]["m"] == "json") == is_mapping


@pytest.mark.parametrize("blank_lines", [0, 100])
def test_a_row_of_totals_is_found_in_any_piece(blank_lines):
    text = "name,n\n" + "".join(f"item {n},{n}\n" for n in range(12)) + "Total,66\n"
    assert len(assert_same_when_divided("a.csv", text + "\n" * blank_lines)[1]) == 12


@pytest.mark.parametrize(("lead", "guesses_fail"), [(1024, False), (8, True)])
def test_quoted_line_breaks_give_the_rows_of_the_csv_module(tmp_path, lead, guesses_fail):
    texts = [f'line\n"{n}",1\n2,"\n' * (n % 5) + "end" for n in range(150)]
    csv.writer(file := io.StringIO()).writerows([("n", "text"), *enumerate(texts)])
    (path := tmp_path / "a.csv").write_bytes(file.getvalue().encode())
    places, scan = [], indexed.RowScan.scan

    def recording_scan(self, files, piece, place):
        places.append(place)
        return scan(self, files, piece, place)

    with mock.patch.object(indexed.RowScan, "scan", recording_scan):
        values = outcome(path, 2, chunk=128, lead=lead, quoted_newlines=True)[0]
    assert values["text"] == texts
    assert len(places) > 20 and any(place.offset for place in places) == guesses_fail
