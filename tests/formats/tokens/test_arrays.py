"""Arrays in `.npy` files that NumPy wrote."""

import os

import numpy as np
import pytest
from token_files import patch

import stoker
from stoker import DataError


@pytest.mark.parametrize("dtype", ["?", "u1", ">i4", "<f2", ">f8", "c8", "M8[s]"])
@pytest.mark.parametrize("shape", [(7, 3), (7, 2, 1, 2)])
def test_shards_of_samples(tmp_path, dtype, shape):
    array = np.random.default_rng(0).integers(0, 99, shape).astype(dtype)
    for number, part in enumerate(np.split(array, [2, 2])):
        np.save(tmp_path / f"{number}.npy", part)
    batch = stoker.open(tmp_path)[[6, 0, 2, 2]]["array"]
    assert np.array_equal(batch, array[[6, 0, 2, 2]]) and batch.dtype.isnative


def test_an_array_with_one_axis(tmp_path):
    np.save(labels := tmp_path / "labels.npy", np.arange(5))
    np.save(signal := tmp_path / "signal.npy", np.arange(5.0))
    assert stoker.open(labels)["input_ids"].shape == (1, 5)
    assert stoker.open(labels, rows="samples")["array"].tolist() == [0, 1, 2, 3, 4]
    assert stoker.open(signal)["array"].shape == (5,)
    assert stoker.open(signal, length=3)[1]["input_ids"].tolist() == [3.0, 4.0]


@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_a_structured_array_with_a_long_header(tmp_path):
    fields = [("語", "U3"), ("x", ">f4", 2), *((f"n{n}", "u1") for n in range(40))]
    array = np.zeros(3, np.dtype(fields, align=True))
    array["語"], array["x"], array["n39"] = ["a", "éé", ""], [[1, 2], [3, 4], [5, 6]], 9
    np.save(tmp_path / "a.npy", array)
    row = stoker.open(tmp_path)[1]
    assert (row["語"], row["x"].tolist(), row["n39"]) == ("éé", [3, 4], 9)


def test_class_folders_of_arrays(tmp_path):
    for number, name in enumerate(["train/cat/a", "train/dog/b", "val/dog/c"]):
        (path := tmp_path / f"{name}.npy").parent.mkdir(parents=True)
        np.save(path, np.full((2, 2), number, order="F"))
    np.save(tmp_path / "train/cat/a.npy", np.zeros((2, 2), int))
    np.save(tmp_path / "train/dog/b.npy", np.ones((2, 2), int))
    with pytest.raises(ValueError, match='rows="files"'):
        stoker.open(tmp_path, split="train")
    row = stoker.open(tmp_path, split="val", rows="files")[0]
    assert (row["array"].tolist(), row["label"]) == ([[2, 2], [2, 2]], 1)
    assert len(stoker.open(tmp_path, split="train", rows="samples")) == 4


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([np.array([{}, None])], "pickled"),
        ([np.zeros((2, 3), order="F")], "Fortran order"),
        ([np.zeros((2, 0))], "rows are empty"),
        ([np.zeros((2, 3)), np.zeros((2, 4))], r"0.npy has the shape \(2, 3\).*\(2, 4\)"),
        ([np.zeros(2, "u2"), np.zeros(2, "u4")], "0.npy holds uint16, but .*1.npy holds uint32"),
    ],
)
def test_arrays_that_are_refused(tmp_path, arrays, message):
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"{number}.npy", array)
    with pytest.raises(DataError, match=message):
        stoker.open(tmp_path)


def test_damaged_files(tmp_path):
    np.save(path := tmp_path / "a.npy", np.zeros((2, 3)))
    content = path.read_bytes()
    for size in 7, 9, 40, 128, 175:
        os.truncate(path, size)
        with pytest.raises(DataError, match=r"a.npy.*Copy it again"):
            stoker.open(path)
        path.write_bytes(content)
    for offset in range(8, 70, 3):
        (path := tmp_path / f"{offset}.npy").write_bytes(content)
        patch(path, offset, b"(")
        with pytest.raises(DataError, match=path.name):
            stoker.open(path)
