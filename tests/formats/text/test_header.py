import pytest

import stoker


@pytest.mark.parametrize(
    "text",
    [
        "0,3,05db9164\n1,4,12345678\n0,5,68fd1e64\n",  # Some hex ids spell numbers.
        "7,NA,a\n1,4,b\n0,5,c\n",
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(tmp_path, text):
    (path := tmp_path / "x.csv").write_text(text)
    with pytest.raises(stoker.DataError, match="looks like data"):
        stoker.open(path)


def test_a_name_above_numbers_and_nulls_marks_the_header(tmp_path):
    (path := tmp_path / "x.csv").write_text("id,50\nNA,1\n2,3\n")
    assert list(stoker.open(path).features) == ["id", "50"]
