import numpy as np
import pytest

from stoker.compat import mlio

from mlio_support import ChunkedStore, covers, params

T = mlio.DataType


def read(stores, **options):
    return mlio.CsvReader(params(stores), mlio.CsvParams(**options)).read_example()


def table(stores, **options):
    example = read(stores, **options)
    return {
        attribute.name: np.ravel(example[attribute.name]).tolist()
        for attribute in example.schema.attributes
    }


def types(stores, **options):
    example = read(stores, **options)
    assert [tensor.shape[1:] for tensor in example] == [(1,)] * len(example)
    data_types = [attribute.data_type for attribute in example.schema.attributes]
    assert data_types == [tensor.data_type for tensor in example]
    return data_types


def test_types_come_from_the_first_row():
    text = f"007,01.5,-1,{2**63},{2**64},1e3,x,,true,2024-01-31\n1,1,1,1,1,1,1,1,1,1\n"
    expected = [T.INT64, T.FLOAT64, T.INT64, T.UINT64, T.FLOAT64, T.FLOAT64, *[T.STRING] * 4]
    assert types(text, header_row_index=None) == expected


@pytest.mark.parametrize("row", ["1.5,1", "1,inf", "1,", ",", "1", "1,1,1", '1,"1', f"{2**63},1"])
def test_bad_rows(row):
    with pytest.raises(mlio.InvalidInstanceError, match="line 3"):
        read(f"a,b\n1,2.0\n{row}\n")


def test_a_first_row_of_another_width_gives_no_schema():
    with pytest.raises(mlio.SchemaError, match="line 2"):
        read("a,b\n1\n")


def test_a_header_alone_gives_a_schema():
    reader = mlio.CsvReader(params("a,b\n"))
    assert reader.read_schema().get_index("b") == 1 and reader.read_example() is None


@covers("column_names")
def test_column_names():
    assert table("a,b\n1,2\n", column_names=["x", "y"]) == {"x": [1], "y": [2]}
    assert table("1,2\n", column_names=["x", "y"], header_row_index=None) == {"x": [1], "y": [2]}


@covers("name_prefix")
def test_name_prefix():
    assert table("a\n1\n", name_prefix="c_") == {"c_a": [1]}
    assert table("7,8\n", name_prefix="c_", header_row_index=None) == {"c_1": [7], "c_2": [8]}


@covers("use_columns", "use_columns_by_index")
def test_a_column_must_pass_both_filters(caplog):
    text = "a,b,c\n1,2,3\n"
    assert table(text, use_columns={"c", "a"}) == {"a": [1], "c": [3]}
    assert table(text, use_columns_by_index={1, 2}) == {"b": [2], "c": [3]}
    assert table(text, use_columns={"a", "c", "d"}, use_columns_by_index={1, 2}) == {"c": [3]}
    assert "'d'" in caplog.text


@covers("default_data_type", "column_types", "column_types_by_index")
def test_types_by_name_override_types_by_index_and_the_default():
    assert types(
        "a,b,c\n1,2,3\n",
        column_types={"a": T.STRING},
        column_types_by_index={0: T.INT8, 1: T.INT8},
        default_data_type=T.FLOAT32,
    ) == [T.STRING, T.INT8, T.FLOAT32]
    for invalid in ({"column_types": {"b": T.INT8}}, {"column_types_by_index": {1: T.INT8}}):
        with pytest.raises(ValueError, match="column_types"):
            read("a\n1\n", **invalid)


@pytest.mark.parametrize("kind", T)
def test_every_data_type(kind):
    array = np.array(read("a\n12\n", default_data_type=kind)["a"])
    assert array.dtype == kind.value and array.tolist() == [["12" if kind is T.STRING else 12]]


@covers("header_row_index")
def test_header_row_index():
    text = b"A title\n\na,b\n1,2\n"
    assert table([text, ChunkedStore(text, 3)], header_row_index=1) == {"a": [1, 1], "b": [2, 2]}
    assert table("a\nb\n", header_row_index=None) == {"1": ["a", "b"]}
    with pytest.raises(mlio.SchemaError, match="header_row_index"):
        read("a\n", header_row_index=3)


@covers("has_single_header")
def test_has_single_header(caplog):
    assert table(["a\n1\n", "2\n3\n"], has_single_header=True) == {"a": [1, 2, 3]}
    assert not caplog.text
    assert table(["a\n1\n", "2\n3\n"]) == {"a": [1, 3]}
    assert "has_single_header" in caplog.text


@covers("dedupe_column_names")
def test_dedupe_column_names():
    assert [*table("x,x,x\n1,2,3\n")] == ["x", "x_1", "x_2"]
    assert [*table("x,x,x_1,x_1\n1,2,3,4\n")] == ["x", "x_1", "x_1_1", "x_1_2"]
    assert table("x,y,x\n1,2,3\n", use_columns={"x"}) == {"x": [1], "x_1": [3]}
    with pytest.raises(mlio.SchemaError, match="'x'"):
        read("x,x\n1,2\n", dedupe_column_names=False)


@covers("delimiter", "quote_char")
def test_delimiter_and_quote():
    assert table("a;b\n'x;''y';\"\n", delimiter=";", quote_char="'") == {"a": ["x;'y"], "b": ['"']}


@covers("comment_char")
def test_comments():
    assert table("#x\na\n#y\nz\n", comment_char="#") == {"a": ["z"]}
    assert table("#x\na\n") == {"#x": ["a"]}


@covers("allow_quoted_new_lines")
def test_quoted_new_lines():
    text = 'a\nx\n"y\nz"\n'
    assert table(text, allow_quoted_new_lines=True) == {"a": ["x", "y\nz"]}
    with pytest.raises(mlio.InvalidInstanceError, match="allow_quoted_new_lines"):
        read(text)


@covers("skip_blank_lines")
def test_blank_lines():
    assert table("a\nx\n\r\ny\n") == {"a": ["x", "y"]}
    assert table("a\nx\n\r\ny\n", skip_blank_lines=False) == {"a": ["x", "", "y"]}
    assert table("a,b\n,\n") == {"a": [""], "b": [""]}


@covers("encoding")
def test_encodings():
    for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        assert table(ChunkedStore("a\nД\n".encode(name), 1)) == {"a": ["Д"]}
    assert table("a\né\n".encode("cp1252"), encoding="CP1252") == {"a": ["é"]}
    with pytest.raises(mlio.InvalidInstanceError, match="encoding"):
        read("a\né\n".encode("cp1252"))


@covers("max_field_length", "max_field_length_handling")
def test_long_fields(caplog):
    text, handling = "a\nxyz\nabcdef\n", mlio.MaxFieldLengthHandling
    with pytest.raises(mlio.InvalidInstanceError, match=r"line 3.*max_field_length"):
        read(text, max_field_length=3)
    for warnings, mode in enumerate([handling.TRUNCATE, handling.TRUNCATE_WARN]):
        actual = table(text, max_field_length=3, max_field_length_handling=mode)
        assert actual == {"a": ["xyz", "abc"]} and len(caplog.records) == warnings


@covers("max_line_length")
def test_long_lines():
    assert table("a\nabcdef\n", max_line_length=6) == {"a": ["abcdef"]}
    with pytest.raises(mlio.RecordTooLargeError, match="line 2"):
        read("a\nabcdef\n", max_line_length=5)


@covers("parser_options", "nan_values")
def test_nan_values():
    options = mlio.ParserParams(nan_values={"?", ""})
    actual = table("a,b\n1.5,x\n?,?\n,\n", parser_options=options)
    np.testing.assert_equal(actual, {"a": [1.5, np.nan, np.nan], "b": ["x", "?", ""]})
    with pytest.raises(mlio.InvalidInstanceError, match="INT64 has no NaN"):
        read("a\n1\n?\n", parser_options=options)


@covers("number_base")
def test_number_base():
    assert table("a\nff\n10\n", parser_options=mlio.ParserParams(number_base=16))["a"] == [255, 16]


def test_real_files(shared):
    plain = shared / "csv/ml-io/test.csv"
    actual = table(mlio.File(plain), header_row_index=None)
    expected = np.loadtxt(plain, int, delimiter=",")
    assert expected.shape == (3, 4) and [*actual.values()] == expected.T.tolist()
    cyrillic = mlio.File(shared / "csv/ml-io/test_iso8859_5.csv")
    with pytest.raises(mlio.InvalidInstanceError, match="col_3"):
        read(cyrillic)
    actual = table(cyrillic, encoding="ISO-8859-5")["col_3"]
    assert len(actual) == 2 and "Д" in actual
