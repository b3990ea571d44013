import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.errors import DataError
from stoker.formats.text import pieces
from stoker.formats.text import rows as text_rows

from support import values_of

ROWS = [
    {"id": 2**53 + 1, "text": 'é "😀"\n],', "tokens": [1, 2], "meta": {"score": 1, "tags": ["a"]}},
    {"text": "", "id": None, "tokens": [], "meta": {"score": 0.5}, "late": True},
]
VALUES = {
    "id": [2**53 + 1, None],
    "text": ['é "😀"\n],', ""],
    "tokens": [[1, 2], []],
    "meta": [{"score": 1.0, "tags": ["a"]}, {"score": 0.5, "tags": None}],
    "late": [None, True],
}


def lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


EQUIVALENT_FILES = {
    "escaped": lines(ROWS),
    "plain": lines(ROWS, ensure_ascii=False, separators=(",", ":")),
    "windows": "\ufeff" + lines(ROWS).replace("\n", "\r\n \r\n"),
    "carriage returns": lines(ROWS).replace("\n", "\r"),
    "no last line end": lines(ROWS)[:-1],
    "array": json.dumps(ROWS),
    "indented array": "\ufeff\n" + json.dumps(ROWS, indent=2) + "\n",
}


@pytest.mark.parametrize("chunk", [1, 1000])
@pytest.mark.parametrize("text", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_nested_values_and_optional_fields(opened, monkeypatch, text, chunk):
    monkeypatch.setattr(text_rows, "_CHUNK_BYTES", chunk)
    monkeypatch.setattr(pieces, "_CHUNK_BYTES", chunk)
    assert values_of(opened("a.json", text)) == VALUES


def test_regular_values_are_arrays_and_need_no_python_parser(opened, monkeypatch):
    data = opened("a.jsonl", lines({"x": [i, i], "m": {"y": i / 2}, "z": "t"} for i in range(3)))
    monkeypatch.delattr(json, "loads")
    batch = data.select_columns(["x", "m"])[[2, 0]]
    assert (batch["x"].dtype, batch["x"].tolist()) == (np.int64, [[2, 2], [0, 0]])
    assert (batch["m"]["y"].dtype, batch["m"]["y"].tolist()) == (np.float64, [1.0, 0.0])


@pytest.mark.parametrize(
    "values",
    [
        [2**64 - 1, 0],
        [10**40, -1],
        [2**63, -1],
        [0.5, 2**53 + 1],
        [1, "n/a", [2], {"a": None}],
        [True, 1],
        [float("inf"), -float("inf"), 1e300],
        [{f"key{i}": i} for i in range(300)],
        [{}, None],
        [[{"role": "user", "turn": 1}, {"role": "bot", "turn": 2}], []],
    ],
)
def test_values_stay_exact(opened, values):
    actual = values_of(opened("a.jsonl", lines({"x": value} for value in values)))["x"]
    assert repr(actual) == repr(values)


def test_mixed_fields_are_reported(opened, caplog):
    opened("a.jsonl", lines([{"a": {"b": [1, "2"]}}]))
    assert "several types" in caplog.text and "a.b[]" in caplog.text


def test_rows_that_are_not_objects_and_repeated_keys(opened):
    assert values_of(opened("a.jsonl", "[1, 2]\n[3]\nnull\n")) == {"value": [[1, 2], [3], None]}
    text = '{"a": [1], "b": 1, "\\u0061": [2, 3]}\n{"a": [4]}'
    assert values_of(opened("a.jsonl", text)) == {"a": [[2, 3], [4]], "b": [1, None]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"a": [7, 8], "b": "x",}', "column 24.*a key in double quotes"),
        ('{"a": [7, 8], "b": "cut', "a string is not closed"),
        ('{"a": ["text"], "new": 1} {}', "more after the value"),
        ('{"b": "\\ud8"}', "a bad escape"),
        ('{"a": [07]}', "leading zero"),
        ('{"c": ' + "[" * 100_000, "limit of 64 levels"),
        ("[1]", "not of the type"),
        ("null", "the row is null"),
        ('{"b": "\udce9"}', "field 'b': not UTF-8.*encoding="),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_bad_row_is_reported_and_other_rows_are_kept(opened, row, message):
    text = f'{{"a": [1], "b": "p"}}\n\n{row}\n{{"a": [2], "b": "q"}}\n'
    data = opened("a.jsonl", text.encode(errors="surrogateescape"))
    with pytest.raises(DataError, match=f"a.jsonl, line 3.*{message}"):
        data[:]
    (batch,) = stoker.Loader(data, 8, on_error="skip")
    assert (list(batch), batch["a"].tolist(), batch["b"]) == (["a", "b"], [[1], [2]], ["p", "q"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("[]", "is empty"),
        ('[{"a": 1}, {"a"', "ends inside its JSON array"),
        ('[{"a": 1}] x', "more after it"),
        ("a,b\n1,2\n", "line 1.*Most rows are like this"),
        (lines({f"k{i}": 1} for i in range(17_000)), "limit of 16,384"),
        (b'{"\xe9": 1}', "keys that are not UTF-8"),
        (lines(ROWS).encode("utf-16"), 'encoding="utf-16"'),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_unreadable_files(opened, text, message):
    with pytest.raises(DataError, match=message):
        opened("a.jsonl", text)


def test_a_bad_array_item_is_reported_with_its_line(opened):
    with pytest.raises(DataError, match="line 4"):
        opened("a.json", '[\n{"a":\n1},\n{"a": x},\n{"a": 2}]')[1]


scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4)
)
keys = st.sampled_from("abc")
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=6
)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


@given(st.lists(st.dictionaries(keys, values, min_size=1), min_size=1, max_size=5), st.booleans())
def test_any_rows_read_as_in_the_json_module(tmp_path_factory, rows, escaped):
    path = tmp_path_factory.mktemp("json") / "a.jsonl"
    path.write_bytes(lines(rows, ensure_ascii=escaped).encode())
    for name, actual in values_of(stoker.open(path)).items():
        assert without_nulls(actual) == without_nulls([row.get(name) for row in rows])


def test_a_shard_with_one_row_that_is_an_array(tmp_path):
    (tmp_path / "0.jsonl").write_text("[1, 2, 3]\n")
    (tmp_path / "1.jsonl").write_text("[4]\n[5, 6]\n")
    assert values_of(stoker.open(tmp_path)) == {"value": [[1, 2, 3], [4], [5, 6]]}


@pytest.mark.parametrize("suffix", ["ndjson", "jsonlines", "ldjson", "jsonl-00000-of-00001"])
def test_one_line_is_one_row_under_every_json_lines_suffix(opened, suffix):
    text = lines([{"id": 1, "turns": [{"a": 1}, {"a": 2}]}])
    assert opened(f"a.{suffix}", text, format="jsonl")["id"].tolist() == [1]
