import random
from datetime import date, datetime, timedelta

import pytest

import stoker
from stoker.errors import DataError

from support import values_of


def table(opened, delimiter, texts, **options):
    """Opens a CSV file whose columns are each given as a string, with bars between the cells."""
    rows = zip(*(column.split("|") for column in texts), strict=True)
    lines = [delimiter.join(["id", *"xyz"[: len(texts)]])]
    lines += [
        delimiter.join([str(n), *(f'"{cell}"' for cell in row)]) for n, row in enumerate(rows)
    ]
    return opened("a.csv", "\n".join(lines), **options)


@pytest.mark.parametrize(
    ("delimiter", "columns", "expected"),
    [
        (",", ["950|12,750"], [950, 12750]),
        (",", ["1,20,300|-1,000.5"], [120300.0, -1000.5]),
        (",", ["1'200|9 007 199 254 740 993"], [1200, 2**53 + 1]),
        (",", ["0,05|1,234"], [0.05, 1.234]),
        ("\t", ["1,234|5", "0.5|1"], [1234, 5]),
        ("\t", ["1.234|5"], [1.234, 5.0]),
        (";", ["1,234|2,5|1,5E-3|"], [1.234, 2.5, 0.0015, None]),
        (";", ["1.200|15", "0,5|1"], [1200, 15]),
        (";", ["1.200|15", "0.5|1"], [1.2, 15.0]),
        (";", ["1.5|2", "0,5|1"], [1.5, 2.0]),
        (";", ["1.200.100.200|7"], [1200100200, 7]),
    ],
)
def test_the_only_notation_that_fits_is_inferred(opened, delimiter, columns, expected):
    actual = values_of(table(opened, delimiter, columns))["x"]
    assert actual == expected and list(map(type, actual)) == list(map(type, expected))


@pytest.mark.parametrize(
    "cells",
    [
        "3|7|8,20|1,4,7",
        "192.168.100.200|10.0.0.1|172.116.254.101",
        "555 123 456|555 987 654",
        "101 205|7 12 9|4 300",
        "3.11.12|1.2.24",
        "4.1.2734|4.2.2801",
        "2.14.1042|2.15.1177",
        "May|June 2024|March on",
        "31/02/2024|13/13/2024",
    ],
)
def test_lists_and_codes_stay_text(opened, cells):
    assert table(opened, "\t", [cells])["x"] == cells.split("|")


@pytest.mark.parametrize(
    ("delimiter", "cells", "line", "option", "expected"),
    [
        (";", "5|1,234", 3, {"decimal": ","}, [5, 1.234]),
        (";", "5|1,234", 3, {"decimal": "."}, [5, 1234]),
        (";", "1.234|5", 2, {"decimal": ","}, [1234, 5]),
        ("\t", "3|8,20", 3, {"decimal": ","}, [3, 8.2]),
        (",", "01/02/2024", 2, {"date_order": "dmy"}, [date(2024, 2, 1)]),
        (",", "2/2/2024|1/2/2024", 3, {"date_order": "mdy"}, [date(2024, 2, 2), date(2024, 1, 2)]),
        (",", "1/31/24|2/1/69", 2, {"date_order": "mdy"}, [date(2024, 1, 31), date(1969, 2, 1)]),
        (",", "24-01-31", 2, {"date_order": "ymd"}, [date(2024, 1, 31)]),
        (",", "31-Jan-24", 2, {"date_order": "dmy"}, [date(2024, 1, 31)]),
    ],
)
def test_an_ambiguous_notation_is_refused_until_one_is_chosen(
    opened, delimiter, cells, line, option, expected
):
    cell, (name,) = cells.split("|")[line - 2], option
    with pytest.raises(DataError, match=f"line {line}, field 'x': '{cell}'.*{name}=.*types="):
        table(opened, delimiter, [cells])
    assert values_of(table(opened, delimiter, [cells], **option))["x"] == expected
    assert table(opened, delimiter, [cells], types={"x": "string"})["x"] == cells.split("|")
    assert list(table(opened, delimiter, [cells], columns=["id"]).features) == ["id"]


@pytest.mark.parametrize(
    ("cells", "option"),
    [("1.5|2,5", {"decimal": "."}), ("31/1/2024|1/31/2024", {"date_order": "dmy"})],
)
def test_a_column_that_needs_both_notations(opened, cells, option):
    with pytest.raises(DataError, match="line 3, field 'x'"):
        table(opened, ";", [cells])
    (batch,) = stoker.Loader(table(opened, ";", [cells], **option), 2, on_error="skip")
    assert batch["id"].tolist() == [0]


@pytest.mark.parametrize(
    "spelling",
    [
        "%d/%m/%Y",
        "%-m/%-d/%Y",
        "%d.%m.%Y %H:%M",
        "%m-%d-%Y %-I:%M:%S %p",
        "%-d %b %Y",
        "%d-%b-%Y",
        "%B %-d, %Y",
        "%A, %B %-d, %Y, %I:%M %p",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y/%-m/%-d",
        "%Y.%m.%d",
    ],
)
def test_dates_read_as_in_strptime(opened, spelling):
    seconds = random.Random(0).sample(range(4 * 10**9), 300)
    texts = [(datetime(1930, 1, 1) + timedelta(seconds=n)).strftime(spelling) for n in seconds]
    expected = [datetime.strptime(text, spelling.replace("%-", "%")) for text in texts]
    actual = values_of(table(opened, ",", ["|".join(texts)]))["x"]
    assert actual == (expected if "%M" in spelling else [time.date() for time in expected])


def test_another_column_or_file_decides_the_notation(opened, tmp_path):
    assert values_of(table(opened, ",", ["1/2/2024", "1/13/2024"]))["x"] == [date(2024, 1, 2)]
    (tmp_path / "a.csv").write_text("n;day\n1.200;01.02.2024\n")
    (tmp_path / "b.csv").write_text("day;n\n13.02.2024;0,5\n")
    assert stoker.open(tmp_path)[0]["n"] == 1200
    assert values_of(stoker.open(tmp_path))["day"] == [date(2024, 2, 1), date(2024, 2, 13)]


@pytest.mark.parametrize("last", ["3|4", "3,0|4,0", "3.0|4.0"])
def test_given_types_and_matrices_keep_the_notation(opened, last):
    columns = ["1.200|15", "0,5|1.000,25", last]
    for options in ({}, {"default_type": "float32"}):
        if "." in last:
            columns[0] = "1200|15"
        data = table(opened, ";", columns, **options).stack("m", ["id", "x", "y", "z"])
        assert data["m"].tolist() == [[0, 1200, 0.5, 3], [1, 15, 1000.25, 4]]


def test_lists_of_three_digit_labels_stay_text(opened):
    cells = [" ".join(str(100 + 7 * n + k) for k in range(n % 3 + 1)) for n in range(30)]
    assert table(opened, ",", ["|".join(cells)])["x"] == cells
    assert table(opened, ",", ["950|120 000"])["x"].tolist() == [950, 120_000]
