"""`config()` is public, so the names of internal classes and attributes must not show in it."""

import json
from pathlib import Path

import pytest

import stoker

from support import write_shards

RECORDED = Path(__file__).parents[1] / "fixtures" / "configs.json"


def double(row):
    return {"y": row["x"] * 2}


def table():
    return stoker.open({"x": list(range(12)), "t": [[n] * (n % 3 + 1) for n in range(12)]})


def labelled(*names):
    return stoker.open({"label": [0, 1]}).decode(label=stoker.ClassLabel(names))


def excluded(folder):
    from stoker.cli.main import main

    write_shards(folder / "shards", bad=[3])
    with pytest.raises(SystemExit):
        main(["check", str(folder / "shards"), "-o", str(folder / "bad.json")])
    return stoker.open(folder / "shards", exclude=folder / "bad.json")


def images(folder):
    write_shards(folder / "shards")
    crop = stoker.Image(size=8, crop=stoker.RandomCrop(), flip=0.5)
    return stoker.open(folder / "shards").decode(jpg=crop).with_format("torch")


def stacked_csv(folder):
    (folder / "a.csv").write_text("a,b\n1,2\n3,4\n")
    return stoker.open(folder / "a.csv").stack("both", ["a", "b"], fill=0)


VIEWS = {
    "decode": images,
    "exclude": excluded,
    "select": lambda _: table().select([5, 1, 2]).select(slice(0, 2)),
    "filter": lambda _: table().filter(lambda row: row["x"] % 3 > 0),
    "columns": lambda _: table().select_columns(["x"]).rename_columns({"x": "y"}),
    "map": lambda _: table().map(double).decode(y=stoker.Value("float32")),
    "stack": lambda _: table().map(double).stack("both", ["x", "y"]),
    "stack in the reader": stacked_csv,
    "pack": lambda _: table().pack("t", 4, separator=0).decode(t=stoker.Value("int16")),
    "bucket": lambda _: table().bucket("t", window=4, group=2).select(range(6)),
    "blend": lambda _: stoker.blend([table(), table().pack("t", 4)], [2, 1], source_field="s"),
    "blend of packs": lambda _: stoker.blend([table().pack("t", 4)] * 2, source_field="s"),
    "blend of classes": lambda _: stoker.blend([labelled("a", "b"), labelled("b", "c")]),
}


def config_of(name, folder):
    text = json.dumps(VIEWS[name](folder).config()).replace(str(folder), "FOLDER")
    return json.loads(text.replace(double.__module__, "MODULE"))


@pytest.mark.parametrize("name", VIEWS)
def test_each_view_has_its_recorded_config(name, tmp_path):
    assert config_of(name, tmp_path) == json.loads(RECORDED.read_text())[name]
