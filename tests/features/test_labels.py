"""`stoker.ClassLabel`: looking up names, and renumbering classes."""

import json
import pickle
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import ClassLabel, Value
from stoker.errors import OptionError

from support import comparable

NAMES = ["dog", "cat", "żubr"]
LABELS = ["cat", "żubr", "dog", "cat"]


def source(kind, folder, labels):
    if kind == "csv":
        (folder / "a.csv").write_text("y,n\n" + "".join(f"{label},1\n" for label in labels))
    elif kind == "jsonl":
        (folder / "a.jsonl").write_text("\n".join(json.dumps({"y": label}) for label in labels))
    elif kind == "parquet":
        pq.write_table(pa.table({"y": pa.array(labels).dictionary_encode()}), folder / "a.parquet")
    else:
        data = stoker.open({"y": labels})
        return data.map(dict) if kind == "mapped" else data
    return stoker.open(folder)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "memory", "mapped"])
def test_text_becomes_numbers_and_an_unknown_name_a_bad_sample(kind, tmp_path):
    data = source(kind, tmp_path, [*LABELS, "Cat"]).decode(y=ClassLabel(NAMES))
    assert comparable(data[:4]["y"]) == ("int64", (4,), [1, 2, 0, 1])
    assert pickle.loads(pickle.dumps(data)).with_format("torch")[1]["y"].item() == 2
    with pytest.raises(stoker.DataError, match=r"field 'y'.*'Cat' is not among the names.*'dog'"):
        data[:]
    (batch,) = stoker.Loader(data, 8, on_error="skip")
    assert batch["y"].tolist() == [1, 2, 0, 1]


def decode_labels(values, *features):
    data = stoker.open({"y": values})
    for feature in features:
        data = data.decode(y=feature)
    return data["y"]


def test_lists_nulls_newlines_and_digit_strings():
    label = ClassLabel(NAMES)
    assert [row.tolist() for row in decode_labels([["cat", "dog"], []], label)] == [[1, 0], []]
    assert decode_labels(["cat", None], label) == [1, None]
    assert decode_labels([b"cat\r\n", b"2\n", b"-1"], label).tolist() == [1, 2, -1]
    assert decode_labels(["1", "2"], ClassLabel(["2", "1"])).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("value", "names", "message"),
    [
        ("3", NAMES, "not among"),
        ("", NAMES, "not among"),
        (b"\xff", NAMES, "not among"),
        ("0", ["1", "2"], "not among"),
        ("crane", ["crane", "crane"], "appears twice"),
        (3, ["1", "2", "3"], "3 is not a class number"),
    ],
)
def test_values_that_name_no_class(value, names, message):
    with pytest.raises(stoker.DataError, match=message):
        decode_labels([value], ClassLabel(names))


def test_text_needs_names_and_names_must_be_ordered():
    with pytest.raises(OptionError, match="needs names"):
        decode_labels(LABELS, ClassLabel())
    with pytest.raises(OptionError, match="in order"):
        ClassLabel(set(NAMES))


def test_an_override_renumbers_or_renames_classes():
    stored, original = [0, 1, 2, -1], ClassLabel(NAMES)
    extended = ClassLabel(["ant", *NAMES[::-1]])
    assert decode_labels(stored, original, extended).tolist() == [3, 2, 1, -1]
    assert decode_labels(stored, original, extended, ClassLabel([*NAMES, "ant"])).tolist() == stored
    assert decode_labels(stored, original, extended, ClassLabel([*"wxyz"])).tolist() == [
        3,
        2,
        1,
        -1,
    ]
    assert decode_labels([0, None], original, extended, Value(fill=-1)).tolist() == [3, -1]
    assert decode_labels(stored, original, ClassLabel([*"xyz"])).tolist() == stored
    mapped = stoker.open({"y": stored}).map(lambda row: {"y": float(row["y"])})
    assert mapped.decode(y=original).decode(y=extended)["y"].tolist() == [3, 2, 1, -1]
    with pytest.raises(OptionError, match="appears twice"):
        decode_labels(stored, ClassLabel([*"aab"]), ClassLabel([*"baa"]))


def test_no_python_runs_for_each_sample():
    def calls(count):
        data = stoker.open({"y": ["cat", "dog\n"] * count}).decode(y=ClassLabel(NAMES))
        events = []
        sys.setprofile(lambda *event: events.append(event[1]))
        try:
            assert np.sum(data[:]["y"]) == count
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(2000) < calls(2) + 100
