import pytest

import stoker


@pytest.mark.parametrize(
    "text",
    [
        "0,3,05db9164\n1,4,12345678\n0,5,68fd1e64\n",  # Some hex ids look like numbers.
        "7,NA,a\n1,4,b\n0,5,c\n",
        "7,-,2.5\n1,4,3.5\n0,5,1.5\n",
        "7,unknown,9.5,12\n1,4,3.5,3\n0,5,1.5,2\n",
        "0,good film\n1,bad film\n1,dull\n",
        "0,1\n1,0\n0,0\n1,1\n",
        "2024-01-05,Rome\n2024-01-06,Oslo\n",
        "true,Rome\nfalse,Oslo\n",
        "Go.\tGeh.\nHi!\tHallo!\nWho?\tWer?\n",
        "spam,win now\nham,see you\nspam,free\nspam,prize\n",
        "cat.jpg,cat\ndog.jpg,dog\n",
        "user_1,Al\nuser_20,Bo\nuser_3,Cy\n",
        "https://a.example/x,one\nhttps://b.example/y,two\n",
    ],
)
def test_a_row_of_data_is_not_taken_for_the_header(tmp_path, text):
    (path := tmp_path / "x.csv").write_text(text)
    with pytest.raises(stoker.DataError, match="looks like data"):
        stoker.open(path)


def test_a_name_above_numbers_and_nulls_marks_the_header(tmp_path):
    (path := tmp_path / "x.csv").write_text("id,50\nNA,1\n2,3\n")
    assert list(stoker.open(path).features) == ["id", "50"]


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ("en,de", "Go.,Geh.\nHi!,Hallo!\n"),
        ("col1,col2", "val1,val2\nval3,val4\nval5,val6\n"),
        ("text,spam", "Win now!,spam\nSee you.,ham\nFree!,spam\n"),
        ("age,Are you well?", "31,Yes.\n45,No.\n"),
        ("sample,400.5,401.5,402.5", "1,0.5,0.2,0.1\n2,0.4,0.3,0.2\n"),
        ("land,1/22/20,1/23/20", "Peru,0,4\nChad,1,2\n"),
        ("inf,sup", "1,2\n3,4\n"),
        ("#,name", "1,Al\n2,Bo\n"),
        ("# x,y", "1,2\n3,4\n"),
        ("id,tags", "1,a|b|c\n2,d|e|f\n3,g|h|i\n"),
    ],
)
@pytest.mark.parametrize("title", ["", "Survey of May\n\n", "# source: a, b\n# rows=2\n"])
def test_names_are_found_with_or_without_a_title(opened, title, names, rows):
    data = opened("a.csv", f"{title}{names}\n{rows}")
    assert list(data.features) == names.split(",") and len(data) == rows.count("\n")


@pytest.mark.parametrize("cell", ["Lee,Ann", "war|drama|crime"])
def test_a_column_of_lists_is_not_taken_for_a_table_below_a_title(opened, cell):
    text = f"name\n{cell}\n{cell.upper()}\n{cell[::-1]}\n"
    with pytest.raises(stoker.DataError, match=r"line 1: 'name' may be a title.*delimiter="):
        opened("a.csv", text)
    assert opened("a.csv", text, header=0, delimiter="\t")[0] == {"name": cell}


@pytest.mark.parametrize("names", ["Name,How did you like the course?", "Who are you?,Why?"])
def test_questions_above_answers_are_names(opened, names):
    rows = "".join(f"Ann {'e' * n},It was very {'o' * n}k.\n" for n in range(20))
    assert list(opened("a.csv", f"{names}\n{rows}").features) == names.split(",")


def test_evenly_spaced_numbers_are_names_unless_the_rows_are_series_too(opened):
    first = "kind,400,402,404,406,408\n"
    assert len(opened("a.csv", first + "oak,3,1,4,1,5\nash,9,2,6,5,3\n")) == 2
    with pytest.raises(stoker.DataError, match="looks like data"):
        opened("b.csv", first + "oak,1,2,3,4,5\nash,2,3,4,5,6\n")
