import bz2
import csv
import gzip
import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.errors import DataError, FieldError, OptionError
from stoker.formats.text import pieces
from stoker.formats.text import rows as text_rows

from support import values_of

CLEAN = 'id,name,price\n1,Zoë,1234.5\n2,"Lee, Ann",0.25\n3,Bob,-17.75\n4,Eve,3\n'
VALUES = {
    "id": [1, 2, 3, 4],
    "name": ["Zoë", "Lee, Ann", "Bob", "Eve"],
    "price": [1234.5, 0.25, -17.75, 3.0],
}


def separated(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"Lee{delimiter}", "Lee,")


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN[:-1],
    "byte-order mark": "\ufeff" + CLEAN,
    "byte-order mark before a quote": '\ufeff"id"' + CLEAN[2:],
    "semicolons": separated(";"),
    "tabs": separated("\t"),
    "bars": separated("|"),
    "spaces after commas": separated(", "),
    "sep line": "sep=;\n" + separated(";"),
    "empty rows": "\n" + CLEAN.replace("\n3", "\n\n  \n,,\n3") + ",,\n\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "trailing delimiter in the header": CLEAN.replace("\n", ",\n", 1),
    "trailing delimiter in the rows": CLEAN.replace("\n", ",\n").replace(",\n", "\n", 1),
    "spaces around names and numbers": CLEAN.replace("id,", "id ,").replace("0.25", " 0.25 "),
    "quoted numbers and exponents": CLEAN.replace("1234.5", '"1.2345E+3"'),
    "some rows end in cr": CLEAN.replace("\n3", "\r3").replace("\n2", "\r\n2"),
    "only the header ends in lf": CLEAN.replace("\n", "\r").replace("\r", "\n", 1),
    "lf cr": CLEAN.replace("\n", "\n\r"),
    "title": "Report\n\n" + CLEAN,
    "padded title": "Report,,\n,,\n" + CLEAN,
    "title above spaced fields": "Report\n" + separated(", "),
    "title with another delimiter": "Sales, 2024\n" + separated(";").replace(".", ","),
    "details": "Made;today\nBy;me\n" + separated(";"),
    "padded details": "Made,today,\nRows,4,\n" + CLEAN,
    "comments": "# made today\n" + CLEAN,
    "comments with commas": "# by: Al, Bo, Cy\n# tags: a, b, c, d, e\n#\n" + CLEAN,
    "more comments than rows": "# key: value\n" * 300 + separated("\t"),
    "decimal comma": separated(";").replace(".", ","),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "decimal comma and thousands": separated(";").replace(".", ",").replace("1234", "1.234"),
    "no-break space": separated(";").replace(".", ",").replace("1234", "1\xa0234"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "totals": CLEAN + ",Total,1220.0\n",
    "totals with separators": separated(";").replace(".", ",") + "Summe:;;1.220,00\n;;\n",
    "repeated header": CLEAN.replace("\n3", "\n\ufeffid,name,price\r\n3") + "id,name,price",
}


@pytest.mark.parametrize("text", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_files_as_people_save_them_read_like_the_clean_one(opened, text):
    assert values_of(opened("a.csv", text)) == VALUES


NEEDS_AN_OPTION = {
    "title and no header": (
        "Report,,\n" + CLEAN.split("\n", 1)[1],
        "line 1: 'Report'.*skip_rows=1",
        {"names": list(VALUES), "skip_rows": 1},
    ),
    "other totals": (CLEAN + "Total,,7\n", "line 6.*'Total'.*skip_footer=1", {"skip_footer": 1}),
    "notes": (CLEAN + "\nSource: us\nDraft", "line 7.*skip_footer=", {"skip_footer": 2}),
    "units": (
        CLEAN.replace("\n", "\n,,$\n", 1),
        "line 2, field 'price': '\\$'.*skip_rows=1",
        {"skip_rows": 1},
    ),
    "no header": (CLEAN.split("\n", 1)[1], "like data.*header=None", {"names": list(VALUES)}),
    "utf-16": (CLEAN.encode("utf-16"), 'encoding="utf-16"', {"encoding": "utf-16"}),
    "bare utf-16": (CLEAN.encode("utf-16-le"), "encoding=", {"encoding": "utf-16-le"}),
    "cp1252": (CLEAN.encode("cp1252"), "line 2, field 'name'.*encoding=", {"encoding": "cp1252"}),
    "gzip by another name": (gzip.compress(CLEAN.encode()), "gzip", {"compression": "gzip"}),
}


@pytest.mark.parametrize(
    ("text", "message", "options"), NEEDS_AN_OPTION.values(), ids=NEEDS_AN_OPTION
)
def test_an_ambiguous_file_is_read_with_the_suggested_option(opened, text, message, options):
    with pytest.raises(DataError, match=message):
        values_of(opened("a.csv", text))
    assert values_of(opened("a.csv", text, **options)) == VALUES


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("\n\n", {}, "is empty"),
        (b"PK\x03\x04....", {}, "spreadsheet"),
        (b"caf\xe9,b\n1,2\n", {}, "line 1: the header is not UTF-8.*encoding="),
        (b"a\n\x81\n", {"encoding": "cp1252"}, "is not cp1252 text"),
        ("1,5;2,5\n3,5;4,5\n", {"header": None}, "split at ',' or at ';'"),
        ("a,b\n1,x,2\n2,y,3\n", {}, "2 name.* 3 fields"),
        ("a,b\n1,2\n", {"header": 5}, "no row 5"),
        ("a,b\n1,2\n3," + "4" * 99, {"max_line_length": 50}, "line 3.*max_line_length"),
    ],
)
def test_unreadable_files(opened, text, options, message):
    with pytest.raises(DataError, match=message):
        opened("a.csv", text, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delimiter": "::"}, "one ASCII character"),
        ({"quote": ","}, "is the delimiter"),
        ({"decimal": ",", "thousands": ","}, "differ from decimal"),
        ({"base": 37}, "2 to 36"),
        ({"header": True}, "whole number"),
        ({"encoding": "rot13"}, "not known"),
        ({"types": {"id": "complex64"}}, "Unknown type"),
        ({"types": "float32"}, "default_type="),
        ({"types": {"Price": float}}, "Did you mean 'price'"),
        ({"columns": [3]}, "no column 3"),
        ({"names": ["a", "b"]}, "2 names.*3 columns"),
        ({"sep": ";"}, "Unknown csv option 'sep'"),
    ],
)
def test_bad_options(opened, options, message):
    with pytest.raises((OptionError, FieldError), match=message):
        opened("a.csv", CLEAN, **options)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("1,2\n3,4\n", {"header": None}, {"1": [1, 3], "2": [2, 4]}),
        ("1,2\n", {"header": None, "name_prefix": "c"}, {"c1": [1], "c2": [2]}),
        ("1,2\n3,4\n", {"header": 0}, {"1": [3], "2": [4]}),
        ("0,1\n3,4\n", {}, {"0": [3], "1": [4]}),
        ("land,1990,2000\nx,3,4\n", {}, {"land": ["x"], "1990": [3], "2000": [4]}),
        (",a\n0,5\n", {}, {"1": [0], "a": [5]}),
        ("a,b\n1,2\n", {"names": ["x", "y"], "header": 0}, {"x": [1], "y": [2]}),
        ("a,b\n1,2\n", {"names": ["a", "b"]}, {"a": [1], "b": [2]}),
        ("x,x,x_1,x\n1,2,3,4\n", {}, {"x": [1], "x_2": [2], "x_1": [3], "x_3": [4]}),
        ("x,x,y\n1,2,3\n", {"dedupe_names": False, "columns": [1, "y"]}, {"x": [2], "y": [3]}),
        ("a,b,c\n1,2,3\n", {"columns": ["c", 0]}, {"c": [3], "a": [1]}),
        (
            "a,b,c\n1,2,3\n",
            {"types": {"a": str, 0: float, 1: bytes}, "default_type": "float32"},
            {"a": ["1"], "b": [b"2"], "c": [3.0]},
        ),
        ("a:b\n'x:''y':\"\n", {"delimiter": ":", "quote": "'"}, {"a": ["x:'y"], "b": ['"']}),
        ('a,b\n"x" y,5" z\n', {"quote": None}, {"a": ['"x" y'], "b": ['5" z']}),
        ('a,b\n5" disk,x\n6,7" y\n', {}, {"a": ['5" disk', "6"], "b": ["x", '7" y']}),
        ('a,b\n// "x\n1,// y\n', {"comment": "//"}, {"a": [1], "b": ["// y"]}),
        ("a\n1\n\n2\n", {"skip_blank_lines": False}, {"a": [1, None, 2]}),
        ("a,b\n x ,y \n", {}, {"a": [" x "], "b": ["y "]}),
        ('a,b\n x , " y" \n', {"trim": True}, {"a": ["x"], "b": [" y"]}),
        ("a,b\n-9,?\n2,NA\n", {"missing": ["?", -9]}, {"a": [None, 2], "b": [None, "NA"]}),
        ("a\nff\n0x10\n-7\n", {"base": 16}, {"a": [255, 16, -7]}),
        ("a\n12.0\n", {"types": {"a": "int8"}}, {"a": [12]}),
        ("a,b\nxyéz,1\n", {"max_field_length": 3, "truncate": True}, {"a": ["xy"], "b": [1]}),
        ("a,b\n", {}, {"a": [], "b": []}),
    ],
)
def test_options(opened, text, options, expected):
    actual = values_of(opened("a.csv", text, **options))
    assert list(actual.items()) == list(expected.items())


def test_duplicate_names_can_be_refused(opened):
    with pytest.raises(OptionError, match="Two columns are named 'x'"):
        opened("a.csv", "x,x\n1,2\n", dedupe_names=False)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ("5,x", {}, "line 5: the row has 2 field"),
        ("5,x,1,2", {}, "line 5: the row has 4 field"),
        ("5,x,oops", {}, """line 5, field 'c': 'oops' is not a number.*types={"c": "string"}"""),
        ('5,"x,1', {}, "line 5, field 'b': its quote is never closed"),
        ('5,"x"y,1', {}, "line 5, field 'b': its quote closes too early"),
        ("500,x,1", {"types": {"a": "int8"}}, "line 5, field 'a': '500' does not fit int8"),
        ("5,x,1e39", {"types": {"c": "float32"}}, "field 'c': '1e39' does not fit float32"),
        ("5,xxxxx,1", {"max_field_length": 4}, "field 'b': 'xxxxx' is longer than"),
    ],
)
def test_a_bad_row_is_reported_and_other_rows_are_kept(opened, row, options, message):
    text = f'a,b,c\n1,"p\nq",1.5\n\n{row}\n2,r,2.5\n3,"s",3.5\n4,t,4.5\n'
    data = opened("a.csv", text, **options)
    with pytest.raises(DataError, match=f"a.csv, .*{message}"):
        data[:]
    (batch,) = stoker.Loader(data, 8, on_error="skip")
    assert (batch["a"].tolist(), batch["b"]) == ([1, 2, 3, 4], ["p\nq", "r", "s", "t"])


def test_quoted_newlines_can_be_turned_off(opened):
    data = opened("a.csv", 'a,b\n1,"x\n2,y"\n3,z\n', quoted_newlines=False)
    assert data[1:]["b"] == ['y"', "z"]
    with pytest.raises(DataError, match="quoted_newlines=True"):
        data[0]


def test_rows_that_hold_only_delimiters_are_reported(opened, caplog):
    opened("a.csv", CLEAN + ",,\n")
    assert "Left out 1 row" in caplog.text


@pytest.mark.parametrize(
    ("text", "line", "joined", "separate"),
    [
        ('a\tb\n1\tp\n2\t"x\n3\ty"\n', 3, 2, 3),
        ('n,a,b\n0,w,w\n1,"Bo,x\n2,Al,y\n3,5",z\n', 3, 2, 4),
        ('n;a\r\n1;"Bo\r\n\r\n2;Al, B\r\n3;5"\r\n4;x\r\n', 2, 2, 4),
        ('a,b,c\n"p,q","Bo,x\nr,Al,y\ns,5",z\n', 2, 1, 3),
        ('a, b\n1, "x\n2, y\n3, z"\n', 2, 1, 3),
        ("n,a\n" + '1,"p\nq\nr"\n' * 300 + '2,"x\n3,y"\n', 902, 301, 902),
    ],
    ids=range(6),
)
def test_a_quote_that_joins_rows_is_refused(opened, text, line, joined, separate):
    with pytest.raises(DataError, match=f"a.csv, line {line}: a quote .* quoted_newlines=True"):
        opened("a.csv", text)
    assert len(opened("a.csv", text, quoted_newlines=True)) == joined
    assert len(opened("a.csv", text, quoted_newlines=False)) == separate


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize(
    "unusual",
    ['"No," he said.', 'A 5" disk.', '"Never closed', 'He said "yes".', '"Long' + "x" * 99],
)
def test_invalid_csv_quoting_makes_all_quotes_text(opened, monkeypatch, delimiter, unusual):
    monkeypatch.setattr(text_rows, "_CHUNK_BYTES", 256)
    monkeypatch.setattr(pieces, "_CHUNK_BYTES", 256)
    texts = ['"Speech."', *["plain"] * 200, unusual, *["plain"] * 200]
    text = f"n{delimiter}text\n" + "".join(
        f"{n}{delimiter}{text}\n" for n, text in enumerate(texts)
    )
    assert opened("a.tsv", text)["text"] == texts
    assert opened("a.tsv", text, quote='"')[0]["text"] == "Speech."


def test_unquoted_files_whose_quotes_join_lines_or_start_the_header(opened):
    data = opened("a.tsv", 'n\tt\n1\t"Go\n2\thome"\n3\t"Now" he said\n')
    assert data["t"] == ['"Go', 'home"', '"Now" he said']
    assert list(opened("b.tsv", '"Big" cats\tn\nlion\t1\n').features) == ['"Big" cats', "n"]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_one_broken_row_does_not_turn_off_quoting_in_a_tsv(opened, quoting):
    text = io.StringIO()
    csv.writer(text, "excel-tab", quoting=quoting).writerows([["n", "t"], [1, 'a "b"'], [2, "c"]])
    data = opened("a.tsv", text.getvalue() + '3\t"cut')
    assert data[:2]["t"] == ['a "b"', "c"]
    with pytest.raises(DataError, match=r"line 4.*never closed"):
        data[2]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("place", range(3))
def test_a_lone_cr_stays_in_its_cell(opened, end, place):
    rows = [["a", "b", "c"], ["p", "q", "r"], ["s", "t", "u"], ["v", "w", "x"]]
    rows[2][place] = "one\rtwo\rthree"
    data = opened("a.csv", "".join(",".join(row) + end for row in rows))
    assert [list(row.values()) for row in data] == rows[1:]
    assert data._node.describe(2).endswith("line 4")


def test_each_file_has_its_own_line_ends_title_and_totals(tmp_path):
    texts = [
        't,n\r"a\n\n\n\nb",1\rc,2\r',
        "May\n# by: me\nn,t\n3,d\re\n4,f\n0,z\n7,TOTAL\n",
        "t,n\ng,5",
    ]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_bytes(text.encode())
    assert values_of(stoker.open(tmp_path)) == {
        "t": ["a\n\n\n\nb", "c", "d\re", "f", "z", "g"],
        "n": [1, 2, 3, 4, 0, 5],
    }


@pytest.mark.parametrize("chunk", [1, 9, 1000])
def test_the_footer_is_found_with_any_chunk_size(opened, monkeypatch, chunk):
    monkeypatch.setattr(text_rows, "_CHUNK_BYTES", chunk)
    monkeypatch.setattr(pieces, "_CHUNK_BYTES", chunk)
    text = "k,n\na,1\nsum,2\nb,4\nTotal,7\n\n,\n"
    assert opened("a.csv", text)["n"].tolist() == [1, 2, 4]
    for count in range(6):
        assert len(opened("a.csv", text, skip_footer=count)) == max(4 - count, 0)
    assert opened("b.csv", "word,kind\nred,adjective\nsum,noun\n")["word"] == ["red", "sum"]


def test_a_repeated_header_that_could_be_data_is_refused(opened):
    text = "word\ncat\nword\ndog\n"
    with pytest.raises(DataError, match=r"line 3: 'word' repeats the header.*repeated_header="):
        opened("a.csv", text)
    assert opened("a.csv", text, repeated_header="skip")["word"] == ["cat", "dog"]
    assert opened("a.csv", text, repeated_header="keep")["word"] == ["cat", "word", "dog"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (CLEAN, None),
        (EQUIVALENT_FILES["cr"], None),
        (EQUIVALENT_FILES["some rows end in cr"], None),
        (EQUIVALENT_FILES["totals"], "totals"),
        (EQUIVALENT_FILES["repeated header"], "repeat the header"),
        (CLEAN.replace("Bob", "B\rb"), "carriage return"),
        ('n\tt\n1\t"a\n2\tb"\n3\t5"\n', "quotes"),
    ],
)
def test_rows_that_the_first_release_split_differently_are_reported(opened, text, reason):
    corrections = opened("a.csv", text)._node.source.corrections()
    assert [reason in sentence for sentence in corrections] == [True] * bool(reason)


@pytest.mark.parametrize(
    "cell", ["Dear Al\nthanks, Bo", "one\ntwo\n\nthree", "f(\nx,y\nu,v)", "a,b,c\n1,2,3", "x\n"]
)
def test_real_cells_of_several_lines_give_no_warning(opened, caplog, cell):
    data = opened("a.csv", f'n,text\n1,"{cell}"\n2,plain\n')
    assert data["text"] == [cell, "plain"] and not caplog.text


def test_a_stray_quote_far_down_is_found_and_its_remedy_works(opened):
    lines = [f"{n},name {n},{n}.5" for n in range(90_000)]
    for start in (70_000, 80_000):
        lines[start], lines[start + 40] = f'{start},"name,1', f'{start + 40},5",1'
    text = "\n".join(["n,name,x", *lines])
    with pytest.raises(DataError, match="line 70002: a quote"):
        opened("a.csv", text)
    assert opened("a.csv", text, quote=None)["n"].tolist() == list(range(90_000))


def test_several_files_share_types_and_headers(tmp_path):
    for name, text in [("0", ""), ("1", "a,b\n1,x\n"), ("2", "a,b\n"), ("3", "\ufeffa,b\n2.5,7")]:
        (tmp_path / f"{name}.csv").write_text(text)
    assert values_of(stoker.open(tmp_path)) == {"a": [1.0, 2.5], "b": ["x", "7"]}
    (tmp_path / "3.csv").write_text("2.5,y\n3,z,0\n")
    with pytest.raises(DataError, match=r"3\.csv, line 1: the header .*single_header=True"):
        stoker.open(tmp_path)
    (tmp_path / "2.csv").unlink()
    data = stoker.open(tmp_path, single_header=True)
    assert data[:2]["b"] == ["x", "y"]
    with pytest.raises(DataError, match=r"3\.csv, line 2"):
        data[2]


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_every_format_reads_compressed_files_and_pickles(opened, suffix, compress):
    for name, text, expected in [
        ("a.tsv", separated("\t"), VALUES),
        ("a.jsonl", '{"a": "é"}\n', {"a": ["é"]}),
        ("a.txt", "é\ny\n", {"text": ["é", "y"]}),
    ]:
        data = opened(f"{name}.{suffix}", compress(text.encode("cp1252")), encoding="cp1252")
        assert values_of(pickle.loads(pickle.dumps(data))) == expected


def test_the_index_is_reused_until_the_file_changes(tmp_path, monkeypatch):
    (path := tmp_path / "a.csv").write_text(CLEAN)
    stoker.open(path)
    with monkeypatch.context() as patch:
        patch.delattr(stoker._native, "split_rows")
        assert stoker.open(path, types={"id": str})["id"] == ["1", "2", "3", "4"]
    path.write_text(CLEAN + "x5,Al,1\n" * 4)
    assert stoker.open(path)[0]["id"] == "1"


def test_a_state_is_refused_if_the_options_select_other_rows(opened):
    text = "a\n#x\n%y\nz\n"
    state = stoker.Loader(opened("a.csv", text, comment="#"), 1).state_dict()
    with pytest.raises(stoker.errors.StateError):
        stoker.Loader(opened("a.csv", text, comment="%"), 1).load_state_dict(state)


def test_a_batch_split_across_threads_keeps_nulls_text_and_errors_in_place(opened):
    count, wide = 3000, "x" * 2000
    lines = [f"{'' if i % 7 == 0 else i},{i}{wide}" + ",extra" * (i == 2500) for i in range(count)]
    data = opened("a.csv", "\n".join(["n,t", *lines]))
    (batch,) = stoker.Loader(data, count, shuffle=True, on_error="skip", threads=2)
    assert sorted(batch.ids) == [i for i in range(count) if i != 2500]
    assert batch["n"] == [None if i % 7 == 0 else i for i in batch.ids]
    assert batch["t"] == [f"{i}{wide}" for i in batch.ids]


cells = st.text(st.sampled_from('ab ,;"\n\r\té'), max_size=6)


@given(
    st.lists(st.tuples(cells, cells), max_size=12),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([1, 5, 1000]),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, end, chunk):
    text = io.StringIO()
    lines = [2]
    for number, row in enumerate([("a", "b"), *rows]):
        line = io.StringIO()
        csv.writer(line).writerow([number or "n", *row])
        text.write(line.getvalue()[:-2] + end)
        lines.append(text.getvalue().count("\n") + 1)
    (path := tmp_path_factory.mktemp("csv") / "a.csv").write_bytes(text.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_rows, "_CHUNK_BYTES", chunk)
        patch.setattr(pieces, "_CHUNK_BYTES", chunk)
        data = stoker.open(path, default_type=str)
    assert [(row["a"], row["b"]) for row in data] == rows
    described = [data._node.describe(row) for row in range(len(rows))]
    assert described == [f"{path}, line {line}" for line in lines[1:-1]]


def test_csv_spectrum(shared):
    paths = sorted((shared / "csv" / "csv-spectrum" / "csvs").iterdir())
    assert paths
    for path in paths:
        expected = json.loads((path.parents[1] / "json" / f"{path.stem}.json").read_bytes())
        assert list(stoker.open(path, default_type="string")) == expected


@pytest.mark.parametrize(
    ("name", "options", "arrow_options"),
    [
        ("ml-io/test.csv", {"header": None}, {"column_names": list("1234")}),
        ("ml-io/test_iso8859_5.csv", {"encoding": "iso-8859-5"}, {"encoding": "iso-8859-5"}),
        ("seaborn/penguins.csv", {}, {}),
        ("seaborn/titanic.csv", {}, {}),
        ("vega/airports.csv", {}, {}),
        ("vega/seattle-weather.csv", {}, {}),
        ("vega/unemployment.tsv", {}, {}),
    ],
)
def test_real_files_read_as_in_pyarrow(shared, name, options, arrow_options):
    path = shared / "csv" / name
    delimiter = pyarrow.csv.ParseOptions(delimiter="\t" if path.suffix == ".tsv" else ",")
    table = pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(**arrow_options), delimiter)
    data = stoker.open(path, **options)
    assert values_of(data) == table.to_pydict()
    for field in table.schema:
        if not pa.types.is_string(field.type) and not pa.types.is_date(field.type):
            assert data.features[field.name].dtype == np.dtype(field.type.to_pandas_dtype())


def test_files_may_order_their_columns_differently(tmp_path, caplog):
    texts = ["a,b,t\n1,0.5,x\n2,,y\n", "t,a,b\nz,3,1.5\nw,oops,2\n", "b,t,a\n2.5,v,4\n"]
    for number, text in enumerate([*texts, "a,b,t\n5,3.5,u\n"]):
        (tmp_path / f"{number}.csv").write_text(text)
    data = stoker.open(tmp_path)
    assert "1.csv, line 3, field 'a': 'oops' is not a whole number" in caplog.text
    assert values_of(data.select([5, 2, 1, 4, 0])) == {
        "a": [5, 3, 2, 4, 1],
        "b": [3.5, 1.5, None, 2.5, 0.5],
        "t": ["u", "z", "y", "v", "x"],
    }
    with pytest.raises(DataError, match=r"1\.csv, line 3, field 'a': 'oops'"):
        data[:]
    (batch,) = stoker.Loader(data.stack("x", ["b", "a"]), 6, on_error="skip")
    assert batch["x"].tolist() == [[0.5, 1], [1.5, 3], [2.5, 4], [3.5, 5]]


@pytest.mark.parametrize(
    ("texts", "message"),
    [(["x,x,y\n1,2,3\n", "x,y,x\n1,2,3\n"], "ambiguous"), (["a,b\n", "b,c\n"], r"\['a', 'c'\]")],
)
def test_headers_that_cannot_be_matched(tmp_path, texts, message):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_text(text)
    with pytest.raises(DataError, match=f"1.csv, line 1: the header differs .*{message}"):
        stoker.open(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "id,op,answer\n0,sum,1\n1,max,2\n2,min,0\n3,sum,3\n",
        "id,company,flag\n5,Shell,0\n6,Eni,1\n7,BP,0\n8,Total,1\n",
        "sex,n\nMale,5\nFemale,6\nTotal,11\nMale,1\nFemale,2\nTotal,3\n",
        "word,count\nthe,900\ncat,40\ntotal,12\n",
    ],
    ids=["recurring label", "one other flag", "category", "vocabulary"],
)
def test_a_last_row_of_data_is_kept_despite_its_label(opened, text):
    assert len(opened("a.csv", text)) == text.count("\n") - 1


def test_a_total_in_a_row_with_an_id_is_ambiguous(opened):
    with pytest.raises(DataError, match=r"line 5.*skip_footer=0"):
        opened("a.csv", "id,company,n\n5,Shell,1\n6,Eni,1\n7,BP,1\n8,Total,3\n")
