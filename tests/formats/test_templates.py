"""The `files=` option, and lists of paths and labels."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.formats.base import Reading
from stoker.runtime import INLINE

from support import picture, write_tar


def paths_of(data, name="file"):
    """Returns the paths that a template makes, without reading the files."""
    reading = Reading(lambda *reason, **_: pytest.fail(str(reason)), INLINE)
    column = data._node.source.read(np.arange(len(data)), [name], reading)[name]
    return [path.decode() for path in column]


def with_texts(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


@pytest.mark.parametrize("ids", [["007", "12"], ["1e5", "25"], ["1.50", "2"], ["+3", "4"]])
def test_a_csv_cell_is_used_as_it_is_written(ids, tmp_path):
    names = [f"texts/{id}.txt" for id in ids]
    (with_texts(tmp_path, *names) / "a.csv").write_text("id,y\n" + "".join(f"{i},1\n" for i in ids))
    data = stoker.open(tmp_path / "a.csv", files={"text": "texts/{id}.txt"})
    assert ([*data.features], data["text"]) == (["id", "y", "text"], names)
    assert data.stack("x", ["y"])["x"].tolist() == [[1], [1]]


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=4),
    st.sampled_from(["", "d", "06d", "03", "022d", "x", ">5", "_d"]),
)
def test_formats_are_those_of_python(numbers, spec):
    template = f"{{{{a}}}}/{{n:{spec}}}-{{word}}.bin"
    data = stoker.open({"n": numbers, "word": ["é"] * len(numbers)}, files={"file": template})
    assert paths_of(data) == [template.format(n=number, word="é") for number in numbers]


def test_numbers_that_are_stored_as_text_or_floats():
    table = {"text": ["7", "012"], "float": [3.0, 40.0], "meta": [{"id": 1}, {"id": 2}]}
    data = stoker.open(table, files={"file": "{text:04d}/{float:03d}/{float}/{meta.id}.bin"})
    assert paths_of(data) == ["0007/003/3/1.bin", "0012/040/40/2.bin"]
    with pytest.raises(stoker.DataError, match=r"row 0, field 'file': .*2\.5"):
        stoker.open({"n": [2.5]}, files={"file": "{n:03d}.bin"})[0]


def test_lists_and_nulls(tmp_path):
    rows = [{"clip": "a", "frames": [1, 2]}, {"clip": None, "frames": [1]}, {"clip": "a"}]
    rows += [{"clip": "a", "frames": [None, 2]}, {"clip": "a", "frames": []}]
    (with_texts(tmp_path, "a/1.txt", "a/2.txt") / "a.json").write_text(json.dumps(rows))
    data = stoker.open(tmp_path / "a.json", files={"frames": "{clip}/{frames}.txt"})
    assert data["frames"] == [["a/1.txt", "a/2.txt"], None, None, [None, "a/2.txt"], []]
    assert data[:0]["frames"] == []


def test_the_suffix_chooses_the_feature(tmp_path):
    (tmp_path / "1.JPG").write_bytes(picture())
    np.save(tmp_path / "1.npy", np.arange(3))
    (with_texts(tmp_path, "1.xyz") / "a.csv").write_text("id,name\n1,1.JPG\n")
    files = {"image": "{name}", "array": "{id}.npy", "other": "{id}.xyz"}
    data = stoker.open(tmp_path / "a.csv", files=files)
    row = data[0]
    assert (row["image"].shape, row["array"].tolist()) == ((32, 48, 3), [0, 1, 2])
    assert row["other"] == b"1.xyz"
    assert data.decode(image=stoker.Raw())[0]["image"] == picture()
    assert data.config()["source"]["options"]["files"] == files


def test_files_beside_tar_shards(tmp_path):
    shard = write_tar(with_texts(tmp_path, "captions/a.txt") / "a.tar", {"a.cls": b"1"})
    assert stoker.open(shard, files={"text": "captions/{__key__}.txt"})["text"] == [
        "captions/a.txt"
    ]


@pytest.mark.parametrize("start", ["../texts/", "{}/texts/"])
def test_the_start_of_a_template_is_allowed_but_its_values_are_confined(start, tmp_path):
    with_texts(tmp_path, "texts/a.txt", "private.txt", "tables/a.csv")
    (tmp_path / "tables/a.csv").write_text("id,y\na,1\n../private,2\n")
    data = stoker.open(tmp_path / "tables/a.csv", files={"x": start.format(tmp_path) + "{id}.txt"})
    assert data[0]["x"] == "texts/a.txt"
    with pytest.raises(stoker.DataError, match=r"line 3, field 'x'.*outside"):
        data[1]


@pytest.mark.parametrize(
    "template",
    [
        *("{id.__class__}", "{id[0]}", "{id!r}", "{id:{id}}", "{}", "{0}", "{di}", "{id", "a.jpg"),
        *("{id:99999d}", "{id:q}", "{meta}", "{meta.lost}", "https://{id}/a.jpg", 3),
    ],
)
def test_a_bad_template_is_refused_at_once(template):
    with pytest.raises((ValueError, KeyError), match=r"template|field|URL"):
        stoker.open({"id": [1], "meta": [{"a": 1}]}, files={"x": template})


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (
            "\ufeffa b/1.mp4 3\r\n\r\nc.mp4\t 4 \r\n",
            {},
            {"path": ["a b/1.mp4", "c.mp4"], "label": [3, 4]},
        ),
        ("a b.jpg\nc.jpg\n", {}, {"path": ["a b.jpg", "c.jpg"]}),
        ("a.jpg cat\n", {}, {"path": ["a.jpg"], "label": ["cat"]}),
        ("a.jpg 0.5\nb.jpg 1\n", {}, {"path": ["a.jpg", "b.jpg"], "label": [0.5, 1]}),
        ("a.jpg 07\n", {"types": {"label": str}}, {"path": ["a.jpg"], "label": ["07"]}),
        ("a b 30 1\n", {"names": ["clip", "n", "y"]}, {"clip": ["a b"], "n": [30], "y": [1]}),
    ],
)
def test_lists(text, options, expected, tmp_path):
    (tmp_path / "train.csv").write_bytes(text.encode())
    batch = stoker.open(tmp_path / "train.csv", format="list", **options)[:]
    assert {name: list(column) for name, column in batch.items()} == expected


def test_bad_lines_of_a_list(tmp_path):
    (tmp_path / "a.txt").write_text("a.jpg 1\nb.jpg\nc.jpg x\nd.jpg 2\ne.jpg 3\n")
    data = stoker.open(tmp_path / "a.txt", format="list")
    for row, reason in [(1, "line 2: it has fewer than 2"), (2, "line 3, field 'label': 'x' is")]:
        with pytest.raises(stoker.DataError, match=reason):
            data[row]
    with pytest.raises(stoker.DataError, match='format="list"'):
        stoker.open(tmp_path / "a.txt").decode(text=stoker.Image())[0]
