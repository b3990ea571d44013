"""Folders with a metadata table, compared with Hugging Face Datasets."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from folder_files import described, levels, write_folder, write_zip
from recordings import sound_file

import stoker


def table(suffix, rows):
    if suffix == "jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows)
    write, file = pq.write_table if suffix == "parquet" else pyarrow.csv.write_csv, io.BytesIO()
    write(pa.Table.from_pylist(rows), file)
    return file.getvalue()


def plain(value):
    """Replaces each picture in a row by its grey level."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if hasattr(value, "getpixel") or getattr(value, "ndim", 0) == 3:
        return levels([np.asarray(value)])[0]
    return [*map(plain, value)] if isinstance(value, list | np.ndarray) else value


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_the_rows_are_those_of_hugging_face(tmp_path, suffix):
    import datasets

    files = {
        f"{split}/a/{n}.png": n + add
        for split, add in [("train", 0), ("test", 9)]
        for n in range(4)
    }
    rows = [
        {"file_name": f"a/{n}.png", "n": n, "edited_file_name": f"./a/{3 - n}.png"}
        for n in (2, 0, 3)
    ]
    if suffix != "csv":
        for row in rows:
            row["file_names"] = ["a/1.png"] * (row["n"] + 1)
            row["turns"] = [{"text": "hello", "photo_file_name": row["file_name"]}]
    files |= {f"{split}/metadata.{suffix}": table(suffix, rows) for split in ("train", "test")}
    root = write_folder(tmp_path / "data", files)
    expected = datasets.load_dataset("imagefolder", data_dir=root, cache_dir=tmp_path / "hf")
    for source in root, write_zip(tmp_path / "data.zip", files):
        for split in "train", "test":
            assert [*map(plain, stoker.open(source, split=split))] == [*map(plain, expected[split])]


def test_each_sub_folder_can_have_a_table(tmp_path, caplog):
    files = {"a/0.png": 1, "b/0.png": 2, "b/unlisted.png": 3}
    files |= {f"{name}/metadata.csv": f"file_name,text\n0.png,{name * 999}\n" for name in "ab"}
    data = stoker.open(write_folder(tmp_path, files), include_paths=True)
    assert [*data.features] == ["image", "text", "path"]
    assert levels(data["image"]) == [1, 2] and data["path"] == ["a/0.png", "b/0.png"]
    assert "Leaving out 1 file(s)" in caplog.text
    assert len(stoker.open(tmp_path, metadata=False, format="images")) == 3


def test_one_table_can_list_several_splits(tmp_path):
    files = {"train/0.png": 0, "train/1.png": 1, "test/0.png": 2}
    files["metadata.csv"] = "File Name,n\ntrain/1.png,1\n.\\test\\0.png,2\ntrain/0.png,0\n"
    write_folder(tmp_path, files)
    for split, expected in {"train": [1, 0], "test": [2], "all": [1, 2, 0]}.items():
        data = stoker.open(tmp_path, split=split)
        assert levels(data["image"]) == data["n"].tolist() == expected


def test_a_split_without_a_table_is_a_plain_folder(tmp_path):
    files = {f"train/{name}": value for name, value in described(2).items()} | {"test/0.png": 9}
    assert [*stoker.open(write_folder(tmp_path, files), split="test").features] == ["image"]


def test_an_audio_folder_can_name_pictures_too(tmp_path):
    rows = [{"file_name": "0.wav", "cover_file_name": "0.png"}]
    files = {"0.wav": sound_file(), "0.png": 5, "metadata.jsonl": table("jsonl", rows)}
    data = stoker.open(write_folder(tmp_path, files))
    assert data.features == {"audio": stoker.Audio(), "cover": stoker.Image()}
    assert levels(data["cover"]) == [5]


def test_a_missing_or_outside_file_is_a_bad_sample(tmp_path):
    files = {"secret.png": 9, "a/0.png": 0}
    files["a/metadata.csv"] = "file_name,n\n0.png,0\nlost.png,1\n../secret.png,2\n"
    data = stoker.open(write_folder(tmp_path, files) / "a")
    for row, message in [(1, r"lost\.png"), (2, "outside")]:
        with pytest.raises(stoker.DataError, match=rf"metadata\.csv.*'image'.*{message}"):
            data[row]


def test_a_table_without_file_names_is_left_out(tmp_path, caplog):
    data = stoker.open(write_folder(tmp_path, {"0.png": 0, "metadata.csv": "id,n\n0,1\n"}))
    assert [*data.features] == ["image"] and "metadata.csv" in caplog.text


def test_ambiguous_tables_are_refused(tmp_path):
    with pytest.raises(ValueError, match="several formats"):
        stoker.open(write_folder(tmp_path / "a", described(2) | {"metadata.jsonl": "{}"}))
    with pytest.raises(ValueError, match="becomes 'image'"):
        stoker.open(
            write_folder(tmp_path / "b", {"0.png": 0, "metadata.csv": "file_name,image\n0.png,1"})
        )


def test_with_files_a_folder_opens_its_table(tmp_path, caplog):
    files = {"train.csv": "id\n1\n0\n", "pictures/0.png": 0, "pictures/1.png": 1}
    data = stoker.open(write_folder(tmp_path, files), files={"image": "pictures/{id}.png"})
    assert levels(data["image"]) == [1, 0] and not caplog.text


def test_a_missing_file_is_not_replaced_by_one_in_the_opened_folder(tmp_path):
    files = {"a/metadata.csv": "file_name\n0.png\n1.png\n", "a/1.png": 1, "0.png": 9}
    data = stoker.open(write_folder(tmp_path, files))
    assert plain(data[1]) == {"image": 1}
    with pytest.raises(stoker.DataError, match="names no file"):
        data[0]


@pytest.mark.parametrize("column", ["file_name", "original_file_name"])
def test_a_table_that_names_none_of_the_files_is_ignored(tmp_path, caplog, column):
    files = {"metadata.csv": f"{column},n\n0.png,1\n1.png,2\n", "cat/0.png": 1, "dog/1.png": 2}
    rows = [*map(plain, stoker.open(write_folder(tmp_path, files)))]
    assert rows == [{"image": 1, "label": 0}, {"image": 2, "label": 1}]
    assert "Ignoring" in caplog.text


def test_rows_of_no_split_get_a_warning(tmp_path, caplog):
    names = f"file_name\n{tmp_path}/train/0.png\ntest/0.png\ntrian/1.png\n"
    write_folder(tmp_path, {"metadata.csv": names, "train/0.png": 1, "test/0.png": 2})
    assert levels(stoker.open(tmp_path, split="train")["image"]) == [1]
    assert "1 row(s) whose files are in no split" in caplog.text and "line 4" in caplog.text
