"""`Dataset.stack`."""

import pickle

import numpy as np
import pytest

import stoker
from stoker.dataset.ops.stack import Stack
from stoker.errors import DataError, FieldError, OptionError

from support import comparable

COLUMNS = {
    "t": ["p", "q", "r"],
    "a": [1, 2, 300],
    "b": [0.5, 1.5, 2.5],
    "gap": [1, None, 3],
    "huge": [1.0, 2.0, 1e300],
}


@pytest.fixture(params=["csv", "memory", "mapped"])
def data(request, tmp_path):
    if request.param == "memory":
        return stoker.open(COLUMNS)
    rows = [COLUMNS, *zip(*COLUMNS.values(), strict=True)]
    lines = [",".join("" if cell is None else str(cell) for cell in row) for row in rows]
    (tmp_path / "a.csv").write_text("\n".join(lines))
    data = stoker.open(tmp_path / "a.csv")
    return data if request.param == "csv" else data.map(dict)


def test_columns_become_one_matrix_in_their_place(data):
    stacked = pickle.loads(pickle.dumps(data.stack("x", ["b", "a"])))
    assert list(stacked.features) == list(stacked[0]) == ["t", "x", "gap", "huge"]
    matrix = stacked[[2, 0]]["x"]
    assert comparable(matrix) == ("float32", (2, 2), [[2.5, 300], [0.5, 1]])
    assert matrix.flags.c_contiguous
    assert stacked["t"] == COLUMNS["t"]
    assert len(stacked[:0]["x"]) == 0
    with pytest.raises(FieldError, match="'a'"):
        stacked["a"]


def test_stack_composes_with_other_views(data):
    view = data.select([2, 1]).rename_columns({"a": "c"}).select_columns(["c", "b", "huge"])
    stacked_twice = view.stack("c", ["c", "b"], "float64").stack("all", ["huge", "c"], "float64")
    assert comparable(stacked_twice[:]) == {
        "all": ("float64", (2, 3), [[1e300, 300, 2.5], [2, 2, 1.5]])
    }
    as_float16 = view.stack("x", ["b"]).decode(x=stoker.Value("float16"))
    assert as_float16["x"].dtype == np.float16
    assert data.decode(a=lambda a: a + 1).stack("x", ["a"], "int16")[0]["x"].tolist() == [2]


def test_a_null_is_a_bad_row_unless_it_is_filled(data):
    with pytest.raises(DataError, match=r"field 'gap': a null .*fill="):
        data.stack("x", ["a", "gap"])[1]
    (batch,) = stoker.Loader(data.stack("x", ["a", "gap"]), 3, on_error="skip")
    assert (batch["x"].tolist(), batch["t"]) == ([[1, 1], [300, 3]], ["p", "r"])
    assert data.stack("x", ["a", "gap"], "int32", fill=-1)["x"][1].tolist() == [2, -1]
    assert np.isnan(data.stack("x", ["gap"], fill=np.nan)[1]["x"]).all()
    filled = data.decode(gap=stoker.Value("int64", fill=7)).stack("x", ["gap"])
    assert filled["x"].tolist() == [[1], [7], [3]]


@pytest.mark.parametrize(("column", "dtype"), [("huge", "float32"), ("a", "int8"), ("b", "int64")])
def test_a_value_that_does_not_fit_the_dtype_is_a_bad_row(data, column, dtype):
    with pytest.raises(DataError, match=f"field '{column}'.*does not fit {dtype}"):
        data.stack("x", [column], dtype)[2]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("x", ["t"]), {}, "'t'.* cannot be stacked"),
        (("x", ["nothing"]), {}, "Unknown field 'nothing'"),
        (("x", []), {}, "at least one"),
        (("t", ["a"]), {}, "already"),
        (("x", ["a"], "str"), {}, "dtype of numbers"),
        (("x", ["a"], "uint8"), {"fill": -1}, "does not fit uint8"),
    ],
)
def test_bad_arguments(data, arguments, options, message):
    with pytest.raises((OptionError, FieldError), match=message):
        data.stack(*arguments, **options)[:]


def test_csv_numbers_are_parsed_straight_into_the_matrix(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("a,b,c,d\n1,2.5,3,4\n5,6,7,8\n")
    data = stoker.open(tmp_path / "a.csv").select([1]).rename_columns({"a": "z"})
    data = data.stack("x", ["b", "z"]).stack("ids", ["c", "d"], "int32")
    monkeypatch.setattr(Stack, "fetch", None)
    assert comparable(data[:]) == {
        "x": ("float32", (1, 2), [[6, 5]]),
        "ids": ("int32", (1, 2), [[7, 8]]),
    }
    assert data.features["x"] == stoker.Value("float32", (2,))


def test_a_null_list_fills_as_many_columns_as_other_lists_in_any_batch():
    data = stoker.open({"list": [None, None, [1.0, 2.0, 3.0]], "n": [4, 5, 6]})
    data = data.stack("x", ["list", "n"], fill=-1)
    expected = [[-1, -1, -1, 4], [-1, -1, -1, 5], [1, 2, 3, 6]]
    assert [data[row]["x"].tolist() for row in range(3)] == data["x"].tolist() == expected
