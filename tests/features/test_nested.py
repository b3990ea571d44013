"""`stoker.Sequence` and `stoker.Struct`: their batch layouts and nulls."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from arrow_tables import python
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import Sequence, Struct, Value

from support import comparable

LISTS = st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=8)


def lists(values, **options):
    data = stoker.open({"x": pa.array(values, pa.list_(pa.int32()))})
    return data.decode(x=Sequence(**options))


@given(LISTS)
def test_the_three_layouts_hold_the_same_values(values):
    lengths = [len(row) for row in values]
    listed = lists(values)["x"]
    assert isinstance(listed, np.ndarray) == (len(set(lengths)) == 1)
    assert [comparable(row) for row in listed] == [("int32", (len(row),), row) for row in values]
    assert python(lists(values, layout="padded", pad=-1)["x"]) == {
        "values": [row + [-1] * (max(lengths) - len(row)) for row in values],
        "lengths": lengths,
    }
    assert python(lists(values, layout="offsets")["x"]) == {
        "values": [item for row in values for item in row],
        "offsets": np.cumsum([0, *lengths]).tolist(),
    }


@given(LISTS, st.sampled_from(["list", "padded", "offsets"]), st.sampled_from(["numpy", "torch"]))
def test_loader_batches_equal_indexing_by_their_ids(values, layout, format):
    data = lists(values * 5, layout=layout).with_format(format)
    for batch in stoker.Loader(data, 2):
        assert comparable(dict(batch)) == comparable(data[batch.ids])


def test_padding_to_a_fixed_length():
    data = lists([[1], [1, 2, 3, 4], []], layout="padded", length=3)
    with pytest.raises(stoker.DataError, match="row 1, field 'x': longer than length=3"):
        data[:]
    (batch,) = stoker.Loader(data, 3, on_error="skip")
    assert batch["x"]["values"].tolist() == [[1, 0, 0], [0, 0, 0]]
    with pytest.raises(ValueError, match=r"pad=0\.5 does not fit int32"):
        lists([[1]], layout="padded", pad=0.5)[:]


def test_lengths_keep_their_dtype():
    batch = lists([[1], []], layout="padded").with_format("torch", dtype=torch.float16)["x"]
    assert (batch["values"].dtype, batch["lengths"].dtype) == (torch.float16, torch.int64)


def test_null_rows_and_null_items():
    values = [[1, None], None, []]
    assert python(lists(values)["x"]) == values
    with pytest.raises(ValueError, match="mask=True"):
        lists(values, layout="offsets")["x"]
    with pytest.raises(ValueError, match="or a fill"):
        lists(values, layout="padded", mask=True)["x"]
    data = lists(values, feature=Value(fill=7), layout="padded", mask=True)
    assert python(data["x"]) == {
        "values": [[1, 7], [0, 0], [0, 0]],
        "lengths": [2, 0, 0],
        "mask": [True, False, True],
    }
    assert comparable(data[1:2]["x"]["values"]) == ("int32", (1, 0), [[]])


def test_lists_of_dicts_pad_into_a_dict():
    boxes = [[{"area": 1.5, "crowd": True}], []]
    data = stoker.open({"x": boxes})
    assert python(data["x"]) == boxes
    padded = data.decode(x=Sequence(layout="padded", pad=-1)).with_format("torch")["x"]
    assert padded["values"]["area"].tolist() == [[1.5], [-1]]
    assert padded["values"]["crowd"].tolist() == [[True], [False]]


def test_dicts_as_records_or_as_columns():
    values = [{"n": 1, "s": "a"}, None, {"n": None, "s": "b"}]
    data = stoker.open({"x": values})
    assert data["x"] == values
    by_column = data.decode(x=Struct()).decode(x={"n": Value(fill=0)})
    assert python(by_column["x"]) == {"n": [1, 0, 0], "s": ["a", None, "b"]}
    with pytest.raises(KeyError, match="Valid: n, s"):
        data.decode(x={"m": Value()})


def test_a_layout_applies_to_lists_from_a_map_function():
    data = stoker.open({"n": [2, 0, 1]}).map(lambda row: {"x": list(range(row["n"]))})
    padded = data.decode(x=Sequence(layout="padded", pad=9))["x"]
    assert comparable(padded["values"]) == ("int64", (3, 2), [[0, 1], [9, 9], [0, 9]])


@pytest.mark.parametrize("values", [[1, 2], ["ab", "cd"]])
@pytest.mark.parametrize("feature", [stoker.Sequence(), stoker.Struct({"a": stoker.Raw()})])
def test_a_feature_that_does_not_suit_the_field_is_refused(values, feature):
    with pytest.raises(stoker.errors.OptionError, match="does not hold"):
        stoker.open({"x": values}).decode(x=feature)[:]
