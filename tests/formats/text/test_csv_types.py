import io
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.columns import Blobs
from stoker.errors import DataError
from stoker.formats.text import cells
from stoker.formats.text.dialect import Dialect
from stoker.formats.text.rows import read_rows

from support import values_of


def column(opened, texts, **options):
    return opened("a.csv", "x,n\n" + "".join(f"{text},0\n" for text in texts), **options)


@pytest.mark.parametrize(
    ("texts", "dtype", "values"),
    [
        (["1", "-2", "+3"], "int64", [1, -2, 3]),
        ([2**53 + 1, "", "NA"], "int64", [2**53 + 1, None, None]),
        ([-(2**63), 2**63 - 1], "int64", [-(2**63), 2**63 - 1]),
        ([2**64 - 1, 0], "uint64", [2**64 - 1, 0]),
        ([2**64, 0], None, [str(2**64), "0"]),
        ([2**63, -1], None, [str(2**63), "-1"]),
        (["1", ".5", "2.", "1e300", "-inf"], "float64", [1, 0.5, 2, 1e300, -np.inf]),
        (["null", "NA", "", "word"], None, ["null", "NA", "", "word"]),
        (["null", "NA"], None, ["null", "NA"]),
        (["007", "12"], None, ["007", "12"]),
        (["00.12345678901234567"], None, ["00.12345678901234567"]),
        (["-0.12345678901234568", "1.5e-05"], "float64", [-0.12345678901234568, 1.5e-05]),
        (["1.2.3", "10.0.0.1"], None, ["1.2.3", "10.0.0.1"]),
        (["TRUE", "false", ""], "bool", [True, False, None]),
        (["2024-02-29", "1900/03/01"], "datetime64[D]", [date(2024, 2, 29), date(1900, 3, 1)]),
        (
            ["2024-01-31", "1969-12-31 23:59:59.5"],
            "datetime64[us]",
            [datetime(2024, 1, 31), datetime(1969, 12, 31, 23, 59, 59, 500_000)],
        ),
        (["1970-01-01T01:00:00.000000001+01:00"], "datetime64[ns]", [1]),
    ],
)
def test_inferred_types_keep_every_value_exact(opened, texts, dtype, values):
    data = column(opened, texts)
    assert getattr(data.features["x"], "dtype", None) == dtype
    assert values_of(data)["x"] == values


def test_the_last_cell_of_a_long_file_affects_the_type(opened):
    data = column(opened, ["123456789"] * 200_000 + ["0.5"])
    assert data[[0, -1]]["x"].tolist() == [123456789.0, 0.5]
    assert data[0]["x"].dtype == np.float64


def test_a_few_mismatched_cells_are_bad_rows_not_a_text_column(opened, caplog):
    texts = [*range(50), "#DIV/0!", *range(50), "12x"]
    data = column(opened, texts)
    assert "line 52, field 'x': '#DIV/0!'" in caplog.text and "2 such bad" in caplog.text
    with pytest.raises(DataError, match=r"line 103, field 'x'.*types="):
        data[-1]
    assert data.select_columns("n")[-1] == {"n": 0}
    assert column(opened, texts, types={"x": "string"})[-1]["x"] == "12x"


@pytest.mark.parametrize(
    ("texts", "warning"),
    [
        ([*range(20), *"abcde"], "5 cell(s) such as 'a' make the column text"),
        ([*range(20), "05"], "1 cell(s) such as '05' make the column text"),
        ([1, 10**30], "do not fit 64 bits"),
        (["2024-01-31 10:00", "2024-01-31 10:00Z"], "only some of its times have a zone"),
        (["$5", "$6"], "'$5' has a unit"),
    ],
)
def test_an_uncertain_type_gives_a_warning_unless_types_is_passed(opened, caplog, texts, warning):
    column(opened, texts, types={"x": "string"})
    assert not caplog.text
    column(opened, texts)
    assert warning in caplog.text


def test_a_whole_number_that_float64_would_round_is_refused(opened):
    with pytest.raises(DataError, match=r"line 3, field 'x'.*'9007199254740993'.*types="):
        column(opened, [0.5, 2**53 + 1])
    assert column(opened, [0.5, 2**53 + 1], types={"x": "float64"})[1]["x"] == 2**53
    assert column(opened, [0.5, 10**16, 10**30])["x"].tolist() == [0.5, 1e16, 1e30]


def test_nulls_can_be_filled_and_large_floats_kept(opened):
    data = column(opened, ["1e300", ""]).decode(x=stoker.Value(fill=0.0))
    assert data["x"].tolist() == [1e300, 0.0]


def parsed(texts, dtype):
    (result,), errors = cells.parse(Blobs.of(texts), Dialect(), 1, [cells.Target(dtype, [0])])
    assert not errors
    return result.values[:, 0]


def nearest_float32(text):
    exact, guess = Fraction(text), np.float32(float(text))
    candidates = [guess, *(np.nextafter(guess, np.float32(side)) for side in (-np.inf, np.inf))]
    return min(candidates, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.uint32) & 1))


def test_floats_are_correctly_rounded():
    random = np.random.default_rng(0)
    texts = []
    for value in (random.normal(size=1500) * 10.0 ** random.integers(-3, 9, 1500)).astype("f4"):
        halfway = (Decimal(float(value)) + Decimal(float(np.nextafter(value, 2 * value)))) / 2
        texts += [str(value), *(f"{Decimal(f'{halfway:.{size}e}'):f}" for size in (13, 14, 15, 25))]
    assert parsed(texts, "float64").tolist() == [float(text) for text in texts]
    expected = np.array([nearest_float32(text) for text in texts])
    assert (expected != np.array([float(text) for text in texts], "f4")).any()
    assert parsed(texts, "float32").tobytes() == expected.tobytes()


@given(st.lists(st.from_regex(r"-?([0-9]{1,18}\.?|[0-9]{0,9}\.[0-9]{1,12})", fullmatch=True)))
def test_any_decimal_reads_as_in_python(texts):
    assert parsed(texts, "float64").tobytes() == np.array([*map(float, texts)]).tobytes()


@given(st.lists(st.datetimes()))
def test_any_time_reads_as_in_numpy(times):
    assert parsed([time.isoformat() for time in times], "datetime64[us]").tolist() == times


def test_a_stream_is_parsed_as_it_arrives():
    stream, dialect = io.BytesIO(b"1,2\r\n3,x\r\n5,6"), Dialect(quoted_newlines=False)
    seen = []
    for chunk in read_rows(lambda size: stream.read(2), dialect, "pipe"):
        (result,), errors = cells.parse(chunk.rows, dialect, 2, [cells.Target("int8", [1, 0])])
        seen.append((stream.tell(), chunk.lines.tolist(), result.values.tolist(), errors))
    assert seen == [
        (6, [1], [[2, 1]], []),
        (10, [2], [[0, 3]], [(0, 1, "Syntax", "x")]),
        (13, [3], [[6, 5]], []),
    ]
