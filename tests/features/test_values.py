"""`stoker.Value`: casts, parsing and nulls. Also serialized arrays."""

import gzip
import io

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from arrow_tables import python

import stoker
from stoker import Value
from stoker.errors import OptionError
from stoker.features import serialized
from stoker.features.serialized import Serialized

from support import comparable, write_tar


def column(values, type=None, **options):
    return stoker.open({"x": pa.array(values, type)}).decode(x=Value(**options))


def test_nulls_stay_visible_unless_filled_or_masked():
    values = [3, None, 5]
    assert column(values)["x"] == values
    assert comparable(column(values, pa.int8(), fill=-1)["x"]) == ("int8", (3,), [3, -1, 5])
    assert python(column(values, dtype="float32", fill=np.nan)["x"]) == [3, "NaN", 5]
    assert column(values, fill=-1)[1] == {"x": -1}
    masked = column(values, fill=9, mask=True)
    assert python(masked["x"]) == {"values": [3, 9, 5], "mask": [True, False, True]}
    assert masked[1]["x"] == {"values": 9, "mask": False}


@pytest.mark.parametrize("format", ["numpy", "torch", "jax"])
def test_masked_batches_have_the_same_dtypes_with_or_without_nulls(format):
    data = column([1, 2, None, None, 3, None], pa.int16(), mask=True).with_format(format)
    batches = [batch["x"] for batch in stoker.Loader(data, 2)]
    assert [batch["mask"].tolist() for batch in batches] == [[1, 1], [0, 0], [1, 0]]
    assert len({(batch["values"].dtype, batch["mask"].dtype) for batch in batches}) == 1


def test_a_column_of_only_nulls():
    assert comparable(column([None, None], dtype="int8", fill=7)["x"]) == ("int8", (2,), [7, 7])


def test_times_can_be_filled():
    filled = column([1, None], pa.date32(), fill="NaT")["x"]
    assert filled.astype(str).tolist() == ["1970-01-02", "NaT"]


@pytest.mark.parametrize(("type", "fill"), [("uint8", -1), ("int64", 0.5), ("int64", np.nan)])
def test_a_fill_must_fit(type, fill):
    with pytest.raises(ValueError, match=f"does not fit {type}"):
        column([1, None], type, fill=fill)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (pa.array([1, 300]), "uint8"),
        (pa.array([1, -1]), "uint64"),
        (pa.array([1, 2**63], pa.uint64()), "int64"),
        (pa.array([1.0, 1.5]), "int32"),
        (pa.array([1.0, np.nan]), "int32"),
        (pa.array([1.0, 1e300]), "float32"),
        (pa.array([1000, 1500], pa.timestamp("ms")), "datetime64[s]"),
        (pa.array(["1", "one"]), "int64"),
        (pa.array(["1", "1e39"]), "float32"),
        (pa.array(["1970-01-02", "1970-01-02T12:30"]), "datetime64[D]"),
        (pa.array(["1970-01-02", ""]), "datetime64[D]"),
        (pa.array(["1970-01-01T00:00:00.000000001", "3000-01-01"]), "datetime64[ns]"),
        (pa.array(["TRUE", "maybe"]), "bool"),
    ],
)
def test_a_value_that_does_not_fit_is_a_bad_sample(values, dtype):
    data = column(values, dtype=dtype)
    with pytest.raises(stoker.DataError, match=f"row 1, field 'x'.* {dtype[:4]}"):
        data[:]
    (batch,) = stoker.Loader(data, 2, on_error="skip")
    assert batch["x"].dtype == dtype
    assert python(batch["x"]) == [1]


def test_a_null_inside_a_tensor_is_a_bad_sample():
    storage = pa.array([[1, 2], [3, None]], pa.list_(pa.int8(), 2))
    data = stoker.open({"x": pa.fixed_shape_tensor(pa.int8(), [2, 1]).wrap_array(storage)})
    assert data[0]["x"].tolist() == [[1], [2]]
    with pytest.raises(stoker.DataError, match=r"row 1.*stoker\.Sequence"):
        data[:]
    assert python(data.decode(x=stoker.Sequence())[1]["x"]) == [3, None]


def test_an_unknown_dtype_is_refused():
    with pytest.raises(ValueError, match="not a NumPy dtype"):
        Value("double precision")


def test_a_cast_does_not_depend_on_the_other_rows():
    rows = [np.arange(2), np.arange(3), np.array([0.5]), 7, 2.0]
    data = stoker.open({"i": range(5)}).map(lambda row: {"x": rows[row["i"]]})
    data = data.decode(x=Value("int8"))
    assert comparable(data[:2]["x"]) == [("int8", (2,), [0, 1]), ("int8", (3,), [0, 1, 2])]
    assert comparable(data[3:]["x"]) == ("int8", (2,), [7, 2])
    with pytest.raises(stoker.DataError, match=r"row 2.*0\.5 does not fit int8"):
        data[:]


def test_a_masked_array_has_nulls():
    assert stoker.open({"x": np.ma.array([1, 2, 3], mask=[0, 1, 0])})["x"] == [1, None, 3]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([2**24, 2**24 + 1], "float32"),
        ([-(2**60), 2**63 - 1], "float64"),
        (np.array([2**63, 2**64 - 1], "uint64"), "float64"),
        ([2048, 2049], "float16"),
        ([2048, 70_000], "float16"),
        ([512, 50_257], "bfloat16"),
        ([0.5, 1e39], "bfloat16"),
        ([0.5, 1000.0], "float8_e4m3fn"),
        (["0.5", "1e39"], "bfloat16"),
        (np.array([1 + 0j, 1 + 1j]), "float32"),
        (["2024-01-31", "20240131"], "datetime64[D]"),
    ],
)
def test_a_cast_keeps_integers_exact_and_never_overflows(values, dtype):
    data = stoker.open({"x": values}).decode(x=Value(dtype))
    assert data[:1]["x"].dtype == dtype
    assert data[0]["x"] == np.array(values[:1]).real.astype(float if "bf" in dtype else dtype)[0]
    with pytest.raises(stoker.DataError, match=r"row 1, field 'x'"):
        data[:]


def test_a_fill_that_overflows_is_refused():
    with pytest.raises(OptionError, match="does not fit float16"):
        Value("float16", fill=1e6)


def test_bfloat16_in_npy_and_npz_files():
    def saved(save, array):
        save(buffer := io.BytesIO(), array)
        return stoker.open({"x": [buffer.getvalue()]})

    array = np.array([[1.5, -2e30]], ml_dtypes.bfloat16)
    npy_data = saved(np.save, array).decode(x=Serialized("npy"))
    for decoded in (
        npy_data[0]["x"],
        saved(np.savez, array).decode(x=Serialized("npz"))[0]["x"]["arr_0"],
    ):
        assert (decoded.dtype, decoded.tolist()) == (array.dtype, array.tolist())
    assert saved(np.save, array.view("V2")).decode(x=Serialized("npy"))[0]["x"].dtype == "V2"
    with pytest.raises(stoker.DataError, match="float8 type that the file does not name"):
        saved(np.save, array.astype(ml_dtypes.float8_e4m3fn)).decode(x=Serialized("npy"))[0]


@pytest.mark.parametrize("encoding", ["npy", "msgpack"])
def test_a_bug_in_a_library_is_not_bad_data(encoding, monkeypatch):
    def broken(data):
        raise TypeError("an unexpected keyword")

    data = stoker.open({"x": [b"\x81\x90\x00"]}).decode(x=Serialized(encoding))
    with pytest.raises(stoker.DataError, match="row 0"):
        data[0]
    monkeypatch.setitem(serialized._LOADERS, encoding, broken)
    with pytest.raises(TypeError, match="unexpected keyword"):
        list(stoker.Loader(data, 1, on_error="skip"))


def test_fill_and_mask_apply_to_a_gzipped_field(tmp_path):
    members = {"a.n.cls.gz": gzip.compress(b"3"), "a.txt": b"", "b.txt": b""}
    data = stoker.open(write_tar(tmp_path / "a.tar", members))
    filled = data.decode({"n.cls.gz": Value("int64", fill=-1)})
    assert comparable(filled["n.cls.gz"]) == ("int64", (2,), [3, -1])
    assert filled[1]["n.cls.gz"] == -1
    masked = data.decode({"n.cls.gz": Value("int64", mask=True)})
    assert python(masked["n.cls.gz"]) == {"values": [3, 0], "mask": [True, False]}
