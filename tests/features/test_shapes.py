"""`Value(shape=...)` on every form that a column of numbers takes."""

import numpy as np
import pyarrow as pa
import pytest

import stoker
from stoker.errors import OptionError

FLAT = np.arange(12).reshape(2, 6)
FORMS = {
    "list": lambda: stoker.open({"x": FLAT.tolist()}),
    "fixed": lambda: stoker.open({"x": pa.array(FLAT.tolist(), pa.list_(pa.int64(), 6))}),
    "tensor": lambda: stoker.open({"x": FLAT}),
    "nested": lambda: stoker.open({"x": FLAT.reshape(2, 1, 2, 1, 3).tolist()}),
    "text": lambda: stoker.open({"x": FLAT.astype(str).tolist()}),
    "mapped": lambda: stoker.open({"x": FLAT}).map(lambda row: {"x": row["x"].tolist()}),
}


def decoded(rows, *arguments, **options):
    return stoker.open({"x": rows}).decode(x=stoker.Value(*arguments, **options))


def good_rows(data):
    return [
        batch["x"][0].tolist()
        for batch in stoker.Loader(data, 1, on_error="skip")
        if batch.valid[0]
    ]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(2, 3), (6,), 6, (None, 2), (3, -1), (None,), (1, 2, 3)])
def test_each_row_takes_the_shape(form, shape):
    data = FORMS[form]().decode(x=stoker.Value("float32", shape))
    expected = FLAT.reshape(2, *(size or -1 for size in np.ravel(shape)))
    assert data[:]["x"].dtype == np.float32 and data[:]["x"].tolist() == expected.tolist()
    assert data[1]["x"].tolist() == expected[1].tolist()
    assert len(data[:0]["x"]) == 0


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(2, 2), (None, 4), (4, None)])
def test_a_shape_that_does_not_fit_is_an_error(form, shape):
    with pytest.raises(stoker.StokerError, match="6 numbers do not fill the shape"):
        FORMS[form]().decode(x=stoker.Value("float32", shape))[0]


def test_only_rows_of_the_wrong_shape_are_bad():
    rows = [[1, 2], [3], [4, None], [], [5, 6, 7, 8]]
    assert good_rows(decoded(rows, shape=(2,))) == [[1, 2]]
    assert good_rows(decoded(rows, shape=(None, 2))) == [[[1, 2]], [], [[5, 6], [7, 8]]]
    assert good_rows(decoded(rows, shape=(2, None))) == [[[1], [2]], [[], []], [[5, 6], [7, 8]]]
    assert good_rows(decoded(rows, shape=(2,), fill=0)) == [[1, 2], [4, 0]]
    square = [[1, 2], [3, 4]]
    nested = [[[1], [2, 3, 4]], square, [[1, 2, 3, 4]], [[1, 2], None]]
    assert (
        good_rows(decoded(nested, shape=(2, 2)))
        == good_rows(decoded(nested, shape=(None, 2)))
        == [square]
    )


def test_null_rows_and_the_shapes_of_items():
    assert decoded([[1, 2], None], shape=(2, 1), fill=9)["x"].tolist() == [[[1], [2]], [[9], [9]]]
    items = stoker.Sequence(stoker.Value(shape=(2, 1)))
    assert stoker.open({"x": [[[1, 2]] * 3]}).decode(x=items)[0]["x"].shape == (3, 2, 1)
    for rows, message in (([1, 2], "do not fill"), ([["a", "b"]], "needs numbers")):
        with pytest.raises(OptionError, match=message):
            decoded(rows, shape=(2,))[0]


def test_the_stored_shape_is_not_enforced_after_map():
    data = stoker.open({"x": FLAT}).map(lambda row: {"x": row["x"][:4]})
    assert data.decode(x=stoker.Value("float32"))[:]["x"].tolist() == FLAT[:, :4].tolist()
    assert data.stack("y", ["x"])[:]["y"].tolist() == FLAT[:, :4].tolist()


@pytest.mark.parametrize(("type", "fill"), [(pa.int64(), 0.5), (pa.uint8(), -1)])
def test_a_fill_that_the_items_cannot_hold_is_refused(type, fill):
    rows = pa.array([[1, None]], pa.list_(type))
    with pytest.raises(OptionError, match=f"fill={fill} does not fit {type}"):
        decoded(rows, shape=(2,), fill=fill)[0]
