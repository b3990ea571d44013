"""Extension types for tensors and numbers, and files that encode one column differently."""

import json
import pickle

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from arrow_tables import expected_rows, python, rows_of, write_arrow

import stoker

from support import run_python

CUBES = np.arange(24, dtype="float32").reshape(2, 2, 3, 2)
SHAPED = pa.struct({"data": pa.list_(pa.int16()), "shape": pa.list_(pa.int32(), 2)})


def field(type, name, details=""):
    return pa.field(
        "x", type, metadata={"ARROW:extension:name": name, "ARROW:extension:metadata": details}
    )


def write(path, values, field):
    table = pa.table({"x": values}, pa.schema([field]))
    write_arrow(path, table) if path.suffix == ".arrow" else pq.write_table(table, path)
    return path


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize(
    "extension_field",
    [
        field(pa.list_(pa.float32()), "ray.data.arrow_tensor", "[2, 3, 2]"),
        field(pa.large_list(pa.float32()), "ray.data.arrow_tensor_v2", "[2, 3, 2]"),
        field(pa.list_(pa.float32(), 12), "arrow.fixed_shape_tensor", '{"shape": [2, 3, 2]}'),
    ],
    ids=["v1", "v2", "arrow"],
)
def test_tensors_with_a_fixed_shape(extension_field, name, tmp_path):
    flat = CUBES.reshape(2, -1).tolist()
    data = stoker.open(write(tmp_path / name, flat, extension_field))
    assert data.features["x"] == stoker.Value("float32", (2, 3, 2))
    assert np.array_equal(data[[1, 0]]["x"], CUBES[::-1])
    nested = pa.field("x", pa.list_(pa.struct([extension_field])))
    data = stoker.open(write(tmp_path / f"in-{name}", [[{"x": flat[1]}], None], nested))
    assert python(data["x"]) == [[{"x": CUBES[1].tolist()}], None]


def test_files_from_ray_read_the_same_with_and_without_ray(tmp_path):
    """Each process also reads the index that the other one built."""
    pytest.importorskip("ray")
    read = f"""
import pickle, numpy as np, pyarrow as pa, pyarrow.parquet as pq, stoker
arrays = [np.arange(n * 6).reshape(n, 3, 2) for n in (1, 1, 2, 2, 1, 3)]
def check(folder):
    data = stoker.open({str(tmp_path)!r} + folder)
    assert [one.tolist() for one in data["x"]] == [one.tolist() for one in arrays]
    assert stoker.open({str(tmp_path)!r} + folder + "/1.parquet")["x"].shape == (2, 2, 3, 2)
"""
    write_files = f"""
import os
from ray.data.extensions import ArrowTensorArray
for folder in ("/a", "/b"):
    os.mkdir({str(tmp_path)!r} + folder)
    for n in range(3):
        table = pa.table({{"x": ArrowTensorArray.from_numpy(arrays[2 * n : 2 * n + 2])}})
        pq.write_table(table, {str(tmp_path)!r} + f"{{folder}}/{{n}}.parquet")
assert stoker.open(table)[1]["x"].shape == (3, 3, 2)
check("/a")
"""
    run_python(read + write_files)
    run_python(read + 'check("/a"); check("/b"); import ray.data.extensions; check("/b")')


def test_a_pickled_shape_is_read_and_never_run(tmp_path):
    def script(details):
        return f"""
import pyarrow as pa, pyarrow.parquet as pq, stoker
marks = {{"ARROW:extension:name": "ray.data.arrow_tensor_v2"}}
marks["ARROW:extension:metadata"] = {details!r}
path = {str(tmp_path)!r} + "/{len(details)}.parquet"
schema = pa.schema([pa.field("x", pa.large_list(pa.int8()), metadata=marks)])
pq.write_table(pa.table({{"x": [[0] * 600]}}, schema), path)
try:
    found.append(stoker.open(path)[0]["x"].shape)
except stoker.DataError as error:
    found.append("its shape cannot be read" in str(error))
"""

    # This needs its own process, because Ray parses this metadata itself once it is imported.
    pickles = pickle.dumps((300, 1, 2, 1)), pickle.dumps(range(600)), b"[2, -1]"
    ending = "assert found == [(300, 1, 2, 1), True, True], found"
    run_python("found = []" + "".join(map(script, pickles)) + ending)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_tensors_whose_shapes_vary(order, tmp_path):
    arrays = [np.arange(6).reshape(2, 3), np.arange(6).reshape(2, 3) + 1, np.zeros((0, 4), int)]
    rows = [{"data": array.ravel().tolist(), "shape": array.shape} for array in arrays]
    extension_field = field(
        SHAPED, "arrow.variable_shape_tensor", json.dumps({"permutation": order})
    )
    null_and_bad_rows = [None, {"data": [1], "shape": [2, 2]}, {"data": None, "shape": [1, 1]}]
    data = stoker.open(write(tmp_path / "a.arrow", rows + null_and_bad_rows, extension_field))
    arrays = [array.transpose(order) for array in arrays]
    assert np.array_equal(data[:2]["x"], np.stack(arrays[:2]))
    assert [array.shape for array in data[1:3]["x"]] == [array.shape for array in arrays[1:]]
    assert data[3]["x"] is None
    assert data.decode(x=stoker.Value("float32"))[0]["x"].dtype == np.float32
    assert data.with_format("torch")[1]["x"].tolist() == arrays[1].tolist()
    for row in (4, 5):
        with pytest.raises(stoker.DataError, match=f"row {row}.*do not fill its shape"):
            data[row]


def test_tensors_of_text(tmp_path):
    extension_field = field(pa.large_list(pa.string()), "ray.data.arrow_tensor_v2", "[2, 2]")
    data = stoker.open(write(tmp_path / "a.parquet", [[*"abcd"]], extension_field))
    assert data["x"] == [[["a", "b"], ["c", "d"]]]


def test_booleans_and_bfloat16_in_files(tmp_path):
    flags = stoker.open(write(tmp_path / "a.arrow", [0, 1, -7], field(pa.int8(), "arrow.bool8")))
    assert (flags["x"].dtype, flags["x"].tolist()) == (bool, [False, True, True])
    bfloat16_lists = pa.field("x", pa.list_(field(pa.binary(2), "lance.bfloat16")))
    data = stoker.open(
        write(tmp_path / "b.arrow", [[b"\x80\x3f", b"\x20\xc0"], None], bfloat16_lists)
    )
    assert (data[0]["x"].dtype, data[0]["x"].tolist()) == (ml_dtypes.bfloat16, [1, -2.5])
    vectors = bfloat16_lists.with_type(pa.list_(bfloat16_lists.type.value_field, 1))
    both = stoker.open([tmp_path / "b.arrow", write(tmp_path / "c.arrow", [[b"\0\x40"]], vectors)])
    assert pickle.loads(pickle.dumps(both))[2]["x"].tolist() == [2]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"])
def test_tensors_of_types_that_arrow_lacks(name):
    tensor = torch.tensor([[[1.5, -2], [0, 96]], [[0.25, 3], [4, 5]]]).to(getattr(torch, name))
    given = {
        "stacked": tensor,
        "flat": tensor[:, 0, 1],
        "rows": [*tensor],
        "ragged": [tensor[0], tensor[1, :1]],
        "lists": [tensor[0, 0], tensor[1, 0, :1]],
    }
    rows = [{key: values[n] for key, values in given.items()} for n in range(2)]
    for data in map(stoker.open, (given, rows, stoker.open(given)[:])):
        for view in (pickle.loads(pickle.dumps(data)), data.with_format("torch", keep_dtypes=True)):
            for key, values in view[[1, 0]].items():
                assert all(str(value.dtype).endswith(name) for value in values)
                assert [value.tolist() for value in values][::-1] == [
                    value.tolist() for value in given[key]
                ]


WORDS = pa.array(["b", None, "a", "a"])
LISTS = [["a"], None, ["b", None], ["c"]]
DICTIONARY = pa.dictionary(pa.int8(), pa.string(), True)
ENCODINGS = {
    "text": [
        *map(WORDS.cast, (pa.string(), pa.large_string(), pa.string_view(), DICTIONARY)),
        WORDS.dictionary_encode(),
        pc.run_end_encode(WORDS),
        pa.nulls(2),
    ],
    "lists": [
        *(pa.array(LISTS, new(pa.string())) for new in (pa.list_, pa.large_list, pa.list_view)),
        pa.array(LISTS, pa.list_(DICTIONARY)),
        pa.array([["a"], None, ["b"]], pa.list_(pa.string(), 1)),
        pa.array([[], None]),
    ],
    "numbers": [pa.array([1, 300]).dictionary_encode(), pa.array([2, None], pa.int8())],
    "structs": [
        pa.array([{"a": "x", "b": 1}, None], pa.struct({"a": DICTIONARY, "b": pa.int8()})),
        pa.array([{"b": 2**40, "a": None}, {"b": 1, "a": "y"}]),
    ],
    "maps": [
        pa.array([[("k", "v")], None], pa.map_(pa.string(), one))
        for one in (DICTIONARY, pa.string())
    ],
    "times": [pa.array([5], pa.timestamp("us", zone)) for zone in ("UTC", "+00:00", "Asia/Tokyo")],
}


@pytest.mark.parametrize("arrays", ENCODINGS.values(), ids=ENCODINGS)
def test_any_two_encodings_of_one_type_are_one_column(arrays, tmp_path):
    paths = [
        write_arrow(tmp_path / f"{n}.arrow", pa.table({"x": array}))
        for n, array in enumerate(arrays)
    ]
    rows = [
        expected_rows(
            pa.table({"x": array.to_pylist() if pa.types.is_run_end_encoded(array.type) else array})
        )
        for array in arrays
    ]
    orders = [[n, (n + 1) % len(arrays)] for n in range(len(arrays))]
    for order in [*orders, range(len(arrays))[::-1]]:
        data = stoker.open([paths[n] for n in order])
        assert rows_of(data[:]) == [row for n in order for row in rows[n]]


def test_types_that_would_change_a_value_are_refused(tmp_path):
    def both(name, *arrays):
        paths = [tmp_path / f"{name}{n}.arrow" for n in range(2)]
        return stoker.open(
            [write_arrow(p, pa.table({"x": a})) for p, a in zip(paths, arrays, strict=True)]
        )

    with pytest.raises(stoker.DataError, match="no type holds both"):
        both("a", pa.array([1], pa.decimal128(30, 4)), pa.array([1], pa.float32()))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(CUBES)
    with pytest.raises(stoker.DataError, match="plain values, and they hold tensors"):
        both("b", tensors, tensors.storage)
    # These files are not damaged, so on_error="skip" must not drop their rows.
    with pytest.raises(stoker.DataError, match=r"c0\.arrow stores 'x' as int64.*apart"):
        list(stoker.Loader(both("c", [2**53 + 1, 1], [0.5]), 3, on_error="skip"))
