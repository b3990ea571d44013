import pytest

import stoker
from stoker.errors import DataError


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("last", [True, False])
def test_lines_are_kept_as_they_are(opened, bom, end, last):
    lines = ["", '"one, é ', "", " ", "two\u2028\x0cthree"]
    text = bom + end.join(lines) + end * last
    assert opened("a.txt", text)["text"] == lines
    assert opened("a.txt", text, skip_blank_lines=True)["text"] == [lines[1], lines[4]]


def test_a_shuffled_epoch_over_files_has_every_line_once(tmp_path):
    for number, text in enumerate(["0\n1", "", "2\n3\n4\n"]):
        (tmp_path / f"{number}.txt").write_text(text)
    batches = list(stoker.Loader(stoker.open(tmp_path), 2, shuffle=True))
    assert sorted(text for batch in batches for text in batch["text"]) == list("01234")
    assert all(batch["text"] == [*map(str, batch.ids)] for batch in batches)


def test_a_line_in_another_encoding_is_a_bad_row(opened):
    data = opened("a.txt", b"one\n\ncaf\xe9\n")
    with pytest.raises(DataError, match=r"a\.txt, line 3, field 'text'.*encoding="):
        data[2]
    assert data.decode(text=stoker.Raw())[2] == {"text": b"caf\xe9"}


def test_an_empty_file_and_the_line_length_limit(opened):
    assert opened("a.txt", "")["text"] == []
    assert opened("a.txt", "xxx\r\nyyy", max_line_length=3)["text"] == ["xxx", "yyy"]
    with pytest.raises(DataError, match=r"line 2.*limit of 3 bytes"):
        opened("a.txt", "xxx\nyyyy\n", max_line_length=3)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r\r\n"])
@pytest.mark.parametrize("first", ["one", "x" * 200_000, "a\rb"], ids=["short", "long", "cr"])
def test_a_lone_cr_starts_no_row_where_lines_end_in_lf(opened, end, first):
    lines = [first, "", "\rtwo", "three", "four"]
    data = opened("a.txt", end.join(lines) + end)
    assert data["text"] == lines and data._node.source.corrections()


def test_a_file_with_cr_line_ends_may_have_long_lines_and_a_final_lf(opened):
    lines = ["x" * 200_000, "b", "c"]
    assert opened("a.txt", "\r".join(lines) + "\n")["text"] == lines


@pytest.mark.parametrize("text", ["a\rb\rc\rd\ne\n", "a\nb\rc\rd\re\n"])
def test_a_mix_of_line_ends_is_refused(opened, text):
    with pytest.raises(DataError, match=r"a\.txt, line \d.*newline="):
        opened("a.txt", text)
    assert opened("a.txt", text, newline="\r")["text"] == list("abcde")
    assert opened("a.txt", text, newline="\n")["text"] == text.split("\n")[:-1]
