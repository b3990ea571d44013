"""Folders such as year=2024/, for the formats that do not go through Arrow."""

import gzip
import pickle

import numpy as np
import pyarrow.dataset
import pytest
from records import (
    image_record,
    sagemaker_record,
    tensor,
    write_array_record,
    write_recordio,
    write_tfrecord,
)

import stoker

from support import picture, values_of, write_tar

FOLDERS = ["year=2023/city=K%C3%B6ln", "year=2024/city=__HIVE_DEFAULT_PARTITION__"]
TEXTS = {
    "csv": "a,b\n{0},2\n{0},3\n",
    "csv.gz": "a,b\n{0},2\n{0},3\n",
    "jsonl": '{{"a": {0}}}\n{{"a": 7}}\n',
    "json": '[{{"a": {0}}}, {{"a": 7}}]',
    "txt": "{0}\nx\n",
}


def write(root, suffix, folders=FOLDERS):
    for number, folder in enumerate(folders):
        (path := root / folder / f"part.{suffix}").parent.mkdir(parents=True)
        if suffix == "tar":
            write_tar(path, {"a.cls": b"1", "b.cls": b"2"})
        else:
            text = TEXTS[suffix].format(number).encode()
            path.write_bytes(gzip.compress(text) if suffix.endswith("gz") else text)
    return root


@pytest.mark.parametrize("suffix", [*TEXTS, "tar"])
def test_folders_become_columns_without_changing_the_identity(tmp_path, suffix):
    data = pickle.loads(pickle.dumps(stoker.open(write(tmp_path / "k=v", suffix))))
    assert list(data.features)[-2:] == ["year", "city"] and "k" not in data.features
    assert data[[3, 0, 3]]["year"].tolist() == [2024, 2023, 2024]
    assert data["city"] == ["Köln", "Köln", None, None]
    plain = stoker.open(write(tmp_path / "plain", suffix, ["0", "1"]))
    assert data._node.identity() == plain._node.identity()
    assert values_of(data.select_columns(list(plain.features))) == values_of(plain)


RECORD_WRITERS = {
    "tfrecord": lambda path, values: write_tfrecord(path, [{"x": n} for n in values]),
    "array_record": lambda path, values: write_array_record(path, [{"x": n} for n in values]),
    "rec": lambda path, values: write_recordio(
        path, [image_record(picture(size=(8, 8)), n) for n in values], keys=values
    ),
    "pbr": lambda path, values: write_recordio(
        path, [sagemaker_record({"x": tensor([n])}) for n in values]
    ),
}


@pytest.mark.parametrize("suffix", RECORD_WRITERS)
def test_folders_of_records_become_columns(tmp_path, suffix):
    for folder, values in {"day=1/os=a": [0], "day=2/os=b": [], "day=3/os=c": [1, 2]}.items():
        (tmp_path / folder).mkdir(parents=True)
        RECORD_WRITERS[suffix](tmp_path / folder / f"part.{suffix}", values)
    data = pickle.loads(pickle.dumps(stoker.open(tmp_path)))
    (batch,) = stoker.Loader(data, 3, shuffle=True)
    values = batch["label" if suffix == "rec" else "x"].ravel().tolist()
    rows = zip(values, batch["day"].tolist(), batch["os"], strict=True)
    assert sorted(rows) == [(0, 1, "a"), (1, 3, "c"), (2, 3, "c")]
    raw = {"payload": "raw"} if suffix in ("rec", "pbr") else {"raw": True}
    assert list(stoker.open(tmp_path, **raw).features) == ["record", "day", "os"]


@pytest.mark.parametrize(("suffix", "format"), [("csv", "csv"), ("jsonl", "json")])
def test_values_agree_with_pyarrow(tmp_path, suffix, format):
    expected = pyarrow.dataset.dataset(write(tmp_path, suffix), format=format, partitioning="hive")
    assert values_of(stoker.open(tmp_path)) == expected.to_table().to_pydict()


def test_a_stored_column_or_the_columns_option_overrides_partitions(tmp_path):
    write(tmp_path, "csv", ["a=8/c=007", "a=9/c=1"])
    assert stoker.open(tmp_path)[0] == {"a": 0, "b": 2, "c": "007"}
    assert list(stoker.open(tmp_path, columns=["b"]).features) == ["b"]


@pytest.mark.parametrize("names", ["ab", "mayb", "bamy", "y"])
def test_stack(tmp_path, names):
    data = stoker.open(write(tmp_path, "csv", ["y=2023/m=1", "y=2024/m=2"]))
    stacked = data.stack("x", list(names))
    assert np.array_equal(stacked["x"], np.stack([data[name] for name in names], axis=1))
    # The source reads the matrix directly, unless all its columns are partitions.
    assert (type(stacked._node).__name__ == "Stack") == (names == "y")
    with pytest.raises(stoker.DataError, match="uint8"):
        data.stack("x", ["a", "y"], dtype="uint8")[0]


def test_remote_folders(tmp_path, s3):
    data = s3.open(s3.upload(write(tmp_path, "jsonl")))
    (batch,) = stoker.Loader(data.select_columns(["year"]), 4)
    assert batch["year"].tolist() == [2023, 2023, 2024, 2024]
    assert values_of(data) == values_of(stoker.open(tmp_path))
