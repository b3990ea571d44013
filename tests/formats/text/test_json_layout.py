import gzip
import json

import pandas as pd
import pytest

import stoker
from stoker.errors import DataError, OptionError
from stoker.formats.text import json_layout
from stoker.formats.text import rows as text_rows

from support import values_of

ROWS = [{"id": 2**53 + n, "text": f'é"]}},{n}', "tags": ["a"] * n} for n in range(4)]
VALUES = {name: [row[name] for row in ROWS] for name in ROWS[0]}
WRAPPED = {
    "after a version": {"version": "v2.0", "data": ROWS},
    "before other keys": {"questions": ROWS, "info": {"url": "[{"}, "licences": ["a", "b"]},
    "deep": {"took": 3, "hits": {"total": {"value": 4}, "hits": ROWS}},
    "nested under single keys": {"result": {"items": ROWS}},
    "as columns": VALUES,
}


def write_documents(folder, **documents):
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("document", WRAPPED.values(), ids=WRAPPED)
def test_rows_inside_one_object(opened, monkeypatch, document, indent):
    monkeypatch.setattr(text_rows, "_CHUNK_BYTES", 7)
    monkeypatch.setattr(json_layout, "_HEAD_BYTES", 40)
    text = "\ufeff\n" + json.dumps(document, indent=indent).replace("\n", "\r\n") + "\n"
    data = opened("a.json", text)
    assert values_of(data) == VALUES
    assert data[[3, 0, 3]]["text"] == [ROWS[n]["text"] for n in (3, 0, 3)]


def test_a_compressed_document_and_a_misnamed_one(opened):
    text = json.dumps({"data": ROWS}, indent=2)
    assert values_of(opened("a.json.gz", gzip.compress(text.encode()))) == VALUES
    assert values_of(opened("a.jsonl", text)) == VALUES


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "table"])
@pytest.mark.parametrize("labels", [None, [7, 3, 20], ["p", "q", "r"]], ids=str)
def test_every_orient_of_pandas(opened, orient, labels):
    values = {"word": ["a", None, "c/é"], "count": [1, 2, 2**60 + 1], "share": [0.5, 1.0, None]}
    frame = pd.DataFrame(values, index=labels)
    if orient == "table" or (labels and orient != "records"):
        values = {"index": labels or [0, 1, 2], **values}
    assert values_of(opened("a.json", frame.to_json(orient=orient))) == values


def test_shards_of_one_frame_and_a_series(tmp_path, opened):
    frame = pd.DataFrame({"index": [5, 6, 7, 8], "y": [*"abcd"]})
    (folder := tmp_path / "shards").mkdir()
    frame[:2].to_json(folder / "0.json")
    frame[2:].to_json(folder / "1.json")
    assert values_of(stoker.open(folder)) == frame.to_dict("list")
    assert values_of(opened("s.json", frame["y"].to_json())) == {"value": [*"abcd"]}
    assert values_of(opened("t.json", frame[::-3].to_json()))["index_"] == [3, 0]


def test_an_ambiguous_table_needs_its_orient(opened):
    text = json.dumps({"a": {"x": 1, "y": 2}, "b": {"x": 3, "y": 4}})
    with pytest.raises(DataError, match=r"a\.json.*orient=\"columns\".*'a', 'b'"):
        opened("a.json", text)
    by_columns = {"index": ["x", "y"], "a": [1, 2], "b": [3, 4]}
    assert values_of(opened("a.json", text, orient="columns")) == by_columns
    by_index = {"index": ["a", "b"], "x": [1, 3], "y": [2, 4]}
    assert values_of(opened("a.json", text, orient="index")) == by_index
    assert len(opened("a.json", text, orient="lines")) == 1


@pytest.mark.parametrize(
    "document",
    [
        {"images": ROWS, "annotations": ROWS[:2]},
        {"images": ROWS, "annotations": ROWS},
        {"images": ROWS, "annotations": [[1]] * 9},
        {"images": ROWS, "annotations": {f"k{n}": {"n": n, "t": ""} for n in range(9)}},
    ],
)
def test_several_keys_that_could_hold_the_rows(opened, document):
    text = json.dumps(document)
    with pytest.raises(DataError, match=r"field=.*'images', 'annotations'"):
        opened("a.json", text)
    assert values_of(opened("a.json", text, field="images")) == VALUES
    assert len(opened("a.json", text, field="annotations")) == len(document["annotations"])


def test_field_is_a_key_or_a_path(opened):
    text = json.dumps({"a.b": ROWS[:1], "a": {"b": ROWS, "c": ROWS[:2]}, "n": 1})
    assert [len(opened("a.json", text, field=path)) for path in ("a.b", "a.c")] == [1, 2]
    for path in ("b", "n", "a.d", "n.x"):
        with pytest.raises(DataError, match=f"field='{path}'. The keys are"):
            opened("a.json", text, field=path)
    with pytest.raises(DataError, match="not one JSON object"):
        opened("a.json", json.dumps(ROWS), field="a")
    with pytest.raises(OptionError, match="excludes"):
        opened("a.json", text, field="a", orient="lines")


def test_one_line_of_json_lines_stays_one_row(tmp_path, opened):
    chat = {"id": 1, "turns": ROWS}
    assert len(opened("a.jsonl", json.dumps(chat))) == 1
    (folder := tmp_path / "parts").mkdir()
    write_documents(folder, a=chat)
    (folder / "b.json").write_text(f"{json.dumps(chat)}\n" * 2)
    assert stoker.open(folder)["id"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_for_each_row(tmp_path, indent):
    for number, row in enumerate(ROWS):
        (tmp_path / f"{number}.json").write_text(json.dumps(row, indent=indent))
    assert values_of(stoker.open(tmp_path)) == VALUES


@pytest.mark.parametrize("key", ["data", "records"])
def test_files_that_may_be_samples_or_shards(tmp_path, key):
    write_documents(tmp_path, a={"id": 1, key: ROWS[:2]}, b={"id": 2, key: ROWS[2:]})
    with pytest.raises(DataError, match=f"field=.*'{key}'.*orient=\"lines\""):
        stoker.open(tmp_path)
    assert values_of(stoker.open(tmp_path, field=key)) == VALUES
    assert stoker.open(tmp_path, orient="lines")["id"].tolist() == [1, 2]


def test_shards_in_several_layouts(tmp_path):
    table = pd.DataFrame(ROWS[3:]).to_dict()
    write_documents(
        tmp_path, a={"v": 1, "data": ROWS[:1]}, b={"v": 1, "data": ROWS[1:2]}, c=ROWS[2:3]
    )
    assert values_of(stoker.open(write_documents(tmp_path, d=table))) == VALUES
    with pytest.raises(DataError, match=r"e\.json is one object, while other files"):
        stoker.open(write_documents(tmp_path, e={"licence": "free"}))


@pytest.mark.parametrize(("indent", "between"), [(2, "\n"), (None, ""), (None, ",\n"), (0, ", ")])
def test_objects_that_follow_one_another(opened, monkeypatch, indent, between):
    monkeypatch.setattr(text_rows, "_CHUNK_BYTES", 5)
    text = between.join(json.dumps(row, indent=indent) for row in ROWS)
    assert values_of(opened("a.json", text)) == VALUES
    with pytest.raises(DataError, match="brackets"):
        opened("b.json", text[:-1])


@pytest.mark.parametrize("first", ['{"a": "cu', '{"a": [', '{"a": 1} x', "{"])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_broken_first_line_loses_only_that_line(opened, first, name):
    data = opened(name, first + '\n{"a": 2}\n{"a": 3}\n')
    assert [batch["a"].tolist() for batch in stoker.Loader(data, 8, on_error="skip")] == [[2, 3]]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_truncated_document_is_refused(opened, indent):
    text = json.dumps({"v": 1, "data": [{"a": [1, 2]}, {"a": [3]}]}, indent=indent)
    for size in range(1, len(text), 3):
        with pytest.raises(DataError):
            opened(f"{size}.json", text[:size])


def test_a_bad_item_is_reported_with_its_line_and_number(opened):
    data = opened("a.json", '{\n"v": 1,\n"data": [{"a": 1},\n{"a": 2}, {"a": x}]}')
    with pytest.raises(DataError, match=r"a\.json, line 4 \(item 2\)"):
        data[:]


def test_half_a_surrogate_pair_is_the_replacement_character(opened):
    texts = ["a\ud83d", "\ude00b", "\ud83d\ud83d\ude00", "\ud83d\n", "\ud83dé"]
    data = opened("a.jsonl", "\n".join(json.dumps({"t\ud83d": [text]}) for text in texts))
    replaced = [
        [text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")] for text in texts
    ]
    assert data["t\ufffd"] == replaced


@pytest.mark.parametrize("with_id", [True, False])
def test_a_file_for_each_conversation_or_annotation(tmp_path, with_id):
    samples = {
        name: {"id": name, "shapes": ROWS[:size]} if with_id else {"messages": ROWS[:size]}
        for name, size in zip("abc", (2, 3, 1), strict=True)
    }
    data = stoker.open(write_documents(tmp_path, **samples))
    assert [len(items) for items in data["shapes" if with_id else "messages"]] == [2, 3, 1]


def test_files_with_long_arrays_may_be_shards(tmp_path):
    write_documents(tmp_path, a={"part": 1, "turns": ROWS * 99}, b={"part": 2, "turns": ROWS})
    with pytest.raises(DataError, match=r"field=.*'turns'"):
        stoker.open(tmp_path)


@pytest.mark.parametrize(
    "keys",
    [["cat.jpg", "dog.jpg"], [*"012"], [f"v{n}" for n in range(9)], ["w" * n for n in range(300)]],
    ids=["files", "numbers", "ids", "words"],
)
def test_a_mapping_from_ids_to_arrays_is_not_transposed(opened, keys):
    text = json.dumps({key: [key, "b", "c"] for key in keys})
    with pytest.raises(DataError, match=r'orient="index".*orient="columns"'):
        opened("a.json", text)
    assert opened("a.json", text, orient="index")["value"] == [[key, "b", "c"] for key in keys]
    assert list(opened("a.json", text, orient="columns").features) == keys


def test_a_large_mapping_from_ids_to_text_rows(opened):
    rows = {f"q{n}": {"question": f"Why {n}?", "answer": "So."} for n in range(300)}
    assert opened("a.json", json.dumps(rows))["index"] == list(rows)


@pytest.mark.parametrize(
    ("other", "path"), [({"v1": ROWS[0], "v2": ROWS[1]}, "videos"), ({"all": ROWS}, "videos.all")]
)
def test_rows_beside_an_array_of_metadata_are_not_dropped(opened, other, path):
    with pytest.raises(DataError, match=f"field=.*'taxonomy', '{path}'"):
        opened("a.json", json.dumps({"taxonomy": ROWS[:3], "videos": other}))
