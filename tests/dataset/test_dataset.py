"""Indexing a dataset, and its basic views."""

import pickle

import numpy as np
import pytest
import torch

import stoker

from support import Numbers, comparable, numbers, picture, run_python, write_shards, write_tar


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


@pytest.fixture
def data(shards):
    return stoker.open(shards)


def test_rows_columns_and_batches(data):
    assert len(data) == 24 and list(data.features) == ["__key__", "jpg", "cls"]
    assert (data[-1]["__key__"], data[np.int32(3)]["cls"], data[torch.tensor(2)]["cls"]) == (
        "00023",
        3,
        2,
    )
    assert data["cls"].tolist() == [row["cls"] for row in data] == list(range(24))
    assert data[20:]["cls"].tolist() == [20, 21, 22, 23]
    assert data[::-10]["cls"].tolist() == [23, 13, 3]
    assert data[[5, -1, 5]]["__key__"] == ["00005", "00023", "00005"]
    assert data[np.arange(24) > 21]["cls"].tolist() == [22, 23]
    assert [len(column) for column in data[5:5].values()] == [0, 0, 0]


def test_images_are_stacked_only_if_their_shapes_are_equal(data):
    assert [image.shape for image in data[:2]["jpg"]] == [(32, 48, 3), (33, 49, 3)]
    assert data[[1, 1]]["jpg"].shape == (2, 33, 49, 3)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda d: d[24], IndexError, "Row 24"),
        (lambda d: d[[0, -25]], IndexError, "Row -25"),
        (lambda d: d.select(range(30)), IndexError, "Row 29"),
        (lambda d: d[[0.5]], TypeError, "whole numbers"),
        (lambda d: d["clss"], KeyError, "Did you mean 'cls'"),
        (lambda d: d.decode(jpeg=stoker.Raw()), KeyError, "Did you mean 'jpg'"),
        (lambda d: d.decode(jpg=stoker.Image), TypeError, r"Image\(\)"),
        (lambda d: d.select_columns("cls").decode(jpg=stoker.Raw()), KeyError, "'jpg'"),
        (lambda d: d.rename_columns({"jpg": "cls"}), ValueError, "Two fields"),
        (lambda d: d.rename_columns({"jpg": "x"})["jpg"], KeyError, "'jpg'"),
        (lambda d: d.with_format("pytorch"), ValueError, "Did you mean 'torch'"),
        (lambda d: d.map(lambda row: row["cls"])[0], TypeError, "Return a dict"),
        (lambda d: d.map(lambda b: {"y": [1]}, batched=True)[:2], ValueError, "one value a row"),
        (lambda d: d.map(lambda _: {"yes": 1})["yess"], KeyError, "Did you mean 'yes'"),
        (lambda d: d.map(lambda _: {}).decode(y=stoker.Raw())[0], KeyError, "'y'"),
    ],
)
def test_errors_name_the_invalid_row_field_or_option(data, use, error, message):
    with pytest.raises(error, match=message):
        use(data)


def test_views_compose_and_leave_the_original_alone(data):
    view = data.select(range(2, 20, 3)).rename_columns({"cls": "jpg", "jpg": "cls"})
    view = view.select([4, 0, 1]).decode(jpg=stoker.Text()).select_columns(["jpg"])
    assert view[:] == {"jpg": ["14", "2", "5"]} and data[2]["cls"] == 2
    assert comparable(pickle.loads(pickle.dumps(view))[:]) == comparable(view[:])


def test_unselected_fields_are_not_read():
    class RecordingSource(Numbers):
        def read(self, rows, fields, reading):
            fields_read.update(fields)
            return super().read(rows, fields, reading)

    fields_read, source = set(), RecordingSource(5)
    source.features["y"] = stoker.Value()
    data = stoker.open(source).rename_columns({"y": "z"})
    assert len(data.filter(lambda row: row["z"] > 2, columns=["z"])) == 2
    assert data.select_columns("z")[1] == {"z": 1} and fields_read == {"y"}


def test_filter(data):
    odd = data.filter(lambda row: row["cls"] % 2, columns=["cls"])
    assert odd["cls"].tolist() == list(range(1, 24, 2)) and odd[0]["jpg"].ndim == 3
    assert numbers(10**5).filter(lambda b: b["x"] % 40_000 == 7, batched=True)["x"].tolist() == [
        7,
        40_007,
        80_007,
    ]
    assert len(data.filter(lambda row: False, columns=["cls"])) == 0


def test_raw_and_functions_as_decoders(data):
    assert data.decode(jpg=stoker.Raw())[0]["jpg"][:2] == b"\xff\xd8"
    assert data.decode(cls=len)[9:11]["cls"].tolist() == [1, 2]


def test_map_is_lazy_and_updates_the_sample(data):
    calls = []

    def tokenize(row):
        calls.append(row.pop("jpg"))
        return {"ids": [int(digit) for digit in row["__key__"]], "odd": row["cls"] % 2 or None}

    mapped = data.map(tokenize)
    view = mapped.rename_columns({"ids": "tokens"}).select_columns(["tokens", "odd"])
    assert not calls
    assert comparable(view[11:13]) == comparable(
        {"tokens": np.array([[0, 0, 0, 1, 1], [0, 0, 0, 1, 2]]), "odd": [np.int64(1), None]}
    )
    assert list(mapped.features) == ["__key__", "cls", "ids", "odd"]


def test_what_a_function_returns_can_be_decoded(data):
    raw = data.decode(jpg=stoker.Raw()).map(lambda row: {"copy": row["jpg"]})
    assert np.array_equal(raw.decode(copy=stoker.Image())[3]["copy"], data[3]["jpg"])


@pytest.mark.parametrize("batched", [False, True])
def test_a_function_sees_the_format_that_was_set_before_it(data, batched):
    resized = data.decode(jpg=stoker.Image(size=(6, 9)))
    expected = 255 - resized.with_format("torch")[:3]["jpg"]

    def invert(array_type):
        return lambda row: {"jpg": 255 - row["jpg"]} if isinstance(row["jpg"], array_type) else None

    torch_after_map = resized.map(invert(np.ndarray), batched).with_format("torch")
    torch_before_map = resized.with_format("torch").map(invert(torch.Tensor), batched)
    assert expected.shape == (3, 3, 6, 9) and expected.dtype == torch.uint8
    assert (
        comparable(torch_after_map[:3]["jpg"])
        == comparable(torch_before_map[:3]["jpg"])
        == comparable(expected)
    )


def test_jax_format(data):
    import jax

    batch = (
        data.decode(jpg=stoker.Image(size=8))
        .with_format("jax")
        .map(lambda r: {"y": r["cls"] + 1})[:2]
    )
    assert isinstance(batch["jpg"], jax.Array) and batch["jpg"].shape == (2, 8, 8, 3)
    assert batch["y"].tolist() == [1, 2] and batch["__key__"] == ["00000", "00001"]
    with pytest.raises(stoker.DataError, match="jax_enable_x64"):
        numbers(2**40).with_format("jax")[2**35]


def test_inside_torchs_dataloader_each_worker_and_epoch_gets_new_random_numbers(shards):
    code = """
        import sys, stoker, torch
        data = stoker.open(sys.argv[1]).decode(jpg=stoker.Image(size=8, crop="random"))
        data = data.map(lambda _, rng: {"noise": rng.random()}, random=True).with_format("torch")
        data[0]
        loader = torch.utils.data.DataLoader(data, 6, num_workers=2, multiprocessing_context="fork")
        batches = [*loader, *loader]
        assert batches[0]["jpg"].shape == (6, 3, 8, 8)
        assert batches[1]["cls"].tolist() == [6, 7, 8, 9, 10, 11]
        print(len({value for batch in batches for value in batch["noise"].tolist()}))
    """
    assert run_python(code, shards) == "48\n"


def test_importing_loads_no_large_library():
    assert "numpy" not in run_python("import sys, stoker; print(*sys.modules)").split()
    loaded = run_python("import sys; from stoker import *; print(*sys.modules)").split()
    large = {"torch", "jax", "pyarrow", "PIL", "av", "datasets", "ray", "obstore", "tqdm"}
    assert not large & set(loaded) and "stoker.loader.loader" in loaded


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda data: data.decode(stoker.Image()), "Name the field"),
        (lambda data: data.map(dict).decode(jpg=stoker.Image(size=8))[0], "decode before map"),
        (lambda data: numbers(3).decode(x=stoker.Text())[0], "does not hold bytes"),
        (
            lambda data: stoker.open({"x": [[1, 2], [3]]}).decode(x=stoker.Image())[0],
            "does not hold bytes",
        ),
        (lambda data: data.select(5), "Rows are a list"),
        (lambda data: data.rename_columns(["cls"]), "Pass a dict"),
        (lambda data: data.map(None), "map takes a function"),
        (lambda data: data.filter("cls > 1"), "filter takes a function"),
        (lambda data: stoker.open(Numbers(3), split="test"), "takes no format, split"),
        (lambda data: stoker.Loader(data, 2, seed=None), "seed must be a whole number"),
    ],
)
def test_common_mistakes_raise_a_stoker_error_with_a_clear_message(data, mistake, message):
    with pytest.raises(stoker.StokerError, match=message):
        mistake(data)


def test_features_after_map_come_from_the_first_good_row(tmp_path):
    members = {"a.jpg": b"no picture", "b.jpg": picture()}
    data = stoker.open(write_tar(tmp_path / "x.tar", members)).map(lambda row: {"new": 1})
    assert list(data.features) == ["__key__", "jpg", "new"]
    with pytest.raises(stoker.DataError, match="key 'a'"):
        _ = data.select([0]).features
