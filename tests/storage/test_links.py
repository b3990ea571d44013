"""Symbolic links that come with a dataset cannot lead out of it."""

import json
import os

import pytest
from folder_files import levels, write_folder

import stoker
from stoker.cli.guess import open_with_guess

COCO = json.dumps(
    {
        "images": [{"id": 1, "file_name": "0.png"}],
        "annotations": [],
        "categories": [{"id": 1, "name": "a"}],
    }
)
# The files of each layout besides images/0.png, what is opened, and the options.
LAYOUTS = {
    "manifest": ({"t.csv": "image,n\nimages/0.png,1\n"}, "t.csv", {}),
    "template": ({"t.csv": "id,n\n0,1\n"}, "t.csv", {"files": {"image": "images/{id}.png"}}),
    "metadata": ({"metadata.csv": "file_name,n\nimages/0.png,1\n"}, "", {}),
    "coco folder": ({"annotations/a.json": COCO}, "", {}),
    "coco file": ({"annotations/a.json": COCO}, "annotations/a.json", {}),
    "yolo": ({"data.yaml": "train: images\nnames: [a]\n", "labels/0.txt": ""}, "data.yaml", {}),
}


def level(root, layout, **options):
    _, name, own = LAYOUTS[layout]
    data = stoker.open(root / name, **own, **options).decode(image=stoker.Image())
    return levels([data[0]["image"]])[0]


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


@pytest.mark.parametrize("linked", ["images", "images/0.png"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_link_out_of_the_folder_needs_media_root(tmp_path, layout, linked):
    private = write_folder(tmp_path / "data-private", {"images/0.png": 7})
    root = write_folder(tmp_path / "data", LAYOUTS[layout][0])
    link(root / linked, private / linked)
    with pytest.raises((stoker.DataError, ValueError), match=r"link to .*data-private.*media_root"):
        level(root, layout)
    assert level(root, layout, media_root=[root, private] if layout == "yolo" else private) == 7


@pytest.mark.parametrize(
    ("folder", "contents"),
    [
        ("hub/datasets--a--b/snapshots/abc/data", "hub/datasets--a--b/blobs"),
        ("hub/datasets--a--b/snapshots/abc", "hub/blobs/12"),
        ("repository/data", "repository/.git/annex/objects/x"),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_caches_that_consist_of_links(tmp_path, layout, folder, contents):
    for number, (name, value) in enumerate({**LAYOUTS[layout][0], "images/0.png": 7}.items()):
        write_folder(tmp_path / contents, {str(number): value})
        link(tmp_path / folder / name, tmp_path / contents / str(number))
    link(tmp_path / "alias", tmp_path / folder)
    assert level(tmp_path / folder, layout) == level(tmp_path / "alias", layout) == 7


def test_a_side_file_may_leave_the_folder_only_with_its_sample(tmp_path):
    full = write_folder(tmp_path / "full", {"5.png": 5, "5.txt": "five", "key": "secret"})
    subset = tmp_path / "subset"
    for name in "png", "txt":
        link(subset / f"5.{name}", full / f"5.{name}")
        link(subset / f"renamed.{name}", full / f"5.{name}")
    assert stoker.open(subset)["txt"] == ["five", "five"]
    link(subset / "6.png", full / "5.png")
    link(subset / "6.txt", full / "key")
    with pytest.raises(ValueError, match=r"6\.txt leads through a symbolic link.*side_files"):
        stoker.open(subset)
    assert len(stoker.open(subset, side_files=False)) == 3
    assert stoker.open(subset, media_root=full)[1]["txt"] == "secret"


def test_a_list_of_classes_cannot_be_a_private_file(tmp_path):
    files = {"data/images/0.png": 1, "data/labels/0.txt": "0 .5 .5 .2 .2", "key": "secret"}
    link(write_folder(tmp_path, files) / "data/classes.txt", tmp_path / "key")
    with pytest.raises(ValueError, match=r"classes\.txt leads through a symbolic link"):
        stoker.open(tmp_path / "data")


@pytest.mark.parametrize("path", ["0.png", "images/0.png", "/old/0.png"])
def test_commands_do_not_allow_a_link_for_the_user(tmp_path, path):
    write_folder(tmp_path, {"private/0.png": 7, "data/t.csv": f"image,n\n{path},1\n"})
    link(tmp_path / "data/images", tmp_path / "private")
    _, guess = open_with_guess([str(tmp_path / "data/t.csv")], {})
    assert not guess.options and not guess.overrides
    assert guess.outside == [str(tmp_path / "private")] * path.startswith("images")


def test_the_name_of_a_coco_file_cannot_choose_any_folder_beside_it(tmp_path):
    write_folder(tmp_path, {"annotations/private.json": COCO, "private/0.png": 7})
    with pytest.raises(stoker.DataError, match=r"lies outside.*media_root"):
        stoker.open(tmp_path / "annotations/private.json")[0]
    assert levels(stoker.open(tmp_path)["image"]) == [7]
