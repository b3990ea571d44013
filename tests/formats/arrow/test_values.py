"""Every Arrow type, in every container, gives pyarrow's values."""

import csv
import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from arrow_tables import TYPES, expected_rows, python, random_table, rows_of, write_arrow
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker

from support import comparable, optional

CONTAINERS = ["memory", "parquet", "stream", "file", "zstd"]


def stored(table, container, folder, rows=4):
    if container == "memory":
        return stoker.open(pa.Table.from_batches(table.to_batches(rows), table.schema))
    if container == "parquet":
        pq.write_table(table, folder / "t.parquet", row_group_size=rows)
        return stoker.open(folder / "t.parquet")
    options = {"compression": "zstd"} if container == "zstd" else {}
    return stoker.open(write_arrow(folder / "t.arrow", table, rows, container != "file", **options))


@settings(max_examples=100)
@given(
    st.lists(TYPES, min_size=1, max_size=3),
    st.sampled_from(CONTAINERS),
    st.sampled_from([0.0, 0.3]),
    st.lists(st.integers(0, 12), max_size=9),
    st.integers(0, 99),
)
def test_random_rows_of_random_tables_match_pyarrow(
    tmp_path_factory, types, container, nulls, rows, seed
):
    table = random_table(types, 16, seed, nulls).slice(3)
    folder = tmp_path_factory.mktemp("table")
    data = stored(table, container, folder)
    expected = expected_rows(
        pq.read_table(folder / "t.parquet") if container == "parquet" else table
    )
    assert [python(row) for row in data] == expected
    assert rows_of(data[rows]) == [expected[row] for row in rows]
    assert python(data["c.0"]) == [row["c.0"] for row in expected]
    for batch in stoker.Loader(data, 2, shuffle=True):
        assert comparable(dict(batch)) == comparable(data[batch.ids])


def test_real_parquet_files(shared):
    paths = sorted([*shared.glob("parquet/*/*.parquet"), *shared.glob("huggingface/**/*.parquet")])
    assert len(paths) > 30
    for path in paths:
        expected = expected_rows(pq.read_table(path, coerce_int96_timestamp_unit="us"))
        if path.stem == "int96_from_spark":  # pyarrow misreads the last, far-future time.
            expected[-1]["a"] = 9089380393200000000
        data = stoker.open(path)
        assert [python(row) for row in data.select(slice(100))] == expected[:100], path
        assert rows_of(data[::-1]) == expected[::-1], path


def test_real_parquet_files_match_their_expected_text(shared):
    paths = list(shared.glob("parquet/encodings/*_expect.csv"))
    assert len(paths) == 2
    for path in paths:
        with path.open(newline="") as file:
            expected = list(csv.reader(file))[1:]
        data = stoker.open(str(path).replace("_expect.csv", ".parquet"))
        assert [["" if v is None else str(v) for v in row.values()] for row in data] == expected


def test_spark_timestamps_keep_their_range(shared):
    path = shared / "parquet/types/int96_from_spark.parquet"
    assert python(stoker.open(path)["a"]) == [
        *(1704141296123456, 1704070800000000, 253402225200000000, 1735599600000000),
        *(None, 9089380393200000000),
    ]
    with pytest.raises(stoker.DataError, match='int96="us"'):
        stoker.open(path, int96="ns")[0]


def test_int96_timestamps_do_not_lose_nanoseconds(tmp_path):
    table = pa.table({"t": pa.array([[1001], [-5]], pa.list_(pa.timestamp("ns")))})
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    with pytest.raises(stoker.DataError, match='int96="ns"'):
        stoker.open(tmp_path / "t.parquet")[0]
    assert python(stoker.open(tmp_path / "t.parquet", int96="ns")["t"]) == [[1001], [-5]]


@pytest.mark.parametrize("container", CONTAINERS)
class TestValuesStayExact:
    def test_a_large_integer_beside_a_null(self, container, tmp_path):
        data = stored(pa.table({"x": [2**53 + 1, None]}), container, tmp_path)
        for view in (data, data.with_format("torch")):
            first, second = view["x"]
            assert (first.item(), second) == (2**53 + 1, None)
        masked = data.decode(x=stoker.Value(mask=True))["x"]
        assert python(masked) == {"values": [2**53 + 1, 0], "mask": [True, False]}

    def test_a_huge_float(self, container, tmp_path):
        data = stored(pa.table({"x": [1e300]}), container, tmp_path)
        assert comparable(data["x"]) == ("float64", (1,), [1e300])
        assert data.with_format("torch", keep_dtypes=True)["x"].tolist() == [1e300]
        with pytest.raises(stoker.DataError, match="keep_dtypes"):
            data.with_format("torch")["x"]

    def test_words_that_look_like_nulls_or_numbers(self, container, tmp_path):
        words = ["null", "NA", "007", "", None]
        assert stored(pa.table({"x": words}), container, tmp_path)["x"] == words


@pytest.mark.parametrize("container", ["memory", "parquet", "stream"])
def test_dates_times_decimals_and_dictionaries(container, tmp_path):
    price = decimal.Decimal("12345678901234567890.10")
    table = pa.table(
        {
            "day": [datetime.date(1, 1, 1)],
            "moment": pa.array([2**62 + 1], pa.timestamp("ns", "Europe/Oslo")),
            "clock": [datetime.time(0, 0, 2)],
            "price": [price],
            "kind": pa.array(["b"]).dictionary_encode(),
        }
    )
    data = stored(table, container, tmp_path)
    assert data[0] == {
        "day": np.datetime64("0001-01-01"),
        "moment": np.datetime64(2**62 + 1, "ns"),
        "clock": np.timedelta64(2, "s"),
        "price": price,
        "kind": "b",
    }
    assert data.features["moment"].zone == "Europe/Oslo"
    tensors = data.with_format("torch", dtype=torch.float16)[:]
    assert comparable(tensors["moment"]) == ("torch.int64", (1,), [2**62 + 1])
    assert (tensors["day"].item(), tensors["price"]) == (-719162, [price])
    assert data.decode(price=stoker.Value())["price"].tolist() == [float(price)]


def test_less_common_array_layouts():
    lists = [[1, 2], None, [], [3]]
    table = pa.table(
        {
            "view": pa.array(["a" * 20, None, "", "b"], pa.string_view()),
            "list_view": pa.array(lists, pa.list_view(pa.int8())),
            "runs": pa.RunEndEncodedArray.from_arrays([2, 4], ["x", None]),
            "null_entry": pa.DictionaryArray.from_arrays([1, 0, None, 0], [7, None]),
            "empty": pa.array([{}, {}, None, {}], pa.struct([])),
            "half": np.arange(4, dtype=np.float16),
            "either": pa.UnionArray.from_sparse(
                pa.array([0, 1, 1, 0], pa.int8()), [pa.array([1, 2, 3, 4]), pa.array(list("abcd"))]
            ),
        }
    ).slice(1)
    assert rows_of(stoker.open(table)[[2, 0, 1]]) == [table.to_pylist()[i] for i in (2, 0, 1)]


@pytest.mark.parametrize("container", ["memory", "parquet", "stream"])
def test_tensor_columns(container, tmp_path):
    values = np.arange(5 * 24, dtype=np.int16).reshape(5, 2, 3, 4)
    storage = pa.FixedSizeListArray.from_arrays(values.ravel(), 24)
    for order in ([0, 1, 2], [2, 0, 1]):
        type = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], permutation=order)
        table = pa.table({"x": type.wrap_array(storage)})
        array = values.transpose(0, *(axis + 1 for axis in order))
        folder = tmp_path / str(array.shape[1])
        folder.mkdir()
        data = stored(table, container, folder, rows=2)
        assert data.features["x"] == stoker.Value("int16", array.shape[1:])
        assert comparable(data[[4, 1]]["x"]) == comparable(array[[4, 1]])


def test_tables_in_memory():
    expected = {"x": [1, 2], "y": [0.5, "NaN"], "s": ["a", None]}
    plain_dict = {"x": [1, 2], "y": [0.5, np.nan], "s": ["a", None]}
    rows = [{"x": 1, "y": 0.5, "s": "a"}, {"x": 2, "y": np.nan}]
    arrays = {**plain_dict, "x": torch.tensor([1, 2]), "y": np.array([0.5, np.nan], ">f8")}
    frames = pd.DataFrame(plain_dict, index=[9, 4]), pd.DataFrame(plain_dict).set_index("x")
    for table in (
        plain_dict,
        rows,
        arrays,
        *frames,
        pa.record_batch(plain_dict),
    ):
        assert python(pickle.loads(pickle.dumps(stoker.open(table)))[:]) == expected


def test_frames_of_polars():
    pl = optional("polars")
    values = {"x": [1, 2], "y": [0.5, 1.5], "s": ["a", None]}
    assert python(pickle.loads(pickle.dumps(stoker.open(pl.DataFrame(values))))[:]) == values
    with pytest.raises(stoker.StokerError, match="no random access"):
        stoker.open(pl.LazyFrame(values))


def test_arrays_of_any_shape_in_a_dict():
    images = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    data = stoker.open({"a": images, "b": list(images), "c": [np.ones(1), np.ones(2)]})
    assert comparable(data["a"]) == comparable(data["b"]) == comparable(images)
    assert python(data["c"]) == [[1.0], [1.0, 1.0]]
    data["a"][:] = 0
    assert comparable(data["a"]) == comparable(np.arange(24, dtype=np.uint8).reshape(2, 3, 4))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"a": [1], "b": [1, 2]}, "length"),
        ({"a": [1, "x"]}, "column 'a'"),
        ({"train": "train.csv"}, "one value a row"),
        (pa.table([[1], [2]], ["a", "a"]), "2 columns named 'a'"),
    ],
)
def test_tables_that_are_refused(table, message):
    with pytest.raises(stoker.StokerError, match=message):
        stoker.open(table)


def test_a_state_is_refused_for_another_table_in_memory():
    table = pa.table({"x": [[i] for i in range(9)], "s": list("abcdefghi")})
    state = stoker.Loader(stoker.open(table), 2).state_dict()
    stoker.Loader(stoker.open(pa.Table.from_batches(table.to_batches(2))), 2).load_state_dict(state)
    with pytest.raises(stoker.StateError):
        stoker.Loader(stoker.open(table.take(np.arange(9)[::-1])), 2).load_state_dict(state)
